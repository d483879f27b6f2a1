import copy
import io
import json
import logging

import pytest
import torch
from checkpoint_helpers import (
    CHECKPOINTS,
    LAYER,
    copy_of,
    dense_twin,
    edit_config,
    edit_tensors,
    expected_of,
    logits,
    packed,
    tiny,
)
from helpers import assert_equal, assert_same_parts, needs_gpu, randn, relative_error
from safetensors.torch import load_file, save_file

import narrowcast as nc
from narrowcast.tensor import stored_parts


@pytest.fixture
def folder(tmp_path):
    return copy_of("ct_nvfp4", tmp_path)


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


@pytest.mark.parametrize("padding", [0, 8])
def test_codes_are_aligned_wherever_the_file_has_them(folder, padding):
    """Else every call copies them, which costs a CPU a quarter of its decoding speed."""
    path = folder / "model.safetensors"
    save_file(load_file(CHECKPOINTS / "ct_nvfp4" / path.name), path, {"format": "pt", "padding": " " * padding})
    model = nc.load(folder, "cpu")
    weights = [each for each in model.parameters() if isinstance(each, nc.QTensor)]
    assert {stored_parts(each).codes.data_ptr() % 16 for each in weights} == {0}
    assert_equal(logits(model), logits(nc.load(CHECKPOINTS / "ct_nvfp4", "cpu")))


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
        (lambda c: c["quantization_config"].update(transform_config={"R4": {}}), "transform_config"),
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
    with pytest.raises(ValueError, match="not both"):
        nc.load(CHECKPOINTS / "ct_nvfp4", "cpu", device_map="auto")
    with pytest.raises(ValueError, match="no device for lm_head"):
        nc.load(CHECKPOINTS / "ct_nvfp4", device_map={"model": "cpu"})
    with pytest.raises(ValueError, match="round it twice"):
        nc.load(CHECKPOINTS / "ct_nvfp4", format="mxfp4")
    with pytest.raises(ValueError, match="'checkpoint' or 'auto'"):
        nc.load(CHECKPOINTS / "ct_nvfp4", activations="nvfp4")
    with pytest.raises(ValueError, match="no device cuda:99"):
        nc.load(CHECKPOINTS / "ct_nvfp4", "cuda:99")


MOE = "ct_nvfp4_qwen3moe"
EXPERTS = "model.layers.0.mlp.experts"
MODELS = {
    "qwen2": {"tie_word_embeddings": True},  # biases too
    "mixtral": {"num_local_experts": 3},  # renamed as it loads
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3", "fp8_e4m3:128x128"])
@pytest.mark.parametrize("model_type", MODELS)
def test_quantizing_other_architectures_on_load(model_type, format, tmp_path, device):
    original = tiny(model_type, **MODELS[model_type])
    original.save_pretrained(tmp_path)
    model = nc.load(tmp_path, device, format=format)
    later = packed(nc.quantize_model(original, format).state_dict())
    assert later.keys() == packed(model.state_dict()).keys()
    assert any("down_proj" in name for name in later)
    for name, weight in later.items():
        assert_same_parts(model.get_parameter(name), weight)
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-5


@pytest.mark.parametrize(("name", "format"), [("base_bf16", "nvfp4"), ("ct_nvfp4", None), (MOE, None)])
def test_no_dense_copy_exists_while_loading(name, format):
    """In float32, transformers would copy whatever dense weight it was given."""
    given = {}

    def watch(module, name, weight):
        if weight is not None and not weight.is_meta:
            given.setdefault((module, name), set()).add(type(weight))

    with torch.nn.modules.module.register_module_parameter_registration_hook(watch):
        model = nc.load(CHECKPOINTS / name, "cpu", torch.float32, format=format)
    owners = (key.rpartition(".") for key in model.state_dict() if "_proj" in key)
    assert set().union(*(given[model.get_submodule(path), name] for path, _, name in owners)) == {nc.QTensor}


def test_an_uncalibrated_expert_gets_a_dynamic_scale(tmp_path, device):
    folder = copy_of(MOE, tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{EXPERTS}.1.down_proj.input_global_scale"].zero_())
    with pytest.warns(UserWarning, match=r"experts\.1\.down_proj.input_global_scale was never calibrated"):
        experts = nc.load(folder, device, torch.float32, "checkpoint").get_submodule(EXPERTS)
    x, chosen = torch.randn(6, 128, generator=torch.manual_seed(0)).to(device), torch.arange(6, device=device) % 2
    y = experts(x, chosen[:, None], torch.ones(6, 1, device=device))
    stored = load_file(folder / "model.safetensors")
    for index in (0, 1):
        up, down = (stored[f"{EXPERTS}.{index}.{part}_proj.input_global_scale"].to(device) for part in ("up", "down"))
        rows = nc.linear(x[index::2], experts.gate_up_proj[index], None, "nvfp4", "silu_mul", activation_scale=1 / up)
        rows = nc.linear(rows, experts.down_proj[index], None, "nvfp4", activation_scale=None if index else 1 / down)
        assert relative_error(y[index::2], rows) < 1e-5


@pytest.mark.parametrize(
    ("prefix", "error", "message"),
    [(".2.up_proj.", nc.CheckpointError, "expert 2 of .*gate_up_proj lacks"), (".3.", nc.CheckpointError, "expert 3")],
)
def test_an_absent_expert(tmp_path, prefix, error, message):
    folder = copy_of(MOE, tmp_path)
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if EXPERTS + prefix in name])
    with pytest.raises(error, match=message):
        nc.load(folder)


