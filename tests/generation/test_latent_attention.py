"""Latent attention caches only its latents, and generates what the model's own does."""

import copy

import model_sweep
import pytest
import torch
from generation_helpers import (
    assert_generates_alike,
    build,
    generated,
    like_a_gpu,
    on_the_fast_path,
    plan_of,
    prompt,
    small,
)
from helpers import relative_error
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

import narrowcast as nc
from narrowcast.engine.cache import bytes_a_token
from narrowcast.engine.loop import Engine
from narrowcast.engine.sequence import Sequence
from narrowcast.models import patches
from narrowcast.ops import latent
from narrowcast.runtime.dispatch import record_kernels

SIZES = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 48}
SIZES |= {"head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
ENDLESS = {"eos_token_id": None}


def deepseek(device="cpu", format="nvfp4"):
    return small("deepseek_v3", device, format, **SIZES, first_k_dense_replace=2)


def optimized(model, kv_cache=None):
    return nc.optimize(copy.deepcopy(model), kv_cache)


def expand_from(tokens, monkeypatch):
    for name in ("_LEAST_EXPANDING", "_LEAST_EXPANDING_ON_A_CPU"):
        monkeypatch.setattr(latent, name, tokens)


def absorbs(model):
    return [layer.expansion.projection is not None for layer in plan_of(model).model.layers.values()]


@pytest.mark.parametrize("model_type", ["deepseek_v2", "glm4_moe_lite", "minicpm3", "longcat_flash"])
def test_any_architecture_absorbs_its_projection(model_type, device, monkeypatch):
    like_a_gpu(monkeypatch)
    monkeypatch.setattr(model_sweep, "SMALL", model_sweep.SMALL | {"head_dim": 16})
    ordinary = build(model_type).to(device)
    fast = optimized(ordinary)
    assert_generates_alike(ordinary, fast, **prompt(19, 3, device=device), **ENDLESS)
    assert absorbs(fast) == [True, True]


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize(("least_expanding", "products"), [(256, 4), (17, 0)])
def test_a_long_prompt_expands_the_cache_and_a_short_one_does_not(
    least_expanding, products, format, device, monkeypatch
):
    like_a_gpu(monkeypatch, budget=40)
    expand_from(least_expanding, monkeypatch)
    ordinary = deepseek(device, format)
    fast = optimized(ordinary)
    with record_kernels() as used:
        generated(fast, **prompt(20, device=device), max_new_tokens=1)
    assert sum(count for entry, count in used.items() if entry.op == "head_linear") == products
    actual, expected = assert_generates_alike(ordinary, fast, **prompt(95, 41, device=device))
    for ours, theirs in zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True):
        assert relative_error(ours.keys[0], theirs.keys[0]) < 1e-4
        assert relative_error(ours.values[0], theirs.values[0]) < 1e-4


@pytest.mark.parametrize(("kv_cache", "expected"), [(None, 4 * (64 + 16)), ("fp8_e4m3", 64 + 16 + 2 * 4)])
def test_the_cache_takes_the_bytes_of_the_latents(kv_cache, expected):
    assert bytes_a_token(plan_of(optimized(deepseek(), kv_cache)).model) == 2 * expected


@pytest.mark.parametrize("least_expanding", [256, 17])
def test_a_quantized_cache_can_be_gone_on_from(least_expanding, device, monkeypatch):
    expand_from(least_expanding, monkeypatch)
    ordinary = deepseek(device)
    fast = optimized(ordinary, "fp8_e4m3")
    with on_the_fast_path():
        first = generated(fast, **prompt(20, device=device))
        cache = copy.deepcopy(first.past_key_values)
        second = generated(fast, input_ids=first.sequences, past_key_values=first.past_key_values, max_new_tokens=1)
    with torch.no_grad():
        exact = ordinary(first.sequences).logits[:, 19:]
        from_the_same_cache = ordinary(first.sequences[:, -1:], past_key_values=cache).logits[:, 0]
    assert 1e-3 < relative_error(torch.stack([*first.logits, *second.logits], 1), exact) < 0.15
    assert relative_error(second.logits[0], from_the_same_cache) < 0.05


def test_a_projection_that_rounds_its_input_still_does():
    ordinary = deepseek(format=None)
    for layer in ordinary.model.layers:
        nc.quantize_model(torch.nn.Sequential(layer.self_attn.kv_b_proj), "mxfp8", activations="mxfp8")
    fast = optimized(ordinary)
    actual, expected = assert_generates_alike(ordinary, fast, **prompt(9))
    assert absorbs(fast) == [True, True]
    with on_the_fast_path():
        ours = generated(fast, input_ids=actual.sequences, past_key_values=copy.deepcopy(expected.past_key_values))
    theirs = generated(ordinary, input_ids=actual.sequences, past_key_values=actual.past_key_values)
    assert relative_error(torch.stack(ours.logits), torch.stack(theirs.logits)) < 1e-4


def test_weights_that_are_loaded_later_are_followed(device):
    ordinary = deepseek(device)
    fast = optimized(ordinary)
    generated(fast, **prompt(5, device=device))
    weight = ordinary.model.layers[0].self_attn.kv_b_proj.weight
    changed = {"model.layers.0.self_attn.kv_b_proj.weight": nc.quantize(weight.dequantize().flip(0), "nvfp4")}
    for model in (ordinary, fast):
        model.load_state_dict(changed, strict=False)
    assert_generates_alike(ordinary, fast, **prompt(5, device=device))


def test_an_expansion_that_is_no_plain_product_runs_as_it_is(device, monkeypatch):
    like_a_gpu(monkeypatch)
    monkeypatch.setattr(patches, "_KNOWN_PACKAGES", patches._KNOWN_PACKAGES | {__name__})  # as if transformers had it
    expand = DeepseekV3Attention.expand_kv
    monkeypatch.setattr(DeepseekV3Attention, "expand_kv", lambda self, x, k: expand(self, x.clamp(-1, 1), k))
    ordinary = deepseek(device)
    fast = optimized(ordinary)
    assert_generates_alike(ordinary, fast, **prompt(19, 3, device=device))
    assert absorbs(fast) == [False, False]


def test_an_adapter_on_the_projection(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
    ordinary = peft.get_peft_model(deepseek(device), config).eval()
    assert_generates_alike(ordinary, optimized(ordinary), **prompt(9, 3, device=device))


def test_a_text_that_shares_a_prefix_gets_the_same_answer(device, monkeypatch):
    expand_from(17, monkeypatch)
    ordinary = deepseek(device)
    engine = Engine(plan_of(fast := optimized(ordinary)).model, shares_prefixes=True, page_size=16)
    for tokens, reused in (([*range(3, 43)], 0), ([*range(3, 24), 5, 5], 21), ([*range(3, 40), *range(3, 23)], 37)):
        engine.add(sequence := Sequence(tokens, 4))
        while engine.is_busy:
            with torch.no_grad():
                engine.step()
        expected = ordinary.generate(torch.tensor([tokens], device=fast.device), max_new_tokens=4)
        assert (sequence.reused, list(sequence.tokens)) == (reused, expected[0].tolist())
