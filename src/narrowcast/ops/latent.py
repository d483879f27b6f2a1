"""Latent attention, as DeepSeek's. The cache has a small vector for each token, and a rotary key that all heads share.

A projection of that vector gives each head's value and the rest of its key. A pass of few tokens *absorbs* it: the
queries go through it backwards, attend to the vectors themselves, and the results go through it forwards. That takes
three times the arithmetic for each pair of tokens, so a long prompt expands the cache instead, for one pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.specs.head_linear import HeadCall
from narrowcast.kernels.reference.attention import read
from narrowcast.kernels.reference.write_cache import positioned
from narrowcast.ops import step
from narrowcast.ops.quantize import quantize
from narrowcast.ops.step import Norm, Paging, Rotary
from narrowcast.runtime import dispatch

# Tokens a row. With DeepSeek's sizes both forms take as much arithmetic at 170, but a CPU absorbs in float32.
_LEAST_EXPANDING, _LEAST_EXPANDING_ON_A_CPU = 256, 64
_MOST_EXPANDED = 1 << 30  # bytes

Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of latents and rotary keys, [batch, 1, tokens, size]


class Expansion(NamedTuple):
    """How a layer makes keys and values."""

    expand: Expand
    heads: int
    key_size: int
    value_size: int
    # If `expand` only multiplies by this layer's weight, which `HeadCall` describes, and appends the rotary key.
    projection: nn.Linear | None

    @property
    def activations(self) -> str | None:
        return getattr(self.projection, "activations", None)

    def rounded(self, latents: Tensor) -> Tensor:
        """As the projection rounds its input. They are cached so, since an absorbed one never sees them."""
        if self.activations is None:
            return latents
        scale = getattr(self.projection, "activation_scale", None)
        return quantize(latents, self.activations, scale=scale).dequantize()


def attend_latents(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    latents: Tensor,
    lengths: Tensor,
    paging: Paging,
    expansion: Expansion,
    *,
    q_plain: Tensor,
    rotary: Rotary | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    scale: float | None = None,
    **options: object,
) -> Tensor:
    """`step.attend`, where q and k are the rotary parts, `q_plain` is the rest of the queries, and v the latents."""
    if expansion.activations is not None:
        v, v_norm = expansion.rounded(v if v_norm is None else step.add_rms_norm(v, None, v_norm)[0]), None
    options["scale"] = expansion.key_size**-0.5 if scale is None else scale
    steps = {"rotary": rotary, "k_norm": k_norm, "v_norm": v_norm}
    if expansion.projection is not None and not _is_worth_expanding(q, latents, paging, expansion):
        weight = expansion.projection.weight
        qv = head_linear(q_plain[0].transpose(0, 1), weight, "keys", v.shape[3]).transpose(0, 1)[None]
        means = step.attend(q, k, v, keys, latents, lengths, paging, qv=qv, q_norm=q_norm, **steps, **options)  # type: ignore[arg-type]
        return head_linear(means[0], weight, "values", expansion.value_size)[None]
    step.write_cache(k, v, keys, latents, lengths, paging, **steps)  # type: ignore[arg-type]
    q = torch.cat([q_plain, positioned(q, q_norm, rotary)], -1)
    return step.attend(q, None, None, *_expanded(keys, latents, lengths, paging, expansion), **options)  # type: ignore[arg-type]


def _is_worth_expanding(q: Tensor, latents: Tensor, paging: Paging, expansion: Expansion) -> bool:
    """By sizes alone, which a graph keeps."""
    position_bytes = expansion.heads * (expansion.key_size + expansion.value_size) * q.itemsize
    is_long = q.shape[2] >= (_LEAST_EXPANDING_ON_A_CPU if q.is_cpu else _LEAST_EXPANDING) * len(paging.table)
    return is_long and paging.table.numel() * latents.shape[2] * position_bytes <= _MOST_EXPANDED


def _expanded(
    keys: Tensor, latents: Tensor, lengths: Tensor, paging: Paging, expansion: Expansion
) -> tuple[Tensor, Tensor, Tensor, Paging]:
    """A paged cache of every head's keys and values. On a CPU this reads the lengths, so no graph can hold it."""
    size, table = latents.shape[2], paging.table
    if lengths.is_cpu:
        table = table[:, : max(ceil_div(int(lengths.max()), size), 1)]
    vectors, rotary_keys = (
        read(step.stored(each), table.flatten(), 0, size).to(each.dtype) for each in (latents, keys)
    )
    # What no token has written may be NaN, or change a scale that all share.
    positions = torch.arange(table.shape[1] * size, device=table.device).view(-1, size)
    is_unused = (positions >= lengths[:, None, None]) | (table == 0)[:, :, None]
    expanded = expansion.expand(vectors.masked_fill_(is_unused.view(-1, 1, size, 1), 0), rotary_keys)
    in_order = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)
    return *expanded, lengths, paging._replace(table=in_order)


def head_linear(x: Tensor, weight: Tensor, role: str, outputs: int) -> Tensor:
    """As `HeadCall` describes."""
    out = x.new_empty((*x.shape[:2], outputs))
    dispatch.run(HeadCall(x if x.stride(2) == 1 else x.contiguous(), step.stored(weight), out, role))
    return out
