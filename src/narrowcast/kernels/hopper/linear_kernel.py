"""The Hopper matmul: the device code.

It computes out^T = W @ x^T. That makes the weight wgmma's register operand, so it is decoded in
place and never returns to shared memory, and it lets M be as small as 8. One warp feeds a ring of
shared-memory slots, and one or two warpgroups multiply.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowcast.compat.triton_internals import specialized_by_field
from narrowcast.kernels.common.epilogue import Destination, copy_scale
from narrowcast.kernels.common.tiled import stream_k
from narrowcast.kernels.common.tiled.arguments import ANY_VALUE
from narrowcast.kernels.common.tiled.factors import Factors, load_factors
from narrowcast.kernels.common.tiled.output import finish_tile
from narrowcast.kernels.common.tiled.placement import Problem, place_of, with_row_tiles
from narrowcast.kernels.hopper import overlap
from narrowcast.kernels.hopper.blocks import multiply_blocks
from narrowcast.kernels.hopper.multiply import multiply
from narrowcast.kernels.hopper.ring import Ring, Sources, Words, allocate, produce


class Raw(NamedTuple):
    """The operands by their addresses, for prefetches and for the scales that TMA cannot load."""

    codes: gl.tensor
    scales: gl.tensor
    x_words: gl.tensor
    row_length: gl.tensor  # of the weight: in chunks, or if it is canonical in bytes
    row_words: gl.tensor
    x_row_words: gl.tensor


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

        finish_tile(sums, tile, count, partition, scratch, loaded, out, problem, place, SPEC, EPILOGUE)
        done += count
    overlap.outlast_previous_kernel()


@specialized_by_field
@gluon.jit(
    do_not_specialize=[
        *(*ANY_VALUE, "problem.first_row", "problem.fold", "offsets", "experts", "pace"),
        *("raw.scales", "raw.x_words", "raw.row_length", "raw.row_words", "raw.x_row_words"),
    ]
)
def hopper_linear(
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,  # in a fragment order, else None
    raw: Raw,
    factors: Factors,
    out: Destination,
    scratch: gl.tensor,
    offsets: gl.tensor,
    experts: gl.tensor,
    problem: Problem,
    split: stream_k.Split,
    pace: overlap.Pace,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    WORDS: gl.constexpr = gl.pointer_type(gl.int32)
    words = Words(raw.scales.to(WORDS), raw.x_words.to(WORDS), raw.row_words, raw.x_row_words)
    sources = Sources(x, codes, scales if SPEC.in_fragments else codes, words)
    if SPEC.is_grouped:
        stretch = overlap.guessed_stretch(offsets, experts, problem, split, pace.prefetch_steps, SPEC)
    else:
        partition = stream_k.partition_of(split)
        stretch = overlap.first_stretch(partition, problem, pace.prefetch_steps, SPEC)
    if SPEC.in_fragments:
        overlap.prefetch_fragments(raw.codes, raw.scales, raw.row_length, stretch, problem, SPEC, WEIGHT)
    else:
        overlap.prefetch_rows(raw.codes, words.of_weight, raw.row_length, raw.row_words, stretch, problem, SPEC, WEIGHT)
    ring = allocate(sources, pace.depth, SPEC)
    if SPEC.is_grouped:  # only the device knows how many tiles there are
        overlap.wait_for_previous_kernel(pace)
        problem = with_row_tiles(problem, gl.load(problem.table))
        partition = stream_k.partition_for(problem.row_tiles * gl.cdiv(problem.n, SPEC.BN), split)
    if out.given_scale is not None:
        overlap.wait_for_previous_kernel(pace)
        copy_scale(out)
    gl.warp_specialize(
        [
            (_consume, (ring, partition, problem, factors, words, out, scratch, pace, SPEC, WEIGHT, EPILOGUE)),
            (produce, (sources, ring, partition, problem, pace, SPEC)),
        ],
        [1],
        [24],
    )
