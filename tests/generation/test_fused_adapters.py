"""Adapters in the engine's trace."""

import copy

import pytest
import torch
from adapter_helpers import adapt
from generation_helpers import build, generated, on_the_fast_path, plan_of, prompt
from helpers import relative_error

import narrowcast as nc

MIXED_RANKS = {"rank_pattern": {"k_proj": 5, "up_proj": 2}, "alpha_pattern": {"v_proj": 1}}


@pytest.mark.parametrize(
    ("model_type", "config", "dtype", "adapters", "gates"),
    [
        ("llama", {"lora_dropout": 0.1}, torch.float32, 14, 2),
        ("llama", MIXED_RANKS, torch.bfloat16, 14, 0),
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"]}, torch.float32, 6, 0),
        ("llama", {"use_dora": True}, torch.float32, 0, 0),
        ("gemma2", {}, torch.bfloat16, 14, 0),
        ("phi3", {}, torch.float32, 8, 0),
    ],
)
def test_adapters_that_share_an_input_are_one_op(model_type, config, dtype, adapters, gates, device):
    ordinary = adapt(build(model_type).to(device, torch.bfloat16), 0.3, **config).eval()
    for name, parameter in ordinary.named_parameters():
        parameter.data = parameter.data.to(dtype) if "lora_" in name else parameter.data
    fast = nc.optimize(copy.deepcopy(ordinary))
    with on_the_fast_path():
        result = generated(fast, **prompt(70, device=device), eos_token_id=None, max_new_tokens=3)
    fused = plan_of(fast.get_base_model()).fused
    assert (fused["adapters"], fused["gates of adapters"]) == (adapters, gates)
    with torch.no_grad():
        wanted = ordinary(result.sequences[:, :-1]).logits[:, 69:]
        with ordinary.disable_adapter():
            assert relative_error(ordinary(result.sequences[:, :-1]).logits[:, 69:], wanted) > 0.2
    assert relative_error(torch.stack(result.logits, 1), wanted) < 0.03
