"""The ops of a decoding step against the transformers code that they replace."""

from types import SimpleNamespace

import pytest
import torch
from attention_helpers import exact_attention, int32
from helpers import assert_close, assert_equal, exact_values, randn, relative_error
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssRMSNorm, GptOssTopKRouter
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import narrowcast as nc
from narrowcast.ops import step
from narrowcast.ops.plain_linear import plain_linear

NORMS = {"llama": LlamaRMSNorm, "gpt_oss": GptOssRMSNorm, "gemma": Gemma3RMSNorm}


def assert_rounds_alike(actual, expected):
    """Equal, but for the few values that `exp` or the order of a sum moves by a last place."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual != expected).float().mean() < 0.01
    assert relative_error(actual, expected) < 1e-3


def norm_pair(style, size, device, seed=0):
    module = NORMS[style](size, 1e-5).to(device, torch.bfloat16).requires_grad_(False)
    module.weight.copy_(randn(size, seed=seed))
    return module, step.Norm(module.weight, 1e-5, style)


@pytest.mark.parametrize("style", NORMS)
def test_add_rms_norm(style, device):
    x, residual = (randn(2, 3, 360, device=device, seed=seed) for seed in (1, 2))
    (module, norm), (first_module, first) = norm_pair(style, 360, device), norm_pair(style, 360, device, seed=3)
    for given, options, summed in [
        (None, {}, x),
        (residual, {}, residual + x),
        (residual, {"first": first}, residual + first_module(x)),
    ]:
        results = step.add_rms_norm(x, given, norm, **options)
        assert_rounds_alike(results[0], module(summed))
        assert_rounds_alike(results[1], summed)


@pytest.mark.parametrize(("format", "scale"), [(None, None), ("fp8_e4m3", None), ("fp8_e4m3", 0.02), ("nvfp4", None)])
def test_a_prompt_and_then_a_token(format, scale, device):
    qkv, angles = randn(2, 6, 8, 64, device=device).transpose(1, 2), randn(2, 6, 32, device=device)
    q, k, v = qkv.split([4, 2, 2], 1)
    (q_module, q_norm), (k_module, k_norm) = norm_pair("llama", 64, device), norm_pair("llama", 64, device, seed=1)
    caches = [step.empty_cache((2, 2, 16, 64), q.dtype, device, format, scale) for _ in "kv"]
    outs = []
    for tokens in (slice(0, 5), slice(5, 6)):
        rotary = step.Rotary(angles.cos()[:, tokens], angles.sin()[:, tokens])
        new, lengths = [each[:, :, tokens] for each in (q, k, v)], int32([tokens.stop] * 2, device)
        outs.append(step.attend(*new, *caches, lengths, rotary=rotary, q_norm=q_norm, k_norm=k_norm))
    q, k = apply_rotary_pos_emb(q_module(q), k_module(k), angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2))
    for cache, x in zip(caches, (k, v), strict=True):
        if format == "nvfp4":
            x = nc.quantize(x, format, scale=x.float().cpu().abs().amax(-1, keepdim=True).div(2688).to(device))
        elif format is not None:
            x = nc.quantize(x, format if scale else f"{format}:row", scale=scale)
        assert_rounds_alike(step.read_cache(cache, 6), exact_values(x).to(q.dtype))
    assert_close(torch.cat(outs, 1).transpose(1, 2).cpu(), exact_attention(q, *caches, lengths), 4e-3)


def test_padding_is_not_written(device):
    k, v = (randn(3, 2, 5, 32, device=device, seed=seed) for seed in (1, 2))
    keys, values = torch.zeros(2, 3, 2, 16, 32, dtype=k.dtype, device=device)
    step.write_cache(k, v, keys, values, int32([7, 2, 0], device))
    for cache, x in ((keys, k), (values, v)):
        assert_equal(cache[0], torch.nn.functional.pad(x[0], (0, 0, 2, 9)))
        assert_equal(cache[1], torch.nn.functional.pad(x[1, :, 3:], (0, 0, 0, 14)))


def test_a_cache_refuses_formats_that_it_cannot_write():
    with pytest.raises(ValueError, match="not mxfp4"):
        step.empty_cache((1, 1, 16, 64), torch.bfloat16, torch.device("cpu"), "mxfp4")


@pytest.mark.parametrize(
    ("router_type", "normalize"), [(Qwen3MoeTopKRouter, True), (Qwen3MoeTopKRouter, False), (GptOssTopKRouter, True)]
)
@pytest.mark.parametrize("tokens", [1, 11])
def test_routing(router_type, normalize, tokens, device):
    sizes = {"num_experts": 12, "num_local_experts": 12, "num_experts_per_tok": 3, "hidden_size": 40}
    router = router_type(SimpleNamespace(**sizes, norm_topk_prob=normalize)).to(device).requires_grad_(False)
    for parameter in router.parameters():
        parameter.copy_(randn(*parameter.shape) / 4)
    x = randn(tokens, 40, dtype=torch.float32, device=device)
    logits, weights, chosen = router(x)
    assert_close(plain_linear(x, router.weight, getattr(router, "bias", None)), logits)
    routing = step.route(x, logits, step.Router(3, x.dtype, normalize))
    experts, order = chosen.flatten().sort(stable=True)
    assert_close(routing.weights, weights)
    assert_equal(routing.experts, experts)
    assert_equal(routing.rows, x[order // 3])
    assert_equal(routing.offsets, experts.bincount(minlength=12).cumsum(0).int())
    rows = routing.rows * experts[:, None]
    combined = x * (chosen * weights).sum(1, keepdim=True)
    assert_close(step.combine(rows, routing), combined)
    _, summed = step.add_rms_norm(rows, x[None], step.Norm(x[0], 1e-5), routing=routing)
    assert_close(summed, (x + combined)[None])


def test_gates(device):
    x = randn(3, 2 * 180, device=device) * 5
    gate, up = x.chunk(2, -1)
    assert_rounds_alike(step.gated(x, "clamped"), GptOssExperts._apply_gate(SimpleNamespace(alpha=1.702, limit=7.0), x))
    assert_rounds_alike(step.gated(x, "silu"), torch.nn.functional.silu(gate) * up)
    assert_rounds_alike(step.gated(x, "gelu_tanh"), torch.nn.functional.gelu(gate, approximate="tanh") * up)
