"""What narrowcast at commit c838440 saved still opens whole, and gives what it gave then."""

import json
import runpy

import pytest
import torch
from helpers import GOLDEN, assert_equal, relative_error
from safetensors.torch import load_file

import narrowcast as nc

FOLDER = GOLDEN / "release_1"
MAKE = runpy.run_path(FOLDER / "make.py")
EXPECTED = load_file(FOLDER / "expected.st")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pickles():
    return torch.load(FOLDER / "pickles.pt", weights_only=False)


def assert_as_then(values, name):
    assert relative_error(values, EXPECTED[name]) < 1e-5  # float32 sums, in any order


def loaded(name):
    return nc.load(FOLDER / name, "cpu", torch.float32, "checkpoint")


@pytest.mark.parametrize("name", MAKE["SAVED"])
def test_a_checkpoint_gives_its_logits(name):
    assert_as_then(loaded(name)(EXPECTED["ids"]).logits, name)


@pytest.mark.parametrize("name", MAKE["SAVED"])
def test_a_checkpoint_saved_again_holds_the_same_weights(name, tmp_path):
    nc.save(nc.load(FOLDER / name, "cpu", activations="checkpoint"), tmp_path / name, MAKE["SAVED"][name][-1])
    then, now = nc.load_tensors(FOLDER / name), nc.load_tensors(tmp_path / name)
    assert then.keys() == now.keys()
    for key, tensor in then.items():
        assert_equal(*(each.dequantize() if isinstance(each, nc.QTensor) else each for each in (now[key], tensor)))


def test_a_state_dict_loads():
    model = nc.quantize_model(MAKE["dense"]("llama").float().requires_grad_(False), "nvfp4")
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    for name, weight in loaded("llama_nvfp4").state_dict().items():
        own = model.state_dict()[name]
        assert_equal(*(each.dequantize() if isinstance(each, nc.QTensor) else each for each in (own, weight)))


def test_an_adapter_loads():
    from peft import PeftModel

    model = PeftModel.from_pretrained(loaded("llama_nvfp4"), FOLDER / "adapter", torch_device="cpu")
    assert_as_then(model(EXPECTED["ids"]).logits, "adapter")


def test_pickled_models_run(pickles):
    for name, model in pickles["models"].items():
        assert_as_then(model(EXPECTED["ids"]).logits, name)
    assert pickles["models"]["fused"].model.layers[0].mlp.is_joined()
    for name, module in pickles["modules"].items():
        assert_as_then(module(EXPECTED["x"]), name)


def test_a_pickled_model_keeps_its_recipes(pickles, tmp_path):
    nc.save(pickles["models"]["with_recipes"], tmp_path / "again")
    (group,) = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["strategy"] == "token"


def test_pickled_answers_open(pickles):
    report, support, options = pickles["values"].values()
    assert (len(report.layers), 0 < report.lost < 1) == (2, True)
    assert (support.level, support.evidence) == ("emulated", "compiled")
    assert [type(each) for each in options.values()] == [type(each) for each in nc.fusion_options().values()]
