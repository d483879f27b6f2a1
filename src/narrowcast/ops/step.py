"""The ops of a decoding step besides its matmuls, each in as few launches as it can be.

They are internal: they check little, have no gradients, and are meant for eager code and CUDA graphs.
"""

from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS, get_format
from narrowcast.formats.parts import Parts, empty_parts
from narrowcast.kernels.contract.specs.add_rms_norm import NormCall
from narrowcast.kernels.contract.specs.attention import AttentionCall
from narrowcast.kernels.contract.specs.deal import deal_call
from narrowcast.kernels.contract.specs.gated import GateCall
from narrowcast.kernels.contract.specs.routing import route_call
from narrowcast.kernels.contract.specs.sample import NO_TOKEN, Rule, SampleCall
from narrowcast.kernels.contract.specs.write_cache import WriteCall
from narrowcast.kernels.contract.step_operands import (
    GateKind,
    NewTokens,
    Norm,
    Paging,
    Rotary,
    Router,
    Routing,
    token_tensors,
)
from narrowcast.kernels.reference.attention import read
from narrowcast.runtime import dispatch
from narrowcast.runtime.replay import replayed
from narrowcast.tensor import QTensor, stored_parts, wrap

__all__ = ["NO_TOKEN", "Norm", "Paging", "Rotary", "Router", "Routing", "Rule"]


def empty_cache(
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    format: str | None = None,
    scale: Tensor | float | None = None,
) -> Tensor:
    """Room for keys or values: [batch, KV heads, capacity, size], or [pages, KV heads, page size, size].

    A static `scale` is one in all, or one for each head. Without it, each token of each head gets its own float32
    scale as it is written.
    """
    if format is None:
        return torch.empty(shape, dtype=dtype, device=device)
    described = get_format(format)
    if not described.has_row_scale:
        raise ArgumentError(f"a cache is FP8 with one scale a tensor or a row, or nvfp4; not {described.name}")
    if described.reach != "block":
        described = FORMATS[f"fp8_{described.element.name}:{'row' if scale is None else 'tensor'}"]
    like = torch.empty((), device=device).expand(shape)
    if scale is None:
        return wrap(empty_parts(described, like, like[..., :1]), -1, dtype)
    scale = torch.as_tensor(scale, dtype=torch.float32, device=device)
    scale = scale.reshape(() if scale.numel() == 1 else (1, shape[1], 1, 1)).clone()
    return wrap(empty_parts(described, like).with_row_scales(scale), -1, dtype)


def cache_tensors(cache: Tensor) -> list[Tensor]:
    """What a cache stores for each position, as plain tensors with its first three dimensions."""
    return token_tensors(stored(cache))


def read_cache(cache: Tensor, length: int) -> Tensor:
    """The first `length` positions as a plain tensor: a view if the cache is plain."""
    return read(stored(cache), slice(None), 0, length).to(cache.dtype)


def write_cache(
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    paging: Paging | None = None,
    *,
    rotary: Rotary | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
) -> None:
    """Make k and v the last tokens of the caches. Where a length is less than their count, the first are padding."""
    dispatch.run(
        WriteCall(stored(keys), stored(values), lengths, NewTokens(k, v, rotary, None, k_norm, v_norm), paging)
    )


