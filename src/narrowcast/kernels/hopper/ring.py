"""A ring of shared-memory slots, and the warp that fills it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from narrowcast.kernels.common.tiled import stream_k
from narrowcast.kernels.common.tiled.compat import ARRIVING_HAS_A_BARRIER, barrier, copy_async, tma_load
from narrowcast.kernels.common.tiled.placement import Place, Problem, place_of, strip_row, weight_rows, x_rows
from narrowcast.kernels.hopper.overlap import Pace, let_next_kernel_start, wait_for_previous_kernel


class Words(NamedTuple):
    """Canonical block scales, as 32-bit words."""

    of_weight: gl.tensor
    of_x: gl.tensor
    in_weight_row: gl.tensor
    in_x_row: gl.tensor


class Sources(NamedTuple):
    """What a call lacks is filled with a stand-in, and never read."""

    x: tma.tensor_descriptor
    codes: tma.tensor_descriptor
    scales: tma.tensor_descriptor  # in a fragment order
    words: Words


class Ring(NamedTuple):
    head: gl.shared_memory_descriptor  # rows of x
    tail: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    x_scales: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor
    depth: gl.tensor  # the slots in use


@gluon.jit
def allocate(sources: Sources, depth: gl.tensor, SPEC: gl.constexpr) -> Ring:
    head = gl.allocate_shared_memory(sources.x.dtype, [SPEC.slots, SPEC.head, SPEC.BK], sources.x.layout)
    tail = (
        gl.allocate_shared_memory(sources.x.dtype, [SPEC.slots, SPEC.tail, SPEC.BK], sources.x.layout)
        if SPEC.tail
        else head
    )
    filled = gl.allocate_shared_memory(gl.int64, [SPEC.slots, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SPEC.slots, 1], mbarrier.MBarrierLayout())
    if SPEC.in_fragments:
        PIECES: gl.constexpr = sources.codes.block_type.shape[1]
        codes = gl.allocate_shared_memory(gl.int32, [SPEC.slots, SPEC.BN // 64, PIECES, 256], sources.codes.layout)
        SHAPE: gl.constexpr = [SPEC.slots, SPEC.BN // 64, SPEC.BK // 64, sources.scales.block_type.shape[2]]
        scales = gl.allocate_shared_memory(gl.int32, SHAPE, sources.scales.layout)
    else:
        SHAPE: gl.constexpr = [SPEC.slots, SPEC.BN, sources.codes.block_type.shape[1]]  # type: ignore[no-redef]
        codes = gl.allocate_shared_memory(sources.codes.dtype, SHAPE, sources.codes.layout)
        if SPEC.word_cols:
            WORDS: gl.constexpr = (SPEC.BK + SPEC.word_cols - 1) // SPEC.word_cols
            scales = gl.allocate_shared_memory(gl.int32, [SPEC.slots, SPEC.BN, WORDS], _words_layout())
        else:
            scales = filled
    if SPEC.has_x_words:
        ROWS: gl.constexpr = 2 * SPEC.head if SPEC.tail else SPEC.head
        x_scales = gl.allocate_shared_memory(gl.int32, [SPEC.slots, ROWS, SPEC.BK // 128], _words_layout())
    else:
        x_scales = filled
    for slot in gl.static_range(gl.constexpr(SPEC.slots)):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=1)
    hopper.fence_async_shared()
    return Ring(head, tail, codes, scales, x_scales, filled, emptied, depth)


@gluon.constexpr_function
def _words_layout() -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, [0, 1])


@gluon.jit
def advance(ring: Ring, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = slot == ring.depth - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def release_previous(ring: Ring, slot: gl.tensor, wanted: gl.tensor) -> None:
    """One thread arrives for all, after exactly one barrier, since other warps' products may still read the slot."""
    if not ARRIVING_HAS_A_BARRIER:
        barrier()
    mbarrier.arrive(ring.emptied.index(gl.where(slot == 0, ring.depth, slot) - 1), pred=wanted)


