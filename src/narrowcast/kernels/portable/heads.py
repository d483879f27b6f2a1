"""Device code that loads heads, norms them and rotates them, rounding as eager PyTorch does."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from narrowcast.kernels.common.encode import divide
from narrowcast.kernels.contract.step_operands import Norm, Rotary


class Heads(NamedTuple):
    """A tensor [batch, heads, tokens, size] whose last stride is 1."""

    data: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor


class NormArgs(NamedTuple):
    weight: tl.tensor
    eps: tl.tensor


class Positioning(NamedTuple):
    """What is done to a head, as compile-time constants."""

    size: int
    padded: int  # to a power of two
    half: int = 0  # of the values that are rotated
    norm: str = ""  # its style
    pairs: str = "halves"


def heads_of(x: Tensor) -> Heads:
    x = x if x.stride(3) == 1 else x.contiguous()
    # A stride that nothing steps by is arbitrary; pin it, or it would ask for another binary.
    return Heads(x, *(stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False)))


def norm_args(norm: Norm | None, stand_in: Tensor) -> NormArgs:
    return NormArgs(stand_in, 0.0) if norm is None else NormArgs(norm.weight.contiguous(), float(norm.eps))


def rotary_args(rotary: Rotary | None, stand_in: Heads) -> tuple[Heads, Heads]:
    if rotary is None:
        return stand_in, stand_in
    return heads_of(rotary.cos.unsqueeze(1)), heads_of(rotary.sin.unsqueeze(1))


def positioning_of(size: int, padded: int, rotary: Rotary | None, norm: Norm | None) -> Positioning:
    plain = Positioning(size, padded, norm="" if norm is None else norm.style)
    return plain if rotary is None else plain._replace(half=rotary.cos.shape[2], pairs=rotary.pairs)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype).to(tl.float32)


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, size: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of float32 rows [rows, padded] that are zero past `size`, for a norm that rounds to `dtype`."""
    if dtype == tl.float32:
        # No rounding will hide the sum's last bit, so that must not depend on how a kernel deals a row to threads.
        mean = divide(tl.sum((x * x).to(tl.float64), 1, keep_dims=True), size)
    else:
        mean = tl.sum(x * x, 1, keep_dims=True) / size
    return tl.rsqrt(mean + eps)


@triton.jit
def weighted(normed: tl.tensor, weight: tl.tensor, dtype: tl.constexpr, STYLE: tl.constexpr) -> tl.tensor:
    """The end of an RMS norm: float32 values that `dtype` holds."""
    weight = weight.to(tl.float32)
    if STYLE == "llama":
        normed = rounded(normed, dtype)
    elif STYLE == "gemma":
        weight += 1.0
    return rounded(normed * weight, dtype)


@triton.jit
def head_start(x: Heads, row: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    start = x.data + tl.cast(row, tl.int64) * x.batch_stride + tl.cast(head, tl.int64) * x.head_stride
    return start + tl.cast(token, tl.int64) * x.token_stride


@triton.jit
def _pairs(at: tl.tensor, POSITIONING: tl.constexpr) -> tl.tuple:
    """For places in a result: where each one's value lies, its partner, its angle, and whether it leads its pair."""
    if POSITIONING.pairs == "neighbours":
        return at, at ^ 1, at >> 1, at & 1 == 0
    else:
        is_first = at < POSITIONING.half
        angle = tl.where(is_first, at, at - POSITIONING.half)
        if POSITIONING.pairs == "halves":
            return at, tl.where(is_first, at + POSITIONING.half, at - POSITIONING.half), angle, is_first
        else:
            source = tl.where(at < 2 * POSITIONING.half, 2 * angle + tl.where(is_first, 0, 1), at)
            return source, source ^ 1, angle, is_first


@triton.jit
def load_heads(
    x: Heads,
    cos: Heads,
    sin: Heads,
    norm: NormArgs,
    row: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    exists: tl.tensor,
    POSITIONING: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """All that `positioned` needs, for `tokens` [rows, 1]. AT_ONCE keeps the compiler from putting the loads off."""
    at = tl.arange(0, POSITIONING.padded)[None, :]
    starts = head_start(x, row, heads, tokens)
    own_at, partner_at, angle, _ = _pairs(at, POSITIONING)
    own = tl.load(starts + own_at, exists & (at < POSITIONING.size), 0.0, volatile=AT_ONCE)
    partner, cosines, sines, weight, partner_weight = own, own, own, own, own
    if POSITIONING.norm != "":
        weights = norm.weight + tokens * 0  # a copy for each row, which then lies as the heads do
        weight = tl.load(weights + own_at, exists & (at < POSITIONING.size), 0.0, volatile=AT_ONCE)
    if POSITIONING.half > 0:
        turns = at < 2 * POSITIONING.half
        partner = tl.load(starts + partner_at, exists & turns, 0.0, volatile=AT_ONCE)
        cosines = tl.load(head_start(cos, row, 0, tokens) + angle, exists & turns, 0.0, volatile=AT_ONCE)
        sines = tl.load(head_start(sin, row, 0, tokens) + angle, exists & turns, 0.0, volatile=AT_ONCE)
        if POSITIONING.norm != "":
            partner_weight = tl.load(weights + partner_at, exists & turns, 0.0, volatile=AT_ONCE)
    return own, partner, cosines, sines, weight, partner_weight


@triton.jit
def positioned(loaded: tl.tuple, norm: NormArgs, POSITIONING: tl.constexpr) -> tl.tensor:
    """[rows, padded] in the heads' own type, and zero past their size."""
    own, partner, cosines, sines, weight, partner_weight = loaded
    dtype: tl.constexpr = own.dtype
    STYLE: tl.constexpr = POSITIONING.norm
    x, other = own.to(tl.float32), partner.to(tl.float32)
    at = tl.arange(0, POSITIONING.padded)[None, :]
    if POSITIONING.norm != "":
        factor = inverse_rms(x, norm.eps, POSITIONING.size, dtype)
        x = weighted(x * factor, weight, dtype, STYLE)
        other = weighted(other * factor, partner_weight, dtype, STYLE)
        x = tl.where(at < POSITIONING.size, x, 0.0)
    if POSITIONING.half > 0:
        across = rounded(other * sines.to(tl.float32), sines.dtype)
        turned = rounded(x * cosines.to(tl.float32), cosines.dtype) + tl.where(
            _pairs(at, POSITIONING)[3], -across, across
        )
        x = tl.where(at < 2 * POSITIONING.half, turned, x)
    return x.to(dtype)
