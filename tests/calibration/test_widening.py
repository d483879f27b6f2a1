"""On a CPU without bfloat16 instructions, torch's 16-bit products would make calibration take half an hour."""

import copy

import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.calibration import widening
from narrowcast.compat.torch_internals import TorchDispatchMode
from narrowcast.targets import TARGETS

IDS = torch.randint(64, (4, 64), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
CONFIGS = {
    "linear": transformers.LlamaConfig(intermediate_size=32, **SIZES),
    "conv1d": transformers.GPT2Config(**SIZES),
    "experts": transformers.MixtralConfig(intermediate_size=32, num_local_experts=2, num_key_value_heads=4, **SIZES),
}


class Products(TorchDispatchMode):
    """The types of the products with many rows."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__.partition(".")[0].endswith("mm") and result.shape[-2] >= 16:
            self.types.add(result.dtype)
        return result


def dense_on(chip, kind, monkeypatch, dtype=torch.bfloat16):
    monkeypatch.setattr(widening, "target_of", lambda device: TARGETS[chip])
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[kind]), dtype=dtype)


@pytest.mark.parametrize("kind", CONFIGS)
def test_calibration_multiplies_in_float32(kind, monkeypatch):
    model = dense_on("avx2", kind, monkeypatch)
    with Products() as seen:
        nc.calibrate(model, "mxfp4", IDS, bits=5.5, smooth=True)
    assert seen.types == {torch.float32}
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("chip", "dtype", "used"),
    [
        ("avx2", torch.bfloat16, torch.float32),
        ("avx512_bf16", torch.bfloat16, torch.bfloat16),
        ("avx512_bf16", torch.float16, torch.float32),
    ],
)
def test_scores_are_those_of_the_models_own_type(chip, dtype, used, monkeypatch):
    model = dense_on(chip, "linear", monkeypatch, dtype)
    with Products() as seen:
        score = nc.evaluate(model, IDS)
    assert seen.types == {used}
    assert score.perplexity == pytest.approx(model(IDS, labels=IDS).loss.exp().item(), rel=1e-4)
