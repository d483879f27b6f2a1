"""What each release saved still opens whole, and gives what it gave then."""

import functools
import json
import pickle
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import GOLDEN, assert_equal, relative_error
from safetensors.torch import load_file

import narrowcast as nc
from narrowcast.compat.pickles import MOVED, forward_old_names

RELEASES = ("release_1", "release_2")
MAKE = {release: runpy.run_path(GOLDEN / release / "make.py") for release in RELEASES}
EXPECTED = {release: load_file(GOLDEN / release / "expected.st") for release in RELEASES}
IDS, X = (EXPECTED["release_1"][name] for name in ("ids", "x"))
OPTIMIZED = [name.removesuffix("_tokens") for name in EXPECTED["release_2"] if name.endswith("_tokens")]

each_release = pytest.mark.parametrize("release", RELEASES)
each_checkpoint = pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in MAKE[release]["SAVED"]]
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def pickles(release):
    return torch.load(GOLDEN / release / "pickles.pt", weights_only=False)


def loaded(release, name):
    return nc.load(GOLDEN / release / name, "cpu", torch.float32, "checkpoint")


def assert_as_then(values, release, name):
    assert relative_error(values, EXPECTED[release][name]) < 1e-5  # float32 sums, in any order


def assert_same_values(now, then):
    assert now.keys() == then.keys()
    for key, tensor in then.items():
        assert_equal(*(each.dequantize() if isinstance(each, nc.QTensor) else each for each in (now[key], tensor)))


@each_checkpoint
def test_a_checkpoint_gives_its_logits(release, name):
    assert_as_then(loaded(release, name)(IDS).logits, release, name)


@each_checkpoint
def test_a_checkpoint_saved_again_holds_the_same_weights(release, name, tmp_path):
    model = nc.load(GOLDEN / release / name, "cpu", activations="checkpoint")
    nc.save(model, tmp_path / name, MAKE[release]["SAVED"][name][-1])
    assert_same_values(nc.load_tensors(tmp_path / name), nc.load_tensors(GOLDEN / release / name))


@each_release
def test_a_state_dict_loads(release):
    model = nc.quantize_model(MAKE[release]["dense"]("llama").float().requires_grad_(False), "nvfp4")
    model.load_state_dict(torch.load(GOLDEN / release / "state_dict.pt"))
    assert_same_values(model.state_dict(), loaded(release, "llama_nvfp4").state_dict())


@each_release
def test_an_adapter_loads(release):
    from peft import PeftModel

    model = PeftModel.from_pretrained(loaded(release, "llama_nvfp4"), GOLDEN / release / "adapter", torch_device="cpu")
    assert_as_then(model(IDS).logits, release, "adapter")


@each_release
def test_pickled_models_run(release):
    for name, model in pickles(release)["models"].items():
        assert_as_then(model(IDS).logits, release, name)
    assert pickles(release)["models"]["fused"].model.layers[0].mlp.is_joined()
    for name, module in pickles(release)["modules"].items():
        assert_as_then(module(X), release, name)


@each_release
def test_a_pickled_model_keeps_its_recipes(release, tmp_path):
    nc.save(pickles(release)["models"]["with_recipes"], tmp_path / "again")
    (group,) = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["strategy"] == "token"


@pytest.mark.parametrize("name", ["tied", "calibrated", "from_pretrained"])
def test_a_pickled_model_saves_through_transformers(name, tmp_path):
    pickles("release_2")["models"][name].save_pretrained(tmp_path)
    assert_as_then(nc.load(tmp_path, "cpu", torch.float32, "checkpoint")(IDS).logits, "release_2", name)


@pytest.mark.parametrize("name", OPTIMIZED)
def test_a_pickled_optimized_model_generates_its_tokens(name):
    model = pickles("release_2")["optimized"][name]
    assert_as_then(model(IDS).logits, "release_2", name)
    assert_equal(model.generate(IDS, **MAKE["release_2"]["GREEDY"]), EXPECTED["release_2"][f"{name}_tokens"])


def test_a_pickled_diffusers_model_runs_and_saves(tmp_path):
    model = pickles("release_2")["image"]
    model.save_pretrained(tmp_path)
    for each in (model, nc.load(tmp_path, "cpu", torch.float32)):
        assert_as_then(MAKE["release_2"]["run_image_model"](each, X), "release_2", "image")


def test_pickled_tensors_hold_their_values():
    for format, tensor in pickles("release_2")["tensors"].items():
        assert tensor.format == format
        assert_equal(tensor.dequantize(), EXPECTED["release_2"][format])


def named_by_a_pickle(name):
    return b"c%s\n%s\n." % tuple(name.encode().split(b":"))


def test_old_names_are_found_before_narrowcast_is_imported():
    code = f"import pickle; assert all(callable(pickle.loads(each)) for each in {list(map(named_by_a_pickle, MOVED))})"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("old", ["narrowcast.errors", "narrowcast.gone", "narrowcast.gone.folder.file"])
def test_a_name_can_leave_a_module_that_stays_or_goes(old, monkeypatch):
    monkeypatch.setattr(nc.errors, "__getattr__", None, raising=False)
    forward_old_names({f"{old}:Old": "narrowcast.tensor:QTensor"})
    assert pickle.loads(named_by_a_pickle(f"{old}:Old")) is nc.QTensor
    with pytest.raises(AttributeError, match="Other"):
        pickle.loads(named_by_a_pickle(f"{old}:Other"))
