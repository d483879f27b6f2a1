"""The mma.sync matmul: the device code.

Like Hopper's it computes out^T = W @ x^T, with the weight as the left operand, decoded in registers. All threads copy
operands into a ring of shared-memory slots, and all multiply.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from narrowcast.compat.triton_internals import specialized_by_field
from narrowcast.kernels.common.epilogue import Destination, copy_scale
from narrowcast.kernels.common.tiled import stream_k
from narrowcast.kernels.common.tiled.arguments import ANY_VALUE
from narrowcast.kernels.common.tiled.factors import Factors, load_factors
from narrowcast.kernels.common.tiled.fragments import decode_chunk, load_chunk
from narrowcast.kernels.common.tiled.output import finish_tile
from narrowcast.kernels.common.tiled.placement import Place, Problem, place_of, with_row_tiles
from narrowcast.kernels.common.tiled.spec import sums_layout
from narrowcast.kernels.mma import canonical, copies


@gluon.jit
def _add_slot(
    sums: gl.tensor,
    unit: gl.tensor,
    x: gl.shared_memory_descriptor,
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    k: gl.tensor,
    SLOT: gl.constexpr,  # of its step
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> gl.tuple:
    """With float32 block scales, the sums count in `unit`s: the part of the last scale that the operand lacks."""
    MMA: gl.constexpr = sums.type.layout
    for chunk in gl.static_range(gl.constexpr(SPEC.BK // 64)):
        columns, first_col = x.slice(64 * chunk, 64, dim=1), k * SPEC.BK + 64 * chunk
        if SPEC.in_fragments:
            code_words, scale_words = load_chunk(codes, scales, chunk)
            left = decode_chunk(code_words, scale_words, x.dtype, MMA)
            right = columns.permute((1, 0)).load(gl.DotOperandLayout(1, MMA, 2))
        else:
            left = canonical.weight_operand(codes, scales, chunk, first_col, x.dtype, MMA, SPEC, WEIGHT)
            right = canonical.x_operand(columns, MMA)
        if WEIGHT.block_scale == "float32" and (SLOT * SPEC.BK + 64 * chunk) % WEIGHT.block_cols == 0:
            _, rest = canonical.split_scales(scales.slice(chunk // 2, 1).permute((1, 0)).load(MMA), WEIGHT)
            sums, unit = sums * (unit / rest), rest
        sums = mma_v2(left, right, sums)
    return sums, unit


@gluon.jit
def _start_ring(
    sources: copies.Sources,
    problem: Problem,
    place: Place,
    first: gl.tensor,
    end: gl.tensor,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> gl.tuple:
    """Each tile has a ring of its own, so that its epilogue can use the same memory."""
    x = copies.stream_of_x(sources, place, SPEC)
    if SPEC.in_fragments:
        codes = copies.stream_of_fragments(sources.codes, sources, problem, place, 128 * WEIGHT.bits, SPEC)
        scales = copies.stream_of_fragments(sources.scales, sources, problem, place, 1024 // WEIGHT.block_cols, SPEC)
    else:
        codes = copies.stream_of_codes(sources, problem, place, SPEC, WEIGHT)
        scales = copies.stream_of_scales(sources, problem, place, SPEC) if SPEC.word_cols else codes
    for slot in range(SPEC.slots):
        if first + slot < end:
            copies.fill(x, codes, scales, slot, first + slot, SPEC, WEIGHT)
        async_copy.commit_group()
    return x, codes, scales


@gluon.jit
def _multiply(ring: gl.tuple, first: gl.tensor, end: gl.tensor, SPEC: gl.constexpr, WEIGHT: gl.constexpr) -> gl.tensor:
    x, codes, scales = ring
    MMA: gl.constexpr = sums_layout(gl.num_warps(), SPEC.BM, False, False)
    sums, unit, slot = gl.full([SPEC.BN, SPEC.BM], 0.0, gl.float32, MMA), gl.full([SPEC.BN, 1], 1.0, gl.float32, MMA), 0
    UNROLLED: gl.constexpr = (
        SPEC.step_slots if WEIGHT.block_scale == "float32" else 1
    )  # so that no branch rescales the sums
    for start in range(first, end, UNROLLED):
        for i in gl.static_range(UNROLLED):
            k = start + i
            async_copy.wait_group(SPEC.slots - 1)
            sums, unit = _add_slot(
                sums, unit, x.slots.index(slot), codes.slots.index(slot), scales.slots.index(slot), k, i, SPEC, WEIGHT
            )
            if k + SPEC.slots < end:
                copies.fill(x, codes, scales, slot, k + SPEC.slots, SPEC, WEIGHT)
            async_copy.commit_group()
            slot = gl.where(slot == SPEC.slots - 1, 0, slot + 1)
    return sums * unit


class Operands(NamedTuple):
    """See `copies.Sources`."""

    x: gl.tensor
    x_pieces: gl.tensor
    codes: gl.tensor
    fragment_scales: gl.tensor  # None if the weight is canonical
    scale_words: gl.tensor  # None if it is not
    row_length: gl.tensor
    row_words: gl.tensor


@specialized_by_field
@gluon.jit(
    do_not_specialize=[
        *ANY_VALUE,
        *(f"operands.{each}" for each in ("x_pieces", "scale_words", "row_length", "row_words")),
    ]
)
def mma_linear(
    operands: Operands,
    factors: Factors,
    out: Destination,
    scratch: gl.tensor,
    problem: Problem,
    split: stream_k.Split,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    WORDS: gl.constexpr = gl.pointer_type(gl.int32)
    scales = operands.fragment_scales if SPEC.in_fragments else operands.scale_words.to(WORDS)
    sources = copies.Sources(
        operands.x, operands.x_pieces, operands.codes, scales, operands.row_length, operands.row_words
    )
    if SPEC.is_grouped:  # only the device knows how many tiles there are
        problem = with_row_tiles(problem, gl.load(problem.table))
        partition = stream_k.partition_for(problem.row_tiles * gl.cdiv(problem.n, SPEC.BN), split)
    else:
        partition = stream_k.partition_of(split)
    copy_scale(out)
    HAS_SPARE_REGISTERS: gl.constexpr = SPEC.BM <= 32
    total, done = stream_k.total_steps(partition), 0
    while done < total:
        tile, first, count = stream_k.locate(partition, done)
        place = place_of(problem, tile, SPEC)
        start, end = first * SPEC.step_slots, (first + count) * SPEC.step_slots
        ring = _start_ring(sources, problem, place, start, end, SPEC, WEIGHT)
        if HAS_SPARE_REGISTERS:
            loaded = load_factors(factors, problem, place, SPEC)
        if done == 0:  # while the first copies are on their way
            stream_k.claim_counters(partition, scratch)
        sums = _multiply(ring, start, end, SPEC, WEIGHT)
        if not HAS_SPARE_REGISTERS:
            loaded = load_factors(factors, problem, place, SPEC)
        finish_tile((sums,), tile, count, partition, scratch, loaded, out, problem, place, SPEC, EPILOGUE)
        done += count