@gluon.constexpr_function
def _copy_layout(words: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [32 // words, words], [1, 1], [1, 0])


@gluon.jit
def _rows_of(words: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.arange(0, words.shape[1], gl.SliceLayout(1, _copy_layout(words.shape[2])))[:, None]


@gluon.jit
def weight_words(words: Words, problem: Problem, place: Place, at: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """For rows `at` of a tile: a pointer, and how far from it each one's words start."""
    matrix = words.of_weight + place.expert.to(gl.int64) * gl.cdiv(problem.n, SPEC.scale_rows) * words.in_weight_row
    return matrix, weight_rows(problem, place, at, SPEC) // SPEC.scale_rows * words.in_weight_row


@gluon.jit
def x_words(words: Words, problem: Problem, place: Place, at: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    rows = gl.minimum(x_rows(problem, place.row + at, SPEC), problem.m - 1)
    return words.of_x, rows // SPEC.x_scale_rows * words.in_x_row


@gluon.jit
def _copy_words(target: gl.shared_memory_descriptor, starts: gl.tuple, first: gl.tensor, row_words: gl.tensor) -> None:
    """Rows of scales are too short and too loosely aligned for TMA."""
    pointer, offsets = starts
    at = first + gl.arange(0, target.shape[1], gl.SliceLayout(0, offsets.type.layout))[None, :]
    copy_async(target, pointer + (offsets + at), mask=at < row_words)


@gluon.jit
def _fill(
    ring: Ring, slot: gl.tensor, sources: Sources, problem: Problem, place: Place, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    filled = ring.filled.index(slot)
    words = sources.words
    if SPEC.word_cols:
        starts = weight_words(words, problem, place, _rows_of(ring.scales), SPEC)
        _copy_words(ring.scales.index(slot), starts, k * SPEC.BK // SPEC.word_cols, words.in_weight_row)
    if SPEC.has_x_words:
        starts = x_words(words, problem, place, _rows_of(ring.x_scales), SPEC)
        _copy_words(ring.x_scales.index(slot), starts, k * (SPEC.BK // 128), words.in_x_row)
    if SPEC.word_cols or SPEC.has_x_words:
        async_copy.mbarrier_arrive(filled)
    WEIGHT_BYTES: gl.constexpr = sources.codes.block_type.nbytes + SPEC.in_fragments * sources.scales.block_type.nbytes
    mbarrier.expect(filled, SPEC.BM // SPEC.box_rows * sources.x.block_type.nbytes + SPEC.sides * WEIGHT_BYTES)
    BOX: gl.constexpr = sources.codes.block_type.shape[0]
    for side in gl.static_range(gl.constexpr(SPEC.sides)):
        row, codes = strip_row(problem, place, side, SPEC), ring.codes.index(slot).slice(side * BOX, BOX)
        if SPEC.in_fragments:
            strip = place.expert * gl.cdiv(problem.n, 64) + row // 64
            scales = ring.scales.index(slot).slice(side * BOX, BOX)
            tma_load(sources.codes, [strip, k * codes.shape[1], 0], filled, codes)
            tma_load(sources.scales, [strip, k * (SPEC.BK // 64), 0], filled, scales)
        else:
            tma_load(sources.codes, [place.expert * problem.n + row, k * codes.shape[1]], filled, codes)
    ROWS: gl.constexpr = SPEC.box_rows
    for box in gl.static_range(gl.constexpr(SPEC.BM // ROWS)):
        at = [x_rows(problem, place.row + box * ROWS, SPEC), k * SPEC.BK + box * problem.fold]
        part = ring.head if box * ROWS < SPEC.head else ring.tail
        tma_load(sources.x, at, filled, part.index(slot).slice(box * ROWS % SPEC.head, ROWS))


@gluon.jit
def produce(
    sources: Sources, ring: Ring, partition: stream_k.Partition, problem: Problem, pace: Pace, SPEC: gl.constexpr
) -> None:
    total = stream_k.total_steps(partition)
    done, slot, phase = 0, 0, 1
    while done < total:
        tile, first, count = stream_k.locate(partition, done)
        place = place_of(problem, tile, SPEC)
        wait_for_previous_kernel(pace)
        for k in range(first * SPEC.step_slots, (first + count) * SPEC.step_slots):
            mbarrier.wait(ring.emptied.index(slot), phase)
            _fill(ring, slot, sources, problem, place, k, SPEC)
            slot, phase = advance(ring, slot, phase)
            if total - done - (k // SPEC.step_slots - first) <= pace.lead:
                let_next_kernel_start()
        done += count