@pytest.mark.parametrize("name", [MOE, "gptoss_mxfp4"])
def test_experts_move_copy_and_pickle(name, device):
    model = nc.load(CHECKPOINTS / name, "cpu", activations="checkpoint").to(device)
    expected, file = logits(model, name), io.BytesIO()
    torch.save(model.get_submodule(EXPERTS), file)
    model.set_submodule(EXPERTS, torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_equal(logits(copy.deepcopy(model), name), expected)
    before = copy.deepcopy(model.get_submodule(EXPERTS).state_dict())
    for key, tensor in model.half().get_submodule(EXPERTS).state_dict().items():
        if isinstance(tensor, nc.QTensor):
            assert_same_parts(tensor, before[key])
        elif "activation_scale" in key:
            assert_equal(tensor, before[key])


@pytest.mark.parametrize("name", ["ct_fp8_static_kv", MOE, "gptoss_mxfp4"])
def test_compiles_to_one_graph_and_generates(name, device, fresh_dynamo):
    model = nc.load(CHECKPOINTS / name, device, torch.float32, "checkpoint")
    assert_equal(logits(torch.compile(model, fullgraph=True, backend="aot_eager"), name), logits(model, name))
    ids = expected_of(name)["input_ids"].to(device)
    assert model.generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=False).shape == (1, 15)


def test_gradients_pass_through_experts(device):
    model = nc.load(CHECKPOINTS / "gptoss_mxfp4", device, torch.float32)
    ids, gradients = expected_of("gptoss_mxfp4")["input_ids"].to(device), []
    for each in (model, dense_twin(model)):
        gradients += torch.autograd.grad(each(ids).logits.square().sum(), each.get_input_embeddings().weight)
    assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("name", ["ct_fp8_static_kv", MOE])
@pytest.mark.parametrize("device_map", ["auto", "sequential"])
def test_device_map(name, device_map):
    model = nc.load(CHECKPOINTS / name, device_map=device_map)
    assert model.hf_device_map
    assert_equal(logits(model), logits(nc.load(CHECKPOINTS / name)))


