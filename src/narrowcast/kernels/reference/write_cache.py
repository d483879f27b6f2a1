"""Writing to the caches of keys and values in plain PyTorch."""

import torch
from torch import Tensor

from narrowcast.formats import codec, scale_rules
from narrowcast.formats.parts import Parts, empty_parts
from narrowcast.kernels.contract.specs.write_cache import WriteCall
from narrowcast.kernels.contract.step_operands import Norm, Paging, Rotary, is_scaled_by_token, token_tensors
from narrowcast.kernels.reference.activations import rms_norm


def positioned(x: Tensor, norm: Norm | None, rotary: Rotary | None) -> Tensor:
    """Heads as attention takes them: normed, then rotated."""
    if norm is not None:
        x = rms_norm(x, norm)
    if rotary is None:
        return x
    cos, sin, half = rotary.cos.unsqueeze(1), rotary.sin.unsqueeze(1), rotary.cos.shape[-1]
    first, second, rest = x.split_with_sizes([half, half, x.shape[-1] - 2 * half], -1)
    if rotary.pairs != "halves":
        first, second = x[..., : 2 * half].unflatten(-1, (half, 2)).unbind(-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    if rotary.pairs == "neighbours":
        turned = [torch.stack(turned, -1).flatten(-2)]
    return torch.cat([*turned, rest], -1).to(x.dtype)


def write_cache(call: WriteCall) -> None:
    new = call.new
    rows, tokens, pages, places = _in_rows(call) if call.paging is None else _in_pages(call, call.paging)
    k, v = positioned(new.k, new.k_norm, new.rotary), positioned(new.v, new.v_norm, None)
    for cache, x in ((call.keys, k), (call.values, v)):
        for target, source in [(cache, x)] if isinstance(cache, Tensor) else _packed_pairs(cache, x):
            target[pages, :, places] = source[rows, :, tokens]


def _in_rows(call: WriteCall) -> tuple[Tensor, ...]:
    """The new tokens' two indices, and then those of their places."""
    (batch, _, tokens, _), lengths = call.new.k.shape, call.lengths.unsqueeze(1)
    rows = torch.arange(batch, device=lengths.device).unsqueeze(1)
    # Padding writes its row's first token once more, which needs no look at the lengths.
    positions = (lengths + torch.arange(-tokens, 0, device=lengths.device)).clamp_(min=0)
    return rows, (positions - lengths + tokens).clamp_(max=tokens - 1), rows, positions


def _in_pages(call: WriteCall, paging: Paging) -> tuple[Tensor, ...]:
    tokens, size = torch.arange(call.new.k.shape[2], device=call.device), call.keys.shape[2]
    rows = torch.searchsorted(paging.ends, tokens, right=True)
    positions = tokens + (call.lengths - paging.ends)[rows]
    tokens, rows, positions = torch.stack([tokens, rows, positions])[:, positions >= 0]
    return torch.zeros_like(tokens), tokens, paging.table[rows, positions // size], positions % size


def _packed_pairs(cache: Parts, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    format, scale = cache.format, None
    if not is_scaled_by_token(cache):
        scale = cache.tensors[-1] if format.has_row_scale else None
    elif format.has_global_scale:
        amax = x.float().abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True)
        scale = scale_rules.nvfp4_global_scale(amax)
    packed = empty_parts(format, x, scale)
    codec.quantize_into(packed, x, scale, None)
    return list(zip(token_tensors(cache), packed.tensors, strict=False))
