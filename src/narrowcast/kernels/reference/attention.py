"""Attention in plain PyTorch. It reads the lengths and takes the used part of the cache.

On a GPU that would be a wait, so a cache without pages is masked whole there.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.contract.step_operands import Paging
from narrowcast.kernels.reference.write_cache import positioned, write_cache

_SCORES_AT_ONCE = 1 << 24


def attention(call: AttentionCall) -> None:
    q, out = call.q, call.out.transpose(1, 2)
    if (write := call.write) is not None:
        q = positioned(q, write.new.q_norm, write.new.rotary)
        write_cache(write)
    if call.qv is not None:
        q = torch.cat([q, call.qv], -1)
    if not q.is_cpu and call.paging is None:
        _attend_masked(call, q, out)
        return
    starts, row = [0] * len(call.lengths) if call.starts is None else call.starts.tolist(), 0
    if call.paging is not None:
        for row, (begin, end) in enumerate(itertools.pairwise([0, *call.paging.ends.tolist()])):
            own, length = (slice(None), slice(None), slice(begin, end)), int(call.lengths[row])
            _attend_used(call, q[own], out[own], slice(row, row + 1), max(starts[row], 0), length)
        return
    for (start, length), alike in itertools.groupby(zip(starts, call.lengths.tolist(), strict=True)):
        rows = slice(row, row := row + len(list(alike)))
        _attend_used(call, q[rows], out[rows], rows, max(start, 0), length)


def read(cache: Tensor | Parts, rows: slice | Tensor, first: int, end: int, paging: Paging | None = None) -> Tensor:
    """Positions `first` to `end` of some rows of the batch. Packed values come as float32."""
    if paging is not None:
        size = cache.shape[2]
        table = paging.table[rows, first // size : -(-end // size)]
        pages: Tensor = read(cache, table.flatten(), 0, size).unflatten(0, table.shape)
        return pages.transpose(1, 2).flatten(2, 3)[:, :, first % size :][:, :, : end - first]
    if isinstance(cache, Tensor):
        return cache[rows, :, first:end]
    codes = cache.codes[rows, :, first:end]
    scales = cache.scales[rows, :, first:end] if cache.format.reach == "block" else cache.scales
    part, row_scales = Parts(cache.format, (*codes.shape[:-1], cache.shape[-1]), codes, scales), cache.row_scales
    if row_scales is not None:
        part = part.with_row_scales(row_scales[rows, :, first:end])
    return codec.dequantize(part, torch.float32)


def _attend_used(call: AttentionCall, q: Tensor, out: Tensor, rows: slice, start: int, length: int) -> None:
    """For rows of the batch that have one start and one length."""
    padding = q.shape[2] - max(length - start, 0)
    if padding > 0:
        out[:, :, :padding] = 0
        q, out = q[:, :, padding:], out[:, :, padding:]
    tokens, window = q.shape[2], call.window or length
    if tokens == 0:
        return
    first = max(start, length - tokens + 1 - window)
    k, v = (read(cache, rows, first, length, call.paging) for cache in (call.keys, call.values))
    if not _suits_sdpa(call) or not q.dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()
    if tokens == 1:
        out.copy_(_attend(call, q, k, v, None))
    elif tokens == k.shape[2] <= window and _suits_sdpa(call):
        out.copy_(F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=call.scale, enable_gqa=True))
    else:
        for some in _token_slices(q, k):
            positions = torch.arange(k.shape[2] - tokens, k.shape[2], device=q.device)[some]
            seen = slice(max(int(positions[0]) + 1 - window, 0), int(positions[-1]) + 1)
            ages = positions[:, None] - torch.arange(seen.start, seen.stop, device=q.device)
            visible = (ages >= 0) & (ages < window)
            out[:, :, some] = _attend(call, q[:, :, some], k[:, :, seen], v[:, :, seen], visible)


def _attend_masked(call: AttentionCall, q: Tensor, out: Tensor) -> None:
    """Never waits for the device, at the price of reading the whole cache."""
    capacity, tokens = call.keys.shape[2], q.shape[2]
    window = call.window or capacity
    at = torch.arange(capacity, device=q.device)
    lengths = call.lengths.clamp(0, capacity).view(-1, 1, 1, 1)
    is_used = (at < lengths) & (at > lengths - tokens - window)
    if call.starts is not None:
        is_used &= at >= call.starts.view(-1, 1, 1, 1)
    k, v = (
        read(cache, slice(None), 0, capacity).float().where(is_used.mT, 0)  # stale bytes may be NaN
        for cache in (call.keys, call.values)
    )
    for some in _token_slices(q, k):
        ages = lengths + torch.arange(-tokens, 0, device=q.device)[some, None] - at
        out[:, :, some] = _attend_unfused(call, q[:, :, some].float(), k, v, is_used & (ages >= 0) & (ages < window))


def _suits_sdpa(call: AttentionCall) -> bool:
    return call.sinks is None and call.softcap is None and call.qv is None


def _token_slices(q: Tensor, k: Tensor) -> list[slice]:
    batch, heads, tokens, _ = q.shape
    step = max(1, _SCORES_AT_ONCE // (batch * heads * k.shape[2]))
    return [slice(first, first + step) for first in range(0, tokens, step)]


def _attend(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    if not _suits_sdpa(call):
        return _attend_unfused(call, q, k, v, visible)
    if visible is not None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=call.scale, enable_gqa=True)
    # The heads of a group pass as one head's tokens, so that they share one read of the cache.
    grouped = F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, scale=call.scale)
    return grouped.reshape(*q.shape[:3], -1)


def _attend_unfused(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    keys = k if call.qv is None else torch.cat([k, v], -1)
    scores = (q.reshape(*k.shape[:2], -1, q.shape[3]) @ keys.mT).view(*q.shape[:3], -1) * call.scale
    if call.softcap is not None:
        scores = torch.tanh(scores / call.softcap) * call.softcap
    if visible is not None:
        scores = scores.where(visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if call.sinks is not None:
        total = torch.logaddexp(total, call.sinks.float().view(-1, 1, 1))
    weights = (scores - total.clamp(min=torch.finfo(total.dtype).min)).exp()  # a query that sees nothing gives 0
    return (weights.view(*k.shape[:2], -1, k.shape[2]) @ v).view(*q.shape[:3], -1)