@pytest.mark.parametrize("name", ["ct_fp8_static_kv", MOE])
def test_accelerate_streams_packed_weights(name, device):
    import accelerate

    model = nc.load(CHECKPOINTS / name, "cpu", torch.float32, None)
    expected, ids = logits(model), expected_of(name)["input_ids"]
    with torch.no_grad():
        assert relative_error(accelerate.cpu_offload(model, device)(ids).logits, expected) < 1e-5


@needs_gpu
@pytest.mark.parametrize("name", ["ct_fp8_static_kv", "gptoss_mxfp4"])
def test_a_layer_left_on_the_cpu(name):
    places = {"model.layers.1": "cpu", "model.layers.0": 0, "lm_head": 0}
    places |= {f"model.{part}": 0 for part in ("embed_tokens", "norm", "rotary_emb")}
    split, whole = (
        nc.load(CHECKPOINTS / name, None, torch.float32, None, device_map=each) for each in (places, "cuda:0")
    )
    assert relative_error(logits(split, name), logits(whole, name)) < 1e-5


@pytest.mark.parametrize("name", ["modelopt_nvfp4", MOE])
@torch.no_grad()
def test_loading_other_weights_keeps_addresses(name, device):
    def addresses():
        return [part.data_ptr() for w in packed(model.state_dict()).values() for part in stored_parts(w).tensors]

    model, other = (nc.load(CHECKPOINTS / name, device, activations=None) for _ in range(2))
    for weight in packed(other.state_dict()).values():
        parts = (weight.codes ^ 0x08, weight.scales, 2 * weight.global_scale)
        weight.copy_(nc.QTensor.from_parts("nvfp4", *parts))
    mlp, x = model.model.layers[0].mlp, randn(1, 5, 128, device=device)
    before, old = addresses(), mlp(x)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = mlp(x)
    model.load_state_dict(other.state_dict())
    assert addresses() == before
    assert not torch.equal(mlp(x), old)
    assert_equal(mlp(x), other.model.layers[0].mlp(x))
    if device.type == "cuda":
        graph.replay()
        assert_equal(replayed, mlp(x))


def test_dtype_may_be_named_as_in_transformers():
    assert [nc.load(CHECKPOINTS / "ct_nvfp4", dtype=name).dtype for name in ("auto", "float16")] == [
        torch.bfloat16,
        torch.float16,
    ]
    with pytest.raises(nc.NarrowcastError, match="dtype must be"):
        nc.load(CHECKPOINTS / "ct_nvfp4", dtype="int8")


def test_errors_name_what_the_user_can_change(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": -3}')
    with pytest.raises(nc.CheckpointError, match=r"generation_config\.json is not a valid"):
        nc.load(folder)
    (folder / "model.safetensors").rename(folder / "flux.safetensors")
    with pytest.raises(nc.CheckpointError, match=r"one file such as flux\.safetensors"):
        nc.load_tensors(folder)
    with pytest.raises(nc.NarrowcastError, match="not by a NoneType"):
        nc.load(None)


def test_routers_keep_their_precision(tmp_path):
    model = tiny("phimoe", num_local_experts=3)
    model.save_pretrained(tmp_path)
    for each in (nc.load(tmp_path, format="mxfp4"), nc.quantize_model(model, "mxfp4")):
        assert packed(each.model.layers[0].mlp.state_dict()).keys() == {"experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["ct_nvfp4", MOE, "gptoss_mxfp4"])
def test_load_into_keeps_experts_packed(name):
    model = nc.load(CHECKPOINTS / name, "cpu", torch.float32, None)
    calibrated = nc.load(CHECKPOINTS / name, "cpu", torch.float32, "checkpoint")
    # Separate experts have other names than the model's stack, so only a state dict can fill that.
    for source in [calibrated.state_dict(), *([] if name == MOE else [CHECKPOINTS / name])]:
        for target in (dense_twin(model), copy.deepcopy(calibrated)):
            nc.load_into(target, source, None)
            assert packed(target.state_dict()).keys() == packed(model.state_dict()).keys()
            assert_equal(logits(target), logits(model))
