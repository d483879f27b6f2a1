import copy
import pickle

import peft
import pytest
import torch
from adapter_helpers import SAMPLES, adapt, with_expert_adapters
from checkpoint_helpers import dense_twin, logits, packed, tiny
from helpers import ALL_FORMATS, TOLERANCE, assert_equal, randn, relative_error
from torch import nn

import narrowcast as nc
from narrowcast.models.aware import round_like
from narrowcast.training.aware import as_stored

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {"qwen3_moe": MOE, "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2}}
TOKENS = SAMPLES[:2]


def model_of(kind):
    return tiny(kind, **SETTINGS.get(kind, {}))


def train(model, steps=4, rate=3e-3):
    """Returns the logits of a last forward pass, after which nothing is updated."""
    tokens = TOKENS.to(model.device)
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate), []
    for module in model.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    for _ in range(steps):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    last = model(tokens, labels=tokens)
    assert last.loss < losses[0]
    return last.logits.detach()


@pytest.mark.parametrize(
    ("kind", "format", "activations"),
    [
        ("llama", "nvfp4", None),
        ("llama", "nvfp4", "nvfp4"),
        ("llama", "mxfp4", "mxfp8"),
        ("gpt2", "fp8_e4m3:128x128", None),
        ("qwen3_moe", "nvfp4", "nvfp4"),
        ("qwen3_moe", "fp8_e4m3", "fp8_e4m3"),
        ("gpt_oss", "mxfp4", None),
    ],
)
def test_the_stored_model_gives_the_logits_of_trainings_last_forward(kind, format, activations, device):
    model = model_of(kind).to(device)
    names, parameters = list(model.state_dict()), [id(each) for each in model.parameters()]
    assert nc.quantization_aware(model, format, activations) is model
    last = train(model)
    assert (list(model.state_dict()), [id(each) for each in model.parameters()]) == (names, parameters)
    plain = model_of(kind).to(device)
    plain.load_state_dict(model.state_dict())
    expected = packed(nc.quantize_model(plain, format).state_dict())
    for stored in (as_stored(model), nc.quantize_model(pickle.loads(pickle.dumps(model)), format, activations)):
        assert not any("forward" in vars(each) for each in stored.modules())
        assert packed(stored.state_dict()).keys() == expected.keys()
        for key, weight in packed(stored.state_dict()).items():
            assert_equal(weight.dequantize(), expected[key].dequantize())
        if device.type == "cpu" or activations is None:  # rounded inputs blow up another kernel's order of sums
            assert relative_error(stored(TOKENS.to(device)).logits, last) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_gradients_are_those_of_the_stored_weights(kind, device):
    model, tokens = nc.quantization_aware(model_of(kind).to(device), "nvfp4"), TOKENS.to(device)
    twin = dense_twin(as_stored(model))
    for each in (model, twin):
        each(tokens, labels=tokens).loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4, name


def test_the_weights_gradient_sees_the_rounded_input_under_autocast_and_compile(fresh_dynamo):
    layer, x, gradient = nc.quantization_aware(nn.Linear(64, 32), "mxfp4", "mxfp4"), randn(9, 64), randn(9, 32)
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            (found,) = torch.autograd.grad(run(x.float()), layer.weight, gradient)
        expected = gradient.double().T @ nc.quantize(x, "mxfp4").dequantize(torch.float64)
        assert relative_error(found, expected) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_rounding_to_a_weights_own_scales(format):
    weight = nc.quantize(values := randn(2, 70, 5, dtype=torch.float32), format, dim=-2)
    assert_equal(round_like(weight.dequantize(), weight).dequantize(), weight.dequantize())
    assert_equal(round_like(values, weight).dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("kind", "activations"), [("llama", None), ("llama", "fp8_e4m3"), ("gpt2", None), ("qwen3_moe", None)]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_trained_through_the_rounding_merges_exactly(kind, activations):
    bare = nc.calibrate(model_of(kind), "nvfp4", SAMPLES, activations)
    model = (with_expert_adapters if kind == "qwen3_moe" else adapt)(copy.deepcopy(bare), 0)
    assert relative_error(logits(nc.quantization_aware(model)), logits(bare)) < TOLERANCE[torch.float32]
    last = train(model, rate=3e-2)
    with model.disable_adapter():
        assert_equal(logits(model), logits(bare))
    merged, report = nc.merge_lora(copy.deepcopy(model))
    assert report.lost == 0
    assert packed(merged.state_dict()).keys() == packed(bare.state_dict()).keys()
    assert relative_error(merged(TOKENS).logits, last) < TOLERANCE[torch.float32]


def test_what_cannot_be_trained_as_it_is_stored_is_refused():
    def quantized():
        return nc.quantize_model(tiny("llama"), "nvfp4")

    for arguments, message in [
        ((tiny("llama"),), "needs a format"),
        ((quantized(), "nvfp4"), "already nvfp4"),
        ((adapt(tiny("llama"), 0), "nvfp4"), "quantize the model before adding adapters"),
        ((adapt(quantized(), 0), "mxfp4"), "already nvfp4"),
        ((adapt(quantized(), 0, lora_dropout=0.1),), "lora_dropout=0"),
        ((tiny("llama4_text", intermediate_size_mlp=64, num_local_experts=2), "nvfp4"), "way of its own"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            nc.quantization_aware(*arguments)
        assert not any("forward" in vars(each) for each in arguments[0].modules())
    with pytest.raises(nc.UnsupportedError, match="would not be rounded with its weights"):
        peft.get_peft_model(nc.quantization_aware(tiny("llama"), "nvfp4"), peft.LoraConfig())


def test_save_packs_a_copy_and_training_goes_on(tmp_path):
    model = nc.quantization_aware(model_of("qwen3_moe"), "nvfp4", "nvfp4")
    last = train(model)
    nc.save(model, tmp_path)
    assert relative_error(nc.load(tmp_path, "cpu", activations="checkpoint")(TOKENS).logits, last) < 1e-4
    assert not packed(model.state_dict())
    train(model)
