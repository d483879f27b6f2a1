"""The Hopper matmul: the device code.

It computes out^T = W @ x^T. That makes the weight wgmma's register operand, so it is decoded in
place and never returns to shared memory, and it lets M be as small as 8. One warp feeds a ring of
shared-memory slots, and one or two warpgroups multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowcast.kernels.common.epilogue import Destination, copy_scale, destination
from narrowcast.kernels.common.tiled import stream_k
from narrowcast.kernels.common.tiled.arguments import ANY_ALIGNMENT, ANY_VALUE
from narrowcast.kernels.common.tiled.factors import Factors, load_factors
from narrowcast.kernels.common.tiled.output import finish_tile
from narrowcast.kernels.common.tiled.placement import Problem, place_of
from narrowcast.kernels.hopper import overlap
from narrowcast.kernels.hopper.blocks import multiply_blocks
from narrowcast.kernels.hopper.multiply import multiply
from narrowcast.kernels.hopper.ring import Ring, Sources, Words, allocate, produce

_PACING = ("prefetch_steps", "lead", "follows_sibling", "depth")


@gluon.jit
def _consume(
    ring: Ring,
    partition: stream_k.Partition,
    problem: Problem,
    factors: Factors,
    words: Words,
    out: Destination,
    scratch: gl.tensor,
    pace: overlap.Pace,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
    EPILOGUE: gl.constexpr,
    OUTPUT: gl.constexpr,
    ROUNDING: gl.constexpr,
) -> None:
    total = stream_k.total_steps(partition)
    done, slot, phase = 0, 0, 0
    overlap.wait_for_previous_kernel(pace)
    stream_k.claim_counters(partition, scratch)
    while done < total:
        tile, first, count = stream_k.locate(partition, done)
        place = place_of(problem, tile, SPEC)
        loaded = load_factors(factors, problem, place, SPEC)

        if SPEC.is_swapped:
            sums, slot, phase = multiply_blocks(ring, slot, phase, words, problem, place, first, count, SPEC)
        else:
            sums, slot, phase = multiply(ring, slot, phase, count, place.end_row - place.row, SPEC, WEIGHT)

        finish_tile(
            sums, tile, count, partition, scratch, loaded, out, problem, place, SPEC, EPILOGUE, OUTPUT, ROUNDING
        )
        done += count
    overlap.outlast_previous_kernel()


@gluon.jit(
    do_not_specialize=[*ANY_VALUE, "x_row_words", "experts", "first_row", "fold", *_PACING],
    do_not_specialize_on_alignment=[*ANY_ALIGNMENT, "raw_scales", "x_words", "offsets"],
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
    bias: gl.tensor,
    has_bias: gl.tensor,
    out_data: gl.tensor,
    out_scales: gl.tensor,
    out_width: gl.tensor,
    out_blocks: gl.tensor,
    out_scale: gl.tensor,
    out_scale_copy: gl.tensor,
    scratch: gl.tensor,
    offsets: gl.tensor,
    experts: gl.tensor,
    table: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    out_cols: gl.tensor,
    first_row: gl.tensor,
    row_tiles: gl.tensor,
    fold: gl.tensor,
    tiles: gl.tensor,
    steps: gl.tensor,
    split_tiles: gl.tensor,
    share: gl.tensor,
    span: gl.tensor,
    most_parts: gl.tensor,
    prefetch_steps: gl.tensor,
    lead: gl.tensor,
    follows_sibling: gl.tensor,
    depth: gl.tensor,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
    EPILOGUE: gl.constexpr,
    OUTPUT: gl.constexpr,
    ROUNDING: gl.constexpr,
) -> None:
    WORDS: gl.constexpr = gl.pointer_type(gl.int32)
    words = Words(raw_scales.to(WORDS), x_words.to(WORDS), row_words, x_row_words)
    sources = Sources(x, codes, scales if SPEC.in_fragments else codes, words)
    pace = overlap.Pace(lead, follows_sibling)
    problem = Problem(m, n, out_cols, first_row, row_tiles, table if SPEC.is_grouped else scratch, fold)
    if SPEC.is_grouped:
        stretch = overlap.guessed_stretch(offsets, experts, problem, steps, most_parts, prefetch_steps, SPEC)
    else:
        partition = stream_k.partition_of(tiles, steps, split_tiles, share, span)
        stretch = overlap.first_stretch(partition, problem, prefetch_steps, SPEC)
    if SPEC.in_fragments:
        overlap.prefetch_fragments(raw_codes, raw_scales, row_length, stretch, problem, SPEC, WEIGHT)
    else:
        overlap.prefetch_rows(raw_codes, words.of_weight, row_length, row_words, stretch, problem, SPEC, WEIGHT)
    ring = allocate(sources, depth, SPEC)
    if SPEC.is_grouped:  # only the device knows how many tiles there are
        overlap.wait_for_previous_kernel(pace)
        problem = Problem(m, n, out_cols, first_row, gl.load(table), table, fold)
        partition = stream_k.partition_for(problem.row_tiles * gl.cdiv(n, SPEC.BN), steps, most_parts)
    if out_scale is not None:
        overlap.wait_for_previous_kernel(pace)
        copy_scale(out_scale, out_scale_copy)
    factors = Factors(
        *(row_scales, row_scale_stride, expert_scale_stride, has_row_scales),
        *(x_scales, x_scale_stride, bias, has_bias),
    )
    out = destination(out_data, out_scales, out_width, out_blocks, out_scale)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    ring,
                    partition,
                    problem,
                    factors,
                    words,
                    out,
                    scratch,
                    pace,
                    SPEC,
                    WEIGHT,
                    EPILOGUE,
                    OUTPUT,
                    ROUNDING,
                ),
            ),
            (produce, (sources, ring, partition, problem, pace, SPEC)),
        ],
        [1],
        [24],
    )
