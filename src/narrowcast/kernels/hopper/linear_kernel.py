"""The Hopper matmul: the device code.

It computes out^T = W @ x^T. That makes the weight wgmma's register operand, so it is decoded in
place and never returns to shared memory, and it lets M be as small as 8. One warp feeds a ring of
shared-memory slots, and one or two warpgroups multiply.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowcast.kernels.hopper import stream_k
from narrowcast.kernels.hopper.multiply import multiply, sums_layout
from narrowcast.kernels.hopper.output import store_tile, store_tile_or_folded
from narrowcast.kernels.hopper.overlap import prefetch_fragments, prefetch_rows, wait_for_previous_kernel
from narrowcast.kernels.hopper.placement import Problem, place_of, weight_rows, x_rows
from narrowcast.kernels.hopper.ring import Ring, Sources, allocate, produce
from narrowcast.kernels.portable.epilogue import Destination, copy_scale, destination

COUNTER_WORDS = gl.constexpr(1024)  # room for 512 blocks' int64 counters


class Factors(NamedTuple):
    """What is applied to the finished sums."""

    row_scales: gl.tensor
    row_scale_stride: gl.tensor
    expert_scale_stride: gl.tensor
    has_row_scales: gl.tensor
    x_scales: gl.tensor
    x_scale_stride: gl.tensor
    has_x_scales: gl.tensor
    bias: gl.tensor
    has_bias: gl.tensor


@gluon.jit
def _consume(
    ring: Ring,
    schedule: stream_k.Schedule,
    problem: Problem,
    factors: Factors,
    out: Destination,
    scratch: gl.tensor,
    S: gl.constexpr,
    W: gl.constexpr,
    E: gl.constexpr,
    OUT: gl.constexpr,
    R: gl.constexpr,
) -> None:
    MMA: gl.constexpr = sums_layout(gl.num_warps(), S.BM, S.is_fp8)
    counters, partials = scratch.to(gl.pointer_type(gl.int64)), scratch + COUNTER_WORDS
    total = stream_k.total_steps(schedule)
    done, slot, phase = 0, 0, 0
    wait_for_previous_kernel()
    stream_k.claim_counters(schedule, counters)
    while done < total:
        tile, _, count = stream_k.locate(schedule, done)
        place = place_of(problem, tile, S)
        within = gl.arange(0, S.BN, gl.SliceLayout(1, MMA))
        cols, takes_bias = weight_rows(problem, place, within, S), (within >= 0) & (factors.has_bias != 0)
        if S.may_fold:
            is_folded = problem.fold != 0
            cols = gl.minimum(gl.where(is_folded, place.col // 2 + within % 64, cols), problem.out_cols - 1)
            takes_bias &= (within < 64) | ~is_folded
        at = place.expert * factors.expert_scale_stride + cols * factors.row_scale_stride
        row_scales = gl.load(factors.row_scales + at, mask=factors.has_row_scales != 0, other=1.0)
        bias = gl.load(factors.bias + place.expert * problem.n + cols, mask=takes_bias, other=0.0)

        acc, slot, phase = multiply(ring, slot, phase, count, S, W, MMA)

        is_complete = count == schedule.steps
        if not is_complete:
            acc, is_complete = stream_k.combine(schedule, tile, acc, partials, counters)
        if is_complete:
            if factors.has_x_scales != 0:
                rows = x_rows(problem, place.row + gl.arange(0, S.BM, gl.SliceLayout(0, MMA)), S)
                acc *= gl.load(factors.x_scales + gl.minimum(rows, problem.m - 1) * factors.x_scale_stride)[None, :]
            sums = acc * S.gain * row_scales[:, None] + bias.to(gl.float32)[:, None]
            if S.may_fold:
                store_tile_or_folded(sums, out, problem, place, S, E, OUT, R)
            else:
                store_tile(sums, out, problem, place, S, E, OUT, R)
        done += count


@gluon.jit(
    do_not_specialize=[
        *("row_length", "row_words", "x_row_words", "row_scale_stride", "expert_scale_stride", "has_row_scales"),
        *("x_scale_stride", "has_x_scales", "has_bias", "m", "n", "row_tiles", "fold"),
        *("tiles", "steps", "split_tiles", "share", "most_parts", "prefetch_steps", "lead"),
    ],
    do_not_specialize_on_alignment=["raw_scales", "x_words", "row_scales", "x_scales", "bias", "out_scale"],
)
def hopper_linear(
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,  # in a fragment order, else None
    raw_codes: gl.tensor,
    raw_scales: gl.tensor,
    x_words: gl.tensor,
    row_length: gl.tensor,  # of the weight: in chunks, or if it is canonical in bytes
    row_words: gl.tensor,
    x_row_words: gl.tensor,
    row_scales: gl.tensor,
    row_scale_stride: gl.tensor,
    expert_scale_stride: gl.tensor,
    has_row_scales: gl.tensor,
    x_scales: gl.tensor,
    x_scale_stride: gl.tensor,
    has_x_scales: gl.tensor,
    bias: gl.tensor,
    has_bias: gl.tensor,
    out_data: gl.tensor,
    out_scales: gl.tensor,
    out_width: gl.tensor,
    out_blocks: gl.tensor,
    out_scale: gl.tensor,
    out_scale_copy: gl.tensor,
    scratch: gl.tensor,
    table: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    out_cols: gl.tensor,
    row_tiles: gl.tensor,
    fold: gl.tensor,
    tiles: gl.tensor,
    steps: gl.tensor,
    split_tiles: gl.tensor,
    share: gl.tensor,
    most_parts: gl.tensor,
    prefetch_steps: gl.tensor,
    lead: gl.tensor,
    S: gl.constexpr,
    W: gl.constexpr,
    E: gl.constexpr,
    OUT: gl.constexpr,
    R: gl.constexpr,
) -> None:
    words, x_words = raw_scales.to(gl.pointer_type(gl.int32)), x_words.to(gl.pointer_type(gl.int32))
    sources = Sources(x, codes, scales if S.is_woven else codes, words, x_words, row_words, x_row_words)
    if S.is_grouped:  # only the device knows how many tiles there are
        wait_for_previous_kernel()
        problem = Problem(m, n, out_cols, gl.load(table), table, fold)
        schedule = stream_k.schedule_for(problem.row_tiles * gl.cdiv(n, S.BN), steps, most_parts)
    else:
        problem = Problem(m, n, out_cols, row_tiles, scratch, fold)
        schedule = stream_k.Schedule(tiles, steps, split_tiles, share)
        if S.is_woven:
            SCALE_WORDS: gl.constexpr = scales.block_type.shape[2]
            prefetch_fragments(raw_codes, raw_scales, row_length, prefetch_steps, schedule, problem, S, SCALE_WORDS)
        else:
            prefetch_rows(raw_codes, words, row_length, row_words, prefetch_steps, schedule, problem, S, W)
    ring = allocate(sources, S)
    if out_scale is not None:
        wait_for_previous_kernel()
        copy_scale(out_scale, out_scale_copy)
    factors = Factors(
        *(row_scales, row_scale_stride, expert_scale_stride, has_row_scales),
        *(x_scales, x_scale_stride, has_x_scales, bias, has_bias),
    )
    out = destination(out_data, out_scales, out_width, out_blocks, out_scale)
    gl.warp_specialize(
        [
            (_consume, (ring, schedule, problem, factors, out, scratch, S, W, E, OUT, R)),
            (produce, (sources, ring, schedule, problem, lead, S)),
        ],
        [1],
        [40],
    )
