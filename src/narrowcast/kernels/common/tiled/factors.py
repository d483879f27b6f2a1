"""The scales and the bias that a tile's finished sums get. They are loaded first, to arrive while it multiplies."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.tiled.placement import Place, Problem, weight_rows, x_rows
from narrowcast.kernels.common.tiled.spec import sums_layout


class Factors(NamedTuple):
    """What a call lacks has a stand-in, which is never read."""

    row_scales: gl.tensor
    row_scale_stride: gl.tensor
    expert_scale_stride: gl.tensor
    has_row_scales: gl.tensor
    x_scales: gl.tensor
    x_scale_stride: gl.tensor
    bias: gl.tensor
    has_bias: gl.tensor


class TileFactors(NamedTuple):
    row_scales: gl.tensor
    bias: gl.tensor
    x_scales: gl.tuple  # of the head and of the tail, if x has any


@gluon.jit
def _load_x_scales(
    factors: Factors, problem: Problem, first: gl.tensor, ROWS: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """One a thread, so that they wait in a single register."""
    rows = x_rows(problem, first + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), SPEC)
    return gl.load(factors.x_scales + gl.minimum(rows, problem.m - 1) * factors.x_scale_stride)


@gluon.jit
def load_factors(factors: Factors, problem: Problem, place: Place, SPEC: gl.constexpr) -> TileFactors:
    within = gl.arange(
        0, SPEC.BN, gl.SliceLayout(1, sums_layout(gl.num_warps(), SPEC.head, SPEC.is_fp8, SPEC.uses_wgmma))
    )
    cols, takes_bias = weight_rows(problem, place, within, SPEC), (within >= 0) & (factors.has_bias != 0)
    if SPEC.may_fold:
        is_folded = problem.fold != 0
        cols = gl.minimum(gl.where(is_folded, place.col // 2 + within % 64, cols), problem.out_cols - 1)
        takes_bias &= (within < 64) | ~is_folded
    at = place.expert * factors.expert_scale_stride + cols * factors.row_scale_stride
    row_scales = gl.load(factors.row_scales + at, mask=factors.has_row_scales != 0, other=1.0)
    bias = gl.load(factors.bias + place.expert * problem.n + cols, mask=takes_bias, other=0.0)
    x_scales: gl.tuple = ()
    if SPEC.has_x_scales:
        x_scales += (_load_x_scales(factors, problem, place.row, SPEC.head, SPEC),)
        if SPEC.tail:
            x_scales += (_load_x_scales(factors, problem, place.row + SPEC.head, SPEC.tail, SPEC),)
    return TileFactors(row_scales, bias, x_scales)


@gluon.jit
def apply_factors(sums: gl.tensor, factors: TileFactors, PART: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """To the tile's head, which is part 0, or its tail."""
    MMA: gl.constexpr = sums.type.layout
    if SPEC.has_x_scales:
        sums *= gl.convert_layout(factors.x_scales[PART], gl.SliceLayout(0, MMA))[None, :]
    gains = gl.convert_layout(
        SPEC.gain * factors.row_scales, gl.SliceLayout(1, MMA), assert_trivial=not SPEC.is_swapped
    )
    bias = gl.convert_layout(factors.bias.to(gl.float32), gl.SliceLayout(1, MMA), assert_trivial=not SPEC.is_swapped)
    return sums * gains[:, None] + bias[:, None]
