"""From global to shared memory by cp.async, a slot of BK columns at a time. What lies past an operand reads as 0."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.tiled.compat import copy_async
from narrowcast.kernels.common.tiled.placement import Place, Problem, strip_row, weight_rows

_NOWHERE = gl.constexpr(1 << 30)  # a position past the end of any row


class Sources(NamedTuple):
    x: gl.tensor
    x_pieces: gl.tensor  # of 16 bytes, in a row
    codes: gl.tensor  # as 32-bit words, and so are the scales
    scales: gl.tensor
    row_length: gl.tensor  # of the weight: in chunks of 64 columns, or if it is canonical in runs of 16
    row_words: gl.tensor  # of canonical block scales


class Stream(NamedTuple):
    """One operand of one tile."""

    slots: gl.shared_memory_descriptor
    pointers: gl.tensor  # to what the first slot of a row holds
    positions: gl.tensor  # theirs along K, in the unit of `length`
    length: gl.tensor


@gluon.constexpr_function
def _coalesced(shape: list[int], run: int, warps: int) -> gl.BlockedLayout:
    """Each thread takes `run` adjacent values, and threads follow one another in memory."""
    sizes, lanes_left, warps_left = [*shape[:-1], shape[-1] // run], 32, warps
    lanes, in_warps = [1] * len(shape), [1] * len(shape)
    for at in range(len(shape) - 1, -1, -1):
        lanes[at] = min(lanes_left, sizes[at]) if at else lanes_left
        in_warps[at] = min(warps_left, max(1, sizes[at] // lanes[at])) if at else warps_left
        lanes_left, warps_left = lanes_left // lanes[at], warps_left // in_warps[at]
    return gl.BlockedLayout([1] * (len(shape) - 1) + [run], lanes, in_warps, list(range(len(shape)))[::-1])


@gluon.constexpr_function
def _unswizzled(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(range(rank))[::-1])


@gluon.jit
def _grid(ROWS: gl.constexpr, COLS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, COLS, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _cube(A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    a, b = _grid(A, B, gl.SliceLayout(2, LAYOUT))
    _, c = _grid(B, C, gl.SliceLayout(0, LAYOUT))
    return a[:, :, None], b[:, :, None], c[None, :, :]


@gluon.jit
def stream_of_x(sources: Sources, place: Place, SPEC: gl.constexpr) -> Stream:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    slots = gl.allocate_shared_memory(sources.x.dtype.element_ty, [SPEC.slots, SPEC.BM, SPEC.BK], SWIZZLED)
    rows, cols = _grid(SPEC.BM, SPEC.BK, _coalesced([SPEC.BM, SPEC.BK], 8, gl.num_warps()))
    width = sources.x_pieces * 8
    pointers = sources.x + place.row.to(gl.int64) * width + (rows * width + cols)
    return Stream(slots, pointers, gl.where(place.row + rows < place.end_row, cols // 8, _NOWHERE), sources.x_pieces)


@gluon.jit
def stream_of_fragments(
    words: gl.tensor, sources: Sources, problem: Problem, place: Place, CHUNK_WORDS: gl.constexpr, SPEC: gl.constexpr
) -> Stream:
    """Of codes or of scales, in the shapes that `load_chunk` takes."""
    WIDTH: gl.constexpr = min(CHUNK_WORDS, 256)
    PIECES: gl.constexpr = CHUNK_WORDS // WIDTH
    SHAPE: gl.constexpr = [SPEC.BN // 64, SPEC.BK // 64 * PIECES, WIDTH]
    slots = gl.allocate_shared_memory(gl.int32, [SPEC.slots, SHAPE[0], SHAPE[1], WIDTH], _unswizzled(3))
    strips, pieces, within = _cube(SHAPE[0], SHAPE[1], WIDTH, _coalesced(SHAPE, 4, gl.num_warps()))
    strips = (
        place.expert * gl.cdiv(problem.n, 64) + gl.minimum(strip_row(problem, place, strips, SPEC), problem.n - 1) // 64
    )
    pointers = words + strips.to(gl.int64) * sources.row_length * CHUNK_WORDS + (pieces * WIDTH + within)
    return Stream(slots, pointers, pieces // PIECES, sources.row_length)


@gluon.jit
def stream_of_codes(
    sources: Sources, problem: Problem, place: Place, SPEC: gl.constexpr, WEIGHT: gl.constexpr
) -> Stream:
    """Canonical codes as [row, run and word]. A run of 16 codes has room for four words, used or not."""
    COLS: gl.constexpr = SPEC.BK // 4
    USED: gl.constexpr = WEIGHT.bits // 2
    # Eight lanes copy a whole line of one row, and later read a chunk of two rows, which must lie in different banks.
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(16, 1, min(2, COLS // 16), [1, 0])
    slots = gl.allocate_shared_memory(gl.int32, [SPEC.slots, SPEC.BN, COLS], SWIZZLED)
    rows, words = _grid(SPEC.BN, COLS, _coalesced([SPEC.BN, COLS], 4 if USED == 4 else 1, gl.num_warps()))
    rows = place.expert.to(gl.int64) * problem.n + weight_rows(problem, place, rows, SPEC)
    starts, runs = sources.codes + rows * (sources.row_length * USED), words // 4
    if USED == 4:
        return Stream(slots, starts + words, runs, sources.row_length)
    else:
        positions = gl.where(words % 4 < USED, runs, _NOWHERE)
        return Stream(slots, starts + (runs * USED + words % 4), positions, sources.row_length)


@gluon.jit
def stream_of_scales(sources: Sources, problem: Problem, place: Place, SPEC: gl.constexpr) -> Stream:
    """Canonical block scales as [word, row]."""
    WORDS: gl.constexpr = (SPEC.BK + SPEC.word_cols - 1) // SPEC.word_cols
    slots = gl.allocate_shared_memory(gl.int32, [SPEC.slots, WORDS, SPEC.BN], _unswizzled(2))
    words, rows = _grid(WORDS, SPEC.BN, gl.BlockedLayout([1, 1], [WORDS, 32 // WORDS], [1, gl.num_warps()], [0, 1]))
    first = place.expert.to(gl.int64) * gl.cdiv(problem.n, SPEC.scale_rows)
    rows = first + weight_rows(problem, place, rows, SPEC) // SPEC.scale_rows
    return Stream(slots, sources.scales + rows * sources.row_words + words, words, sources.row_words)


@gluon.jit
def _copy(stream: Stream, slot: gl.tensor, position: gl.tensor, UNIT: gl.constexpr) -> None:
    """`UNIT` is the elements from one position to the next."""
    inside = stream.positions < stream.length - position
    copy_async(stream.slots.index(slot), stream.pointers + position * UNIT, inside)


@gluon.jit
def fill(
    x: Stream, codes: Stream, scales: Stream, slot: gl.tensor, k: gl.tensor, SPEC: gl.constexpr, WEIGHT: gl.constexpr
) -> None:
    """Start to copy the `k`th BK columns into a slot."""
    if SPEC.in_fragments:
        _copy(codes, slot, k * (SPEC.BK // 64), 128 * WEIGHT.bits)
        _copy(scales, slot, k * (SPEC.BK // 64), scales.slots.shape[3])
    else:
        _copy(codes, slot, k * (SPEC.BK // 16), WEIGHT.bits // 2)
        if SPEC.word_cols:
            _copy(scales, slot, k * SPEC.BK // SPEC.word_cols, 1)
    _copy(x, slot, k * (SPEC.BK // 8), 8)
