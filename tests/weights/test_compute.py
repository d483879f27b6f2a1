"""`compute=` reaches every matmul of a model, however the model was made, and never its files."""

import pytest
import torch
from checkpoint_helpers import CHECKPOINTS, LAYER, tiny
from helpers import assert_equal, randn, relative_error
from transformers import AutoModelForCausalLM

import narrowcast as nc

NVFP4, DENSE = CHECKPOINTS / "ct_nvfp4a16", CHECKPOINTS / "base_bf16"
WAYS = {
    "quantize_model": lambda compute: nc.quantize_model(nc.load(DENSE, "cpu"), "nvfp4", compute=compute),
    "quantize_model, later": lambda compute: nc.quantize_model(nc.load(NVFP4, "cpu"), None, compute=compute),
    "load": lambda compute: nc.load(NVFP4, "cpu", compute=compute),
    "load, quantizing": lambda compute: nc.load(DENSE, "cpu", format="mxfp4", compute=compute),
    "from_pretrained": lambda compute: AutoModelForCausalLM.from_pretrained(
        DENSE, quantization_config=nc.QuantizationConfig("nvfp4", compute=compute)
    ),
}


@pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)
def test_a_layer_multiplies_as_linear_does(make):
    layer, x = make("INT8").get_submodule(LAYER), randn(128, 128)
    assert_equal(layer(x), nc.linear(x, layer.weight, compute="int8"))
    assert not torch.equal(layer(x), nc.linear(x, layer.weight))
    with pytest.raises(ValueError, match="compute must be"):
        make("4bit")


def test_experts_round_many_rows_and_only_those():
    exact, rounded = (
        nc.load(CHECKPOINTS / "ct_nvfp4_qwen3moe", "cpu", torch.float32, None, compute=compute).model.layers[0].mlp
        for compute in (None, "int8")
    )
    x = randn(1, 512, exact.experts.down_proj.shape[1], dtype=torch.float32)
    assert 1e-3 < relative_error(rounded(x), exact(x)) < 0.05
    assert_equal(rounded(x[:, :4]), exact(x[:, :4]))


def test_fused_layers_follow_it():
    exact, apart, fused = (
        nc.load(NVFP4, "cpu", torch.float32, compute=compute, fuse=fuse).model.layers[0].mlp
        for compute, fuse in ((None, True), ("int8", False), ("int8", True))
    )
    x = randn(128, 128, dtype=torch.float32)
    assert fused.is_joined()
    assert relative_error(fused(x), apart(x)) < 1e-3 < relative_error(fused(x), exact(x))


def test_it_is_not_saved_and_goes_with_the_packing(tmp_path):
    model = nc.load(NVFP4, "cpu", compute="8bit")
    model.save_pretrained(tmp_path)
    assert "compute" not in (tmp_path / "config.json").read_text()
    assert nc.load(tmp_path, "cpu").get_submodule(LAYER).compute is None
    assert nc.quantize_model(nc.dequantize_model(model), "mxfp8").get_submodule(LAYER).compute is None


def test_layers_that_cannot_follow_it_are_named():
    with pytest.warns(UserWarning, match="c_attn is a Conv1D.*ignore compute"):
        nc.quantize_model(tiny("gpt2"), "nvfp4", compute="8bit")
