import copy
import json
import shutil

import pytest
from adapter_helpers import SAMPLES, adapt
from checkpoint_helpers import CHECKPOINTS, logits, tiny
from helpers import assert_equal, relative_error
from safetensors.torch import load_file, save_file

import narrowcast as nc
from narrowcast.integrations import adapters

BASE = CHECKPOINTS / "ct_nvfp4"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, outputs = tmp_path_factory.mktemp("adapters"), {}
    for name, size in (("first", 0.1), ("second", 0.2)):
        model = adapt(nc.load(BASE, "cpu"), size, lora_dropout=0.5).eval()
        model.save_pretrained(folder / name)
        outputs[name] = logits(model)
    return folder, outputs


def test_an_adapter_opens_by_its_folder_beside_a_model_or_with_others(saved):
    folder, outputs = saved
    assert_equal(logits(nc.load(folder / "first", "cpu")), outputs["first"])
    assert_equal(logits(nc.load(BASE, "cpu", adapter=folder / "second")), outputs["second"])
    model = nc.load(BASE, "cpu", adapter={name: folder / name for name in outputs})
    assert not any(each.requires_grad for each in model.parameters())
    assert_equal(logits(model), outputs["first"])
    model.set_adapter("second")
    assert_equal(logits(model), outputs["second"])


@pytest.mark.filterwarnings("error:Adapter name")
@pytest.mark.parametrize("names", [("chat2", "chat"), ("a", "b")])
def test_a_name_may_be_part_of_another_or_of_a_key(saved, names):
    folder, outputs = saved
    model = nc.load(BASE, "cpu", adapter=dict(zip(names, (folder / "first", folder / "second"), strict=True)))
    for name, expected in zip(names, outputs.values(), strict=True):
        model.set_adapter(name)
        assert_equal(logits(model), expected)


def edit(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings), "utf-8-sig")


def edit_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: edit(at, base_model_name_or_path=None), "names no base model"),
        (lambda at: edit(at, base_model_name_or_path=str(at / "gone")), "is an adapter for .*gone"),
        (lambda at: edit(at, r=5), "does not fit this model"),
        (lambda at: edit(at, peft_type="unheard"), "does not fit this model"),
        (lambda at: edit(at, target_modules=["q_proj"]), "the model has no place for"),
        (lambda at: edit(at, megatron_config={"a": 1}, megatron_core="this"), "imports a module"),
        (lambda at: edit_weights(at, lambda tensors: dict(list(tensors.items())[1:])), "it lacks"),
        (lambda at: (at / "adapter_model.safetensors").write_bytes(b"cut"), "adapter_model.safetensors"),
        (lambda at: (at / "adapter_model.safetensors").rename(at / "adapter_model.bin"), "pickled"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(saved, damage, message, tmp_path):
    damage(folder := shutil.copytree(saved[0] / "first", tmp_path / "adapter"))
    with pytest.raises(nc.CheckpointError, match=message):
        nc.load(folder, "cpu")


@pytest.mark.parametrize("save", [nc.save, lambda model, path: model.save_pretrained(path)])
def test_a_smoothed_checkpoint_still_takes_the_originals_adapter(save, cli, tmp_path):
    dense = tiny("llama")
    dense.model.layers[0].input_layernorm.weight.detach()[::8] *= 8
    adapted = adapt(copy.deepcopy(dense), 0.2)
    adapted.save_pretrained(tmp_path / "adapter")
    smoothed = nc.calibrate(dense, "fp8_e4m3", SAMPLES, smooth=True)
    save(smoothed, tmp_path / "smoothed")
    assert cli("convert", tmp_path / "smoothed", tmp_path / "converted", "--dialect", "modelopt").code == 0
    for model in (nc.load(tmp_path / each, "cpu", adapter=tmp_path / "adapter") for each in ("smoothed", "converted")):
        assert relative_error(logits(model), logits(adapted)) < 0.08


@pytest.mark.parametrize(("format", "again"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp6_e2m3")])
def test_a_dense_merge_is_not_rounded_back_to_the_old_weights(format, again, cli, tmp_path):
    config = (bare := nc.quantize_model(tiny("llama"), format)).config
    merged, _ = nc.merge_lora(adapt(copy.deepcopy(bare), 0.002), dense=True)
    nc.save(merged, tmp_path / "merged")
    for rounding in (lambda: nc.quantize_model(merged, again), lambda: nc.load(tmp_path / "merged", format=again)):
        with pytest.raises(ValueError, match=f"plain rounding to {again} would put them back"):
            rounding()
    assert "would put them back" in cli("convert", tmp_path / "merged", tmp_path / "out", "--format", format).err
    nc.quantize_model(copy.deepcopy(merged), "fp8_e4m3:row")
    assert nc.calibrate(merged, again, SAMPLES).config.to_dict() == config.to_dict()
    nc.quantize_model(nc.merge_lora(adapt(bare, 0.5), dense=True)[0], again)  # this one outlasts rounding


def test_a_commands_adapters_are_named():
    assert adapters.by_name(["a/b", "sql=c=d"]) == {"default": "a/b", "sql": "c=d"}
    with pytest.raises(ValueError, match="two adapters are called default"):
        adapters.by_name(["a", "b"])
    with pytest.raises(ValueError, match="cannot name an adapter"):
        nc.load(BASE, adapter={"v1.0": BASE})
