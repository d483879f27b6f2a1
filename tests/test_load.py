import json
import logging
import shutil

import pytest
import torch
from helpers import GOLDEN, assert_equal, assert_same_parts, relative_error
from safetensors.torch import load_file, save_file

import narrowcast as nc

CHECKPOINTS = GOLDEN / "checkpoints"
LAYER = "model.layers.0.mlp.up_proj"


def expected_of(name):
    return load_file(CHECKPOINTS / name / "expected.st")


@torch.no_grad()
def logits(model):
    return model(expected_of("ct_nvfp4")["input_ids"].to(model.device)).logits.cpu()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CHECKPOINTS / "ct_nvfp4", tmp_path / "model")


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_unquantized(device):
    model = nc.load(CHECKPOINTS / "base_bf16", device, torch.float32)
    assert relative_error(logits(model), expected_of("ct_nvfp4")["logits_unquantized"]) < 1e-5


def test_quantizing_on_load(device):
    model = nc.load(CHECKPOINTS / "base_bf16", device, format="mxfp4")
    later = nc.quantize_model(nc.load(CHECKPOINTS / "base_bf16", device), "mxfp4")
    assert_equal(logits(model), logits(later))
    assert not isinstance(model.lm_head.weight, nc.QTensor)


@pytest.mark.parametrize("name", ["ct_nvfp4", "ct_nvfp4a16"])
def test_nvfp4_weights_and_logits(name, device):
    expected, stored = expected_of(name), load_file(CHECKPOINTS / name / "model.safetensors")
    model = nc.load(CHECKPOINTS / name, device, activations=None)
    weights = {key: value for key, value in model.state_dict().items() if isinstance(value, nc.QTensor)}
    assert {f"rows/{key}" for key in weights} == {key for key in expected if key.startswith("rows/")}
    for key, weight in weights.items():
        assert_equal(weight.codes, stored[f"{key}_packed"])
        # The file divides by its global scale where we multiply, which can move a last bit.
        torch.testing.assert_close(
            weight.dequantize()[[0, -1]].cpu(), expected[f"rows/{key}"].bfloat16(), rtol=2**-7, atol=0
        )
    assert relative_error(logits(model), expected["logits_weight_only"]) < 0.02

    # Those logits come from weights rounded to bf16.
    dense = nc.load(CHECKPOINTS / "base_bf16", device, torch.float32)
    dense.load_state_dict(model.state_dict() | {key: weight.dequantize() for key, weight in weights.items()})
    assert relative_error(logits(dense), expected["logits_weight_only"]) < 1e-5
    dense.load_state_dict(model.float().state_dict())
    assert relative_error(logits(model), logits(dense)) < 1e-5


def test_the_checkpoints_activation_recipe(device):
    expected, stored = expected_of("ct_nvfp4"), load_file(CHECKPOINTS / "ct_nvfp4" / "model.safetensors")
    model = nc.load(CHECKPOINTS / "ct_nvfp4", device, activations="checkpoint")
    ours = logits(model)
    assert relative_error(ours, expected["logits_peer"]) < relative_error(ours, expected["logits_weight_only"])
    layer = model.half().get_submodule(LAYER)
    assert layer.activations == "nvfp4"
    assert_equal(layer.activation_scale, 1 / stored[f"{LAYER}.input_global_scale"][0])


def test_auto_runs_weights_only_where_the_recipe_is_not_native(caplog):
    with caplog.at_level(logging.INFO, "narrowcast"):
        model = nc.load(CHECKPOINTS / "ct_nvfp4", "cpu")
    assert model.get_submodule(LAYER).activations is None
    assert "weights only" in caplog.text


def test_generates(device):
    model = nc.load(CHECKPOINTS / "ct_nvfp4a16", device)
    ids = expected_of("ct_nvfp4")["input_ids"].to(device)
    assert model.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False).shape == (1, 16)


