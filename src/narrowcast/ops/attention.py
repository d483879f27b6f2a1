"""narrowcast.attention"""

import math
from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.ops.library import register
from narrowcast.ops.quantize import check_plain
from narrowcast.runtime import dispatch
from narrowcast.tensor import QTensor, canonical_parts


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    *,
    starts: Tensor | None = None,
) -> Tensor:
    """Causal attention of each sequence's last T tokens over a cache, at a cost that follows `lengths`.

    `q` and the result are [B, heads, T, D]. `k` and `v` are [B, KV heads, capacity, D], plain or QTensors.
    `lengths` is int32 [B] on their device, and counts the T tokens; what the cache holds past it never matters.

    `scale` multiplies the scores, by default by D ** -0.5. With `window`, a token sees that many positions, its own
    included. `sinks`, [heads], are logits that take a share of the softmax and add nothing. `softcap` turns a score s
    into softcap * tanh(s / softcap). `starts`, like `lengths`, gives each sequence's first position after its left
    padding. A token that sees no position gets zeros.
    """
    _check_heads(q, k, v)
    _check_positions("lengths", lengths, q)
    if starts is not None:
        _check_positions("starts", starts, q)
    if type(lengths) is Tensor and q.numel() and not torch.compiler.is_compiling():
        _check_lengths(lengths, q.shape[2], k.shape[2])  # here too, since a replay of the op skips its Python
    _check_options(q, scale, window, sinks, softcap)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (q, k, v, sinks)):
        raise UnsupportedError("attention has no backward pass; call it under torch.no_grad(), or detach its inputs")
    options = (q.shape[3] ** -0.5 if scale is None else scale, window, sinks, softcap)
    caches = (*_flattened(k, q.dtype), *_flattened(v, q.dtype), v.shape[3])
    out: Tensor = _ATTENTION(q, *caches, lengths, starts, *options)
    return out.transpose(1, 2)


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_plain("q", q)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor or a QTensor, not {type(x).__name__}")
        if x.ndim != 4 or not x.shape[1] or not x.shape[3]:
            raise ArgumentError(f"{name} must be [batch, heads, positions, head size], not {tuple(x.shape)}")
        if x.device != q.device:
            raise ArgumentError(f"{name} is on {x.device}, but q is on {q.device}")
        if not isinstance(x, QTensor) and x.dtype != q.dtype:
            raise ArgumentTypeError(f"{name} is {x.dtype}; it must be {q.dtype} as q is, or a QTensor")
    shapes = ((q.shape[0], q.shape[3], *k.shape[:3]), (k.shape[0], k.shape[3], *v.shape[:3]))
    if shapes[0] != shapes[1]:
        raise ArgumentError(
            f"q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}: all need one batch size, "
            "q and k one head size, and k and v the same heads and capacity"
        )
    if q.shape[1] % k.shape[1]:
        raise ArgumentError(f"q's {q.shape[1]} heads are not a multiple of the {k.shape[1]} heads of k and v")
    if q.shape[2] > k.shape[2]:
        raise ArgumentError(f"q's {q.shape[2]} tokens do not fit a cache whose capacity is {k.shape[2]}")


def _check_positions(name: str, positions: Tensor, q: Tensor) -> None:
    if not isinstance(positions, Tensor) or positions.dtype != torch.int32:
        kind = positions.dtype if isinstance(positions, Tensor) else type(positions).__name__
        raise ArgumentTypeError(f"{name} must be an int32 tensor, not {kind}")
    if positions.shape != q.shape[:1] or positions.device != q.device:
        raise ArgumentError(
            f"{name} must be ({q.shape[0]},) on {q.device}, not {tuple(positions.shape)} on {positions.device}"
        )


def _check_lengths(lengths: Tensor, tokens: int, capacity: int) -> None:
    if lengths.is_cpu and not all(tokens <= length <= capacity for length in lengths.tolist()):
        raise ArgumentError(
            f"lengths must lie between q's {tokens} tokens and the capacity, {capacity}, not {lengths.tolist()}"
        )


def _check_options(
    q: Tensor, scale: float | None, window: int | None, sinks: Tensor | None, softcap: float | None
) -> None:
    for name, value, kind in (("scale", scale, float), ("window", window, int), ("softcap", softcap, float)):
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, (int, kind)):
            raise ArgumentTypeError(f"{name} must be a Python {kind.__name__} or None, not {type(value).__name__}")
        if not 0 < value < math.inf:
            raise ArgumentError(f"{name} must be positive and finite, not {value}")
    if sinks is not None:
        check_plain("sinks", sinks)
        if sinks.shape != q.shape[1:2] or sinks.device != q.device:
            raise ArgumentError(
                f"sinks must be ({q.shape[1]},) on {q.device}, one a head, not {tuple(sinks.shape)} on {sinks.device}"
            )


def _flattened(cache: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, Tensor | None, str | None]:
    if not isinstance(cache, QTensor):
        return cache, None, None, None
    if cache.block_dim != -1 or FORMATS[cache.format].block_rows > 1:  # a token's values do not lie together
        return cache.dequantize(dtype), None, None, None
    parts = canonical_parts(cache)
    return parts.codes, parts.scales, parts.global_scale, parts.format.name


def _cache(
    data: Tensor, scales: Tensor | None, global_scale: Tensor | None, format: str | None, size: int
) -> Tensor | Parts:
    if format is None or scales is None:
        return data
    return Parts(FORMATS[format], (*data.shape[:3], size), data, scales, global_scale)


def _output(q: Tensor, *args: Any) -> Tensor:
    value_size = args[8]
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], value_size))


def _run(
    q: Tensor,
    k: Tensor,
    k_scales: Tensor | None,
    k_global_scale: Tensor | None,
    k_format: str | None,
    v: Tensor,
    v_scales: Tensor | None,
    v_global_scale: Tensor | None,
    v_format: str | None,
    value_size: int,
    lengths: Tensor,
    starts: Tensor | None,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    batch, heads, tokens, size = q.shape
    out = q.new_empty((batch, tokens, heads, value_size))
    if not out.numel():
        return out
    _check_lengths(lengths, tokens, k.shape[2])
    keys = _cache(k, k_scales, k_global_scale, k_format, size)
    values = _cache(v, v_scales, v_global_scale, v_format, value_size)
    call = AttentionCall(q, keys, values, lengths, out, scale, starts, window, sinks, softcap)
    dispatch.run(call)
    return call.out


_ATTENTION = register("attention", _run, _output)