def stored(cache: Tensor) -> Tensor | Parts:
    return stored_parts(cache) if isinstance(cache, QTensor) else cache


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    paging: Paging | None = None,
    *,
    rotary: Rotary | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    qv: Tensor | None = None,
    starts: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Norm and rotate q and k, write k and v as the last tokens of the caches, and take `narrowcast.attention`.

    q, k and v are [batch, heads, tokens, size], with any strides. The result is [batch, tokens, heads, size].
    Without k and v, the caches have those tokens already, and q is taken as it is. `AttentionCall` describes `qv`.
    """
    steps = [
        each and list(each) for each in (paging, rotary, q_norm, k_norm, v_norm)
    ]  # a replay finds tensors in lists
    return replayed(_attend, q, qv, k, v, keys, values, lengths, steps, scale, starts, window, sinks, softcap)


def _attend(
    q: Tensor,
    qv: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    steps: Any,
    scale: float | None,
    starts: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    batch, heads, tokens, size = q.shape
    out = q.new_empty((batch, tokens, heads, values.shape[3]))
    paging, rotary, *norms = steps
    norms = [each and Norm(*each) for each in norms]
    new = None if k is None or v is None else NewTokens(k, v, rotary and Rotary(*rotary), *norms)
    scale = size**-0.5 if scale is None else scale
    operands = (q, stored(keys), stored(values), lengths, out, scale)
    dispatch.run(AttentionCall(*operands, starts, window, sinks, softcap, new, paging and Paging(*paging), qv))
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor | None, norm: Norm | None, *, first: Norm | None = None, routing: Routing | None = None
) -> tuple[Tensor, Tensor]:
    """`norm(summed)` and `summed = residual + first(x)`. With `routing`, x is `combine(x, routing)`.

    Without `norm`, both are the sum.
    """
    slots, weights = (None, None) if routing is None else (routing.slots, routing.weights)
    normed, *summed = replayed(_add_rms_norm, x, residual, norm and list(norm), first and list(first), slots, weights)
    return normed, summed[0] if summed else x if norm else normed


def _add_rms_norm(x: Tensor, residual: Tensor | None, norm: Any, first: Any, slots: Any, weights: Any) -> list[Tensor]:
    shape = residual.shape if residual is not None else x.shape if slots is None else (len(slots), x.shape[1])
    summed = None if residual is None and first is None and slots is None else x.new_empty(shape)
    normed, residual = norm and x.new_empty(shape), None if residual is None else residual.contiguous()
    dispatch.run(
        NormCall(x.contiguous(), summed, normed, residual, norm and Norm(*norm), first and Norm(*first), slots, weights)
    )
    return [each for each in (normed, summed) if each is not None]


def route(x: Tensor, logits: Tensor, router: Router, bias: Tensor | None = None) -> Routing:
    """Deal the tokens [tokens, hidden] to their experts. `bias` is added to the scores that choose them."""
    call = route_call(x.contiguous(), logits.contiguous(), router, bias)
    dispatch.run(call)
    return call.out


def deal(x: Tensor, chosen: Tensor, weights: Tensor, experts: int, expert_map: Tensor | None = None) -> Routing:
    """As `route`, where another router has chosen and weighted the experts. `DealCall` has the details."""
    call = deal_call(x.contiguous(), chosen.int().contiguous(), weights.contiguous(), experts, expert_map)
    dispatch.run(call)
    return call.out


def combine(rows: Tensor, routing: Routing) -> Tensor:
    """Each token's weighted sum of its experts' rows, [tokens, hidden]."""
    out = rows.new_empty((len(routing.slots), rows.shape[1]))
    dispatch.run(NormCall(rows.contiguous(), out, slots=routing.slots, weights=routing.weights))
    return out


def gated(gate_up: Tensor, kind: GateKind, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """The activated gate times up. `alpha` and `limit` are for "clamped", which is gpt-oss's."""
    out = gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))
    dispatch.run(GateCall(gate_up.contiguous(), kind, alpha, limit, out))
    return out


def sample(
    logits: Tensor, rules: Tensor | None = None, noise: Tensor | None = None, counts: Tensor | None = None
) -> Tensor:
    """A token for each row of `logits`: the likeliest, or as `SampleCall` describes."""
    return replayed(_sample, logits.contiguous(), rules, noise, counts)


def _sample(logits: Tensor, rules: Tensor | None, noise: Tensor | None, counts: Tensor | None) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.int64)
    dispatch.run(SampleCall(logits, out, rules, noise, counts))
    return out