def test_shards_that_part_a_weight_from_its_scale(folder):
    tensors = load_file(folder / "model.safetensors")
    weight_map = {name: f"model-{int('scale' in name)}.safetensors" for name in tensors}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_equal(logits(nc.load(folder, "cpu")), logits(nc.load(CHECKPOINTS / "ct_nvfp4", "cpu")))

    (folder / "model-1.safetensors").unlink()
    with pytest.raises(nc.CheckpointError, match=r"model-1\.safetensors is missing"):
        nc.load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../model-0.safetensors"}}))
    with pytest.raises(nc.CheckpointError, match="outside its folder"):
        nc.load(folder)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_a_config_as_windows_saves_it(folder, dtype):
    text = (
        (folder / "config.json")
        .read_text()
        .replace("compressed-tensors", "Compressed-Tensors")
        .replace('"float"', '"FLOAT"')
    )
    (folder / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    ours, clean = (
        nc.load(path, "cpu", dtype).get_submodule(LAYER).weight for path in (folder, CHECKPOINTS / "ct_nvfp4")
    )
    assert_same_parts(ours, clean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{LAYER}.weight_scale"), "up_proj.weight_scale is missing"),
        (lambda t: t.pop(f"{LAYER}.input_global_scale"), "up_proj.input_global_scale is missing"),
        (lambda t: t.pop(f"{LAYER}.weight_packed"), "up_proj.* belongs to no weight"),
        (lambda t: t.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda t: t[f"{LAYER}.weight_scale"].view(torch.uint8)[0].fill_(0x7F), "up_proj.weight_scale holds a NaN"),
        (lambda t: t[f"{LAYER}.weight_global_scale"].zero_(), "up_proj.weight_global_scale must be positive"),
        (
            lambda t: t.update({f"{LAYER}.weight_scale": t[f"{LAYER}.weight_scale"][1:]}),
            "up_proj.weight_scale do not fit",
        ),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"model.norm.weight has shape \(3,\)"),
        (
            lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.float8_e4m3fn)}),
            "lm_head.weight is torch.float8",
        ),
    ],
)
def test_damaged_tensors(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load(folder)


def test_an_uncalibrated_activation_scale_becomes_dynamic(folder):
    edit_tensors(folder, lambda tensors: tensors[f"{LAYER}.input_global_scale"].zero_())
    with pytest.warns(UserWarning, match="never calibrated"):
        layer = nc.load(folder, activations="checkpoint").get_submodule(LAYER)
    assert (layer.activations, layer.activation_scale) == ("nvfp4", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["quantization_config"].update(quant_method="gptq"), "quant_method 'gptq'"),
        (lambda c: c["quantization_config"]["config_groups"]["group_0"]["weights"].update(type="int"), "type int"),
        (lambda c: c["quantization_config"].update(transform_config={"config_groups": {}}), "transform_config"),
        (lambda c: c.pop("quantization_config"), "belongs to no weight"),
        (lambda c: c.update(model_type="mine", auto_map={"AutoConfig": "code.Config"}), "code is never run"),
        (lambda c: c.update(hidden_size="wide"), "not a valid llama config"),
        (lambda c: c.update(intermediate_size=256), "config.json implies"),
        (lambda c: c.update(num_hidden_layers=1), "layers.1.* no such layer"),
    ],
)
def test_configs_we_cannot_honour(folder, change, message):
    edit_config(folder, change)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
    ],
)
def test_damaged_files(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(nc.CheckpointError, match=f"{name} is.*{message}"):
        nc.load(folder)


def test_pickles_are_never_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(nc.CheckpointError, match="never read"):
        nc.load(folder)


def test_requests_we_refuse():
    with pytest.raises(nc.UnsupportedError, match="quantized expert"):
        nc.load(CHECKPOINTS / "ct_nvfp4_qwen3moe")
    with pytest.raises(ValueError, match="round it twice"):
        nc.load(CHECKPOINTS / "ct_nvfp4", format="mxfp4")
    with pytest.raises(ValueError, match="'checkpoint' or 'auto'"):
        nc.load(CHECKPOINTS / "ct_nvfp4", activations="nvfp4")
    with pytest.raises(ValueError, match="no device cuda:99"):
        nc.load(CHECKPOINTS / "ct_nvfp4", "cuda:99")
