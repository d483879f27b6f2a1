"""Layers are fused by what they compute, whatever their classes are called."""

import copy
import logging

import model_sweep
import pytest
import torch
from generation_helpers import assert_generates_alike, build, generated, on_the_fast_path, pair, plan_of, prompt
from helpers import relative_error
from transformers.models.llama import modeling_llama as llama

import narrowcast as nc
from narrowcast.engine import fusing
from narrowcast.models import patches
from narrowcast.ops import compute

# How many of each pattern two layers have, in bf16, whose roundings a fused op must repeat.
FOUND = {
    "phi3": {"norms": 5, "rotary embeddings": 2, "residual adds": 4, "gates": 2},
    "olmo2": {"norms": 9, "rotary embeddings": 2, "residual adds": 4, "joined projections": 4, "gates": 2},
    "gemma4_text": {"rotary embeddings": 2, "norms of heads": 6, "residual adds": 7, "gates": 2},
    "qwen3_5": {"rotary embeddings": 1, "norms of heads": 2, "residual adds": 4, "gates": 2},
    "deepseek_v2": {"rotary embeddings": 2, "norms of heads": 2, "routers": 1},  # by complex numbers
    "deepseek_v3": {"rotary embeddings": 2, "norms of heads": 2, "routers": 1},  # from neighbours to halves
    "glm4_moe": {"rotary embeddings": 2, "routers": 1},
    "glm4": {"rotary embeddings": 2, "residual adds": 4},  # neighbours, in half of each head
    "cohere": {"rotary embeddings": 2},  # neighbours, in float32
}


@pytest.mark.parametrize("model_type", FOUND)
def test_patterns_are_found_in_any_architecture(model_type, device, monkeypatch):
    # On a GPU, only layers of whole strips can be joined.
    sizes = {"vocab_size_per_layer_input": 80, "global_head_dim": 32, "intermediate_size": 128}
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | sizes)
    ordinary = build(model_type).to(device, torch.bfloat16)
    # Gemma 4 leaves the scores' scale to its weights. Without one, its own bf16 logits are 0.037 from float32's.
    for layer in ordinary.model.layers if model_type == "gemma4_text" else ():
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    fast = nc.optimize(copy.deepcopy(ordinary))
    with on_the_fast_path():
        result = generated(fast, **prompt(9, device=device), eos_token_id=None, max_new_tokens=3)
    assert {name: plan_of(fast).fused[name] for name in FOUND[model_type]} == FOUND[model_type]
    with torch.no_grad():
        assert relative_error(torch.stack(result.logits, 1), ordinary(result.sequences[:, :-1]).logits[:, 8:]) < 0.03


@pytest.mark.parametrize(
    ("model_type", "recipe", "found"),
    [
        ("llama", {"activations": "fp8_e4m3:row"}, 3),
        ("llama", {"activations": "nvfp4"}, 3),
        ("llama", {"compute": "fp8"}, 3),
        ("llama", {"compute": "int8"}, 3),
        ("phi3", {"activations": "fp8_e4m3:1x128"}, 3),  # whose projections are one layer already
        ("gemma2", {"activations": "fp8_e4m3:row"}, 0),
        ("llama", {}, 0),
    ],
)
def test_a_norm_casts_for_the_only_layers_that_read_it(model_type, recipe, found, device, monkeypatch):
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | {"hidden_size": 128, "intermediate_size": 128})
    monkeypatch.setattr(compute, "least_rows", lambda *_: 8)
    model = nc.quantize_model(build(model_type).to(device), "nvfp4", **recipe)
    fused, apart = (nc.optimize(each, speculate=False) for each in (model, copy.deepcopy(model)))
    inputs = prompt(9, device=device) | {"eos_token_id": None, "max_new_tokens": 3}
    with on_the_fast_path():
        result = generated(fused, **inputs)
    assert plan_of(fused).fused["casts"] == found
    monkeypatch.delitem(fusing._REWRITES, "casts")
    assert relative_error(torch.stack(result.logits), torch.stack(generated(apart, **inputs).logits)) < 1e-4


def mean_less_norm(self, x):
    x = x - x.mean(-1, keepdim=True)
    return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon))


def sum_norm(self, x):
    return self.weight * (x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + self.variance_epsilon))


def swapped_gate(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def through_a_view(self, x):
    y = self.up_proj(x)
    y[..., :8] = 1.0
    return self.down_proj(y)


@pytest.mark.parametrize(
    ("place", "name", "patch", "found"),
    [
        (llama.LlamaRMSNorm, "forward", mean_less_norm, {"norms": 5, "residual adds": 0}),
        (llama.LlamaRMSNorm, "forward", sum_norm, {"norms": 0, "gates": 2}),
        (llama.LlamaMLP, "forward", swapped_gate, {"gates": 0, "joined projections": 4}),
        (llama, "rotate_half", lambda x: x.roll(x.shape[-1] // 2, -1), {"rotary embeddings": 0, "norms": 5}),
        (llama, "rotate_half", lambda x: torch.cat(x.chunk(2, -1)[::-1], -1), {"rotary embeddings": 0}),
        (llama.LlamaMLP, "forward", through_a_view, {"norms": 0}),
    ],
)
def test_what_only_looks_like_a_pattern_is_left_as_it_is(place, name, patch, found, monkeypatch):
    monkeypatch.setattr(patches, "_KNOWN_PACKAGES", patches._KNOWN_PACKAGES | {__name__})  # as if transformers had it
    monkeypatch.setattr("narrowcast.models.fusing._is_patched", lambda *_: True)
    monkeypatch.setattr(place, name, patch)
    ordinary, fast = pair(initializer_range=0.2)
    assert_generates_alike(ordinary, fast, **prompt(9, 3))
    assert {name: plan_of(fast).fused[name] for name in found} == found


def test_one_line_says_what_was_fused(caplog):
    with caplog.at_level(logging.INFO, "narrowcast"):
        plan_of(pair("gemma2")[1])
    assert caplog.messages[-1:] == [
        "fused in Gemma2ForCausalLM: 9 norms, 4 residual adds, 4 joined projections, 2 rotary embeddings, 2 gates. "
        "Left to torch: 1 div, 1 tanh, 1 mul"
    ]


@pytest.mark.parametrize("model_type", ["granitemoe", "granitemoehybrid"])
def test_in_bf16_every_token_agrees_if_no_router_can_tie(model_type, device, monkeypatch):
    """Where two experts' logits are a rounding apart, either path may take either. Here each token takes all."""
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | {"num_experts_per_tok": 4})
    ordinary = build(model_type).to(device, torch.bfloat16)
    fast = nc.optimize(copy.deepcopy(ordinary))
    result = generated(fast, **prompt(40, device=device, seed=2), eos_token_id=None, max_new_tokens=20)
    assert plan_of(fast).fused["routers"] == 2
    with torch.no_grad():
        expected = ordinary(result.sequences[:, :-1]).logits[0, 39:]
    assert max(map(relative_error, torch.cat(result.logits), expected)) < 0.03
