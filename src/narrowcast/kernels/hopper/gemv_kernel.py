"""The Hopper matmul for a few rows of x: the device code.

wgmma's tiles are so tall that a small weight fills the chip only if blocks split its sums, which takes time.
This kernel uses mma.sync on *bands* of 16 weight rows, which go straight from memory to registers.

A block takes one tile of x's rows, and every `stride`-th *unit* of the output's columns. A unit is a few bands, gate
and up alike, over all of K. In a step each warp takes a chunk of its own.

The instruction has eight columns for x. With fewer rows, a row is *folded* into several columns, each of which keeps
only its own 16 values of a chunk. A thread then waits for fewer words of x. A finished unit needs one column a row, so
the warps meet only after a *batch* of as many units as there are folds.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from narrowcast.compat.triton_internals import specialized_by_field
from narrowcast.kernels.common.epilogue import activate
from narrowcast.kernels.common.tiled.fragments import decode_chunk
from narrowcast.kernels.common.tiled.spec import sums_layout
from narrowcast.kernels.hopper.overlap import let_next_kernel_start, prefetch, thread_index, wait_if

_CODE_WORDS = gl.constexpr(128)  # of a band's chunk
# Steps by which a prefetch into L2 leads the loads. It gains 1 us a layer on an H100; any deeper, it loses as much.
_AHEAD = gl.constexpr(2)
_LEAD = gl.constexpr(2)  # steps left when the next kernel may start


class Shape(NamedTuple):
    """The kernel's compile-time constants."""

    rows: int  # of x in a tile
    cols: int  # of the output in a unit
    sides: int  # 2 for gate and up
    scale_words: int  # of a band's chunk
    gain: float  # undoes the factor that decoding leaves in the operand
    experts: int  # a power of two that is not below their number, or 0


class Walk(NamedTuple):
    """A block's way through the weight. A *piece* is one chunk of a band, and the weight is a row of pieces."""

    first_unit: gl.tensor
    stride: gl.tensor
    units: gl.tensor
    steps: gl.tensor  # in a unit
    chunks: gl.tensor  # in a row
    first_piece: gl.tensor  # of its matrix
    side_pieces: gl.tensor  # from gate to up


class Factors(NamedTuple):
    row_scales: gl.tensor
    row_scale_stride: gl.tensor
    expert_scale_stride: gl.tensor
    bias: gl.tensor
    has_bias: gl.tensor


class Output(NamedTuple):
    data: gl.tensor  # from the tile's first row
    rows: gl.tensor
    cols: gl.tensor
    is_used: gl.tensor  # if not, its row lies past the last group


class Lanes(NamedTuple):
    """Where a thread reads in the first step of the first unit."""

    x: gl.tensor
    x_left: gl.tensor  # the words from there to the end of the row
    codes: gl.tensor
    scales: gl.tensor


@gluon.jit
def _strip_and_band(unit: gl.tensor, walk: Walk, SHAPE: gl.constexpr) -> gl.tuple:
    """The first piece of the unit's strip, and the number of its first band among the strip's four."""
    band = unit * (SHAPE.cols // 16)
    return walk.first_piece + (band & -4) * walk.chunks, band & 3


@gluon.jit
def _by_warp(LAYOUT: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """The indices of a [warps, WIDTH] tensor."""
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return warp[:, None], gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.constexpr_function
def _scales_layout(warps: int, words: int) -> gl.DistributedLinearLayout:
    """[warps, words]. The four lanes of a row share its scales."""
    lanes = [[0, step] for step in (0, 0, words // 8, words // 4, words // 2)]
    rows = [[1 << bit, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([[0, 1]] * (words // 16), lanes, rows, [], [warps, words])


@gluon.jit
def _x_indices(SHAPE: gl.constexpr) -> gl.tuple:
    """For a warp's words of x: its number, and their rows, folds and places in the chunk."""
    FOLDS: gl.constexpr = 8 // SHAPE.rows
    warp, at = _by_warp(gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]), 32 * SHAPE.rows)
    column, half, run = at % 32 // 4, at // 32 % 2, at // 64
    fold = column % FOLDS
    return warp, column // FOLDS, fold, (run * FOLDS + fold) * 8 + half * 4 + at % 4


@gluon.jit
def _lanes(
    x: gl.tensor, rows: gl.tensor, row_words: gl.tensor, codes: gl.tensor, scales: gl.tensor, SHAPE: gl.constexpr
) -> Lanes:
    warp, row, _, word = _x_indices(SHAPE)
    first = warp * 32 + word
    warp, at = _by_warp(gl.BlockedLayout([1, 4], [1, 32], [gl.num_warps(), 1], [1, 0]), _CODE_WORDS)
    codes += warp * 4 * _CODE_WORDS + at
    warp, at = _by_warp(_scales_layout(gl.num_warps(), SHAPE.scale_words), SHAPE.scale_words)
    scales += warp * 4 * SHAPE.scale_words + at
    return Lanes(x + (row * row_words + first), gl.where(row < rows, row_words - first, 0), codes, scales)


@gluon.jit
def _load_piece(starts: gl.tensor, piece: gl.tensor, AFTER: gl.constexpr, count: gl.tensor) -> gl.tensor:
    """For each of the first `count` warps, its piece of a band; zeros for the others."""
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, starts.type.layout))[:, None]
    at = starts + piece.to(gl.int64) * starts.shape[1] + AFTER * starts.shape[1]
    return gl.load(at, warp < count, 0, cache_modifier=".cg")


@gluon.jit
def _load_step(lanes: Lanes, unit: gl.tensor, step: gl.tensor, walk: Walk, SHAPE: gl.constexpr) -> gl.tuple:
    """A warp's words of x, and its bands as `decode_chunk` takes them."""
    WARPS: gl.constexpr = gl.num_warps()
    strip, first_band = _strip_and_band(unit, walk, SHAPE)
    chunk = step * WARPS
    x = gl.load(lanes.x + chunk * 32, lanes.x_left > chunk * 32, 0)
    bands: gl.tuple = ()
    count = gl.where(unit < walk.units, walk.chunks - chunk, 0)
    for band in gl.static_range(gl.constexpr(SHAPE.cols // 16)):
        for side in gl.static_range(gl.constexpr(SHAPE.sides)):
            piece = strip + first_band + 4 * chunk + side * walk.side_pieces
            codes, scales = _load_piece(lanes.codes, piece, band, count), _load_piece(lanes.scales, piece, band, count)
            bands += ((codes.reshape(WARPS // 4, 2, 256), scales.reshape(WARPS // 4, 1, 4 * SHAPE.scale_words)),)
    return x, bands


@gluon.constexpr_function
def _mma_layout(warps: int) -> gl.NVMMADistributedLayout:
    """A product of its own for each warp."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def _joined(parts: gl.tuple) -> gl.tensor:
    """Along a new last dimension."""
    if len(parts) == 1:
        return parts[0].reshape(*parts[0].shape, 1)
    elif len(parts) == 2:
        return gl.join(parts[0], parts[1])
    else:
        return gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[3])).reshape(*parts[0].shape, 4)


@gluon.jit
def _x_operand(words: gl.tensor, DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """[warps, 64, 8]"""
    WARPS: gl.constexpr = gl.num_warps()
    FOLDS: gl.constexpr = 8 // SHAPE.rows
    fold = _x_indices(SHAPE)[2]
    kept: gl.tuple = ()
    for each in gl.static_range(FOLDS):
        kept += (gl.where(fold == each, words, 0),)
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [_joined(kept)], (gl.int16,) * 2, True, 1)
    # [warp, run, half, column, lane, fold, value]
    values = gl.join(low, high).reshape(WARPS, 4 // FOLDS, 2, 8, 4, FOLDS, 2).permute(0, 1, 5, 2, 4, 6, 3)
    values = values.reshape(WARPS, 64, 8).to(DTYPE, bitcast=True)
    return gl.convert_layout(values, gl.DotOperandLayout(1, _mma_layout(WARPS), 2), assert_trivial=True)


@gluon.jit
def _multiply(loaded: gl.tuple, sums: gl.tuple, DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    right = _x_operand(loaded[0], DTYPE, SHAPE)
    new_sums: gl.tuple = ()
    for band in gl.static_range(len(sums)):
        codes, scales = loaded[1][band]
        left = decode_chunk(codes, scales, DTYPE, sums_layout(WARPS, 8, False, False)).reshape(WARPS, 16, 64)
        left = gl.convert_layout(left, gl.DotOperandLayout(0, _mma_layout(WARPS), 2), assert_trivial=True)
        new_sums += (mma_v2(left, right, sums[band]),)
    return new_sums


@gluon.jit
def _in_batch(batch: gl.tuple, sums: gl.tuple, place: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """With the total over each row's folds in that row's column `place`."""
    FOLDS: gl.constexpr = 8 // SHAPE.rows
    new: gl.tuple = ()
    for band in gl.static_range(len(sums)):
        folds = sums[band].reshape(gl.num_warps(), 16, SHAPE.rows, FOLDS)
        totals, _ = gl.broadcast(gl.expand_dims(gl.sum(folds, 3), 3), folds)
        totals = gl.convert_layout(totals.reshape(sums[band].shape), sums[band].type.layout, assert_trivial=True)
        column = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, totals.type.layout)))[None, None, :]
        new += (gl.where(column % FOLDS == place, totals, batch[band]),)
    return new


@gluon.constexpr_function
def _totals_layout(warps: int, cols: int, sides: int) -> gl.BlockedLayout:
    """[a batch's outputs, warps, sides], with all parts of an output in one warp."""
    lanes = max(1, 4 * warps // cols)
    return gl.BlockedLayout([1, 1, sides], [32 // lanes, lanes, 1], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _batch_indices(first_unit: gl.tensor, walk: Walk, SHAPE: gl.constexpr) -> gl.tuple:
    """The rows, columns and sides of its [outputs, sides] totals."""
    FOLDS: gl.constexpr = 8 // SHAPE.rows
    TOTALS: gl.constexpr = gl.SliceLayout(1, _totals_layout(gl.num_warps(), SHAPE.cols, SHAPE.sides))
    at = gl.arange(0, 8 * SHAPE.cols, gl.SliceLayout(1, TOTALS))[:, None]
    cols = (first_unit + at // SHAPE.cols % FOLDS * walk.stride) * SHAPE.cols + at % SHAPE.cols
    return at // (SHAPE.cols * FOLDS), cols, gl.arange(0, SHAPE.sides, gl.SliceLayout(0, TOTALS))[None, :]


@gluon.jit
def _load_factors(
    factors: Factors, expert: gl.tensor, first_unit: gl.tensor, out_cols: gl.tensor, walk: Walk, SHAPE: gl.constexpr
) -> gl.tuple:
    """A batch's row scales and bias."""
    _, cols, side = _batch_indices(first_unit, walk, SHAPE)
    rows, exists = side * out_cols + cols, cols < out_cols
    scales = gl.load(
        factors.row_scales + expert * factors.expert_scale_stride + rows * factors.row_scale_stride, exists
    )
    return scales, gl.load(factors.bias + expert * SHAPE.sides * out_cols + rows, exists & (factors.has_bias != 0), 0.0)


@gluon.jit
def _finish(
    batch: gl.tuple,
    factors: gl.tuple,
    first_unit: gl.tensor,
    out: Output,
    walk: Walk,
    SHAPE: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    parts = _joined(batch).reshape(WARPS, 16, 8, SHAPE.cols // 16, SHAPE.sides).permute(2, 3, 1, 0, 4)
    parts = gl.convert_layout(
        parts.reshape(8 * SHAPE.cols, WARPS, SHAPE.sides), _totals_layout(WARPS, SHAPE.cols, SHAPE.sides)
    )
    values = gl.sum(parts, 1) * (factors[0] * SHAPE.gain) + factors[1].to(gl.float32)
    rows, cols, _ = _batch_indices(first_unit, walk, SHAPE)
    if EPILOGUE.is_gated:
        gate, up = gl.split(values)
        values = (activate(gate, EPILOGUE) * up).reshape(8 * SHAPE.cols, 1)
        values = gl.convert_layout(values, cols.type.layout, assert_trivial=True)
    else:
        values = activate(values, EPILOGUE)
    is_ours = (rows < out.rows) & (cols < out.cols)
    gl.store(out.data + (rows * out.cols + cols), gl.where(out.is_used, values, 0.0), is_ours)


@gluon.jit
def _prefetch_step(codes: gl.tensor, scales: gl.tensor, index: gl.tensor, walk: Walk, SHAPE: gl.constexpr) -> None:
    """For one thread. The blocks that share a strip each take a contiguous part of its step."""
    STEP: gl.constexpr = gl.num_warps()
    unit, chunk = walk.first_unit + index // walk.steps * walk.stride, index % walk.steps * STEP
    if unit < walk.units:
        strip, band = _strip_and_band(unit, walk, SHAPE)
        count = gl.minimum(walk.chunks - chunk, STEP)
        for side in gl.static_range(gl.constexpr(SHAPE.sides)):
            piece = (strip + 4 * chunk + band * count + side * walk.side_pieces).to(gl.int64)
            prefetch(codes + piece * _CODE_WORDS, count * (SHAPE.cols // 4 * _CODE_WORDS))
            prefetch(scales + piece * SHAPE.scale_words, count * (SHAPE.cols // 4 * SHAPE.scale_words))


@gluon.jit
def _expert_of(row: gl.tensor, offsets: gl.tensor, experts: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """`experts` if the row lies past the last group. Volatile, so that an early look leaves no stale copy in L1."""
    at = gl.arange(0, SHAPE.experts, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return gl.min(gl.where(gl.load(offsets + at, at < experts, 0, volatile=True) > row, at, experts), 0)


@gluon.jit
def _walk(
    first_unit: gl.tensor,
    stride: gl.tensor,
    chunks: gl.tensor,
    out_cols: gl.tensor,
    expert: gl.tensor,
    SHAPE: gl.constexpr,
) -> Walk:
    units, steps = gl.cdiv(out_cols, SHAPE.cols), gl.cdiv(chunks, gl.num_warps())
    side_pieces = gl.cdiv(out_cols, 64) * 4 * chunks
    return Walk(first_unit, stride, units, steps, chunks, expert * SHAPE.sides * side_pieces, side_pieces)


@specialized_by_field
@gluon.jit(
    do_not_specialize=["m", "row_words", "chunks", "factors", "out_cols", "experts", "stride"],
    do_not_specialize_on_alignment=["out", "offsets"],
)
def hopper_gemv(
    x: gl.tensor,
    m: gl.tensor,
    row_words: gl.tensor,  # pairs of values in a row of x
    codes: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    factors: Factors,
    out: gl.tensor,
    out_cols: gl.tensor,
    offsets: gl.tensor,  # with these, each row of x is a tile
    experts: gl.tensor,
    stride: gl.tensor,
    SHAPE: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    tile = gl.program_id(0) // stride
    first_unit, first_row = gl.program_id(0) - tile * stride, tile if SHAPE.experts else tile * SHAPE.rows
    rows, is_used = gl.to_tensor(1) if SHAPE.experts else m - first_row, gl.to_tensor(True)
    thread, expert = thread_index(), 0
    if SHAPE.experts:  # offsets that are still to be written only waste the prefetch
        expert = gl.minimum(_expert_of(first_row, offsets, experts, SHAPE), experts - 1)
    walk = _walk(first_unit, stride, chunks, out_cols, expert, SHAPE)
    if (thread == 0) | (thread == 32):
        _prefetch_step(codes, scales, thread >> 5, walk, SHAPE)
    words = x.to(gl.pointer_type(gl.int32)) + first_row.to(gl.int64) * row_words
    lanes = _lanes(words, rows, row_words, codes, scales, SHAPE)
    total = gl.cdiv(walk.units - first_unit, stride) * walk.steps
    opening = gl.maximum(total - _LEAD, 0)

    wait_if(True)
    if SHAPE.experts:
        expert = _expert_of(first_row, offsets, experts, SHAPE)
        is_used, expert = expert < experts, gl.minimum(expert, experts - 1)
        walk = _walk(first_unit, stride, chunks, out_cols, expert, SHAPE)
    loaded = _load_step(lanes, first_unit, 0, walk, SHAPE)
    loaded_factors = _load_factors(factors, expert, first_unit, out_cols, walk, SHAPE)
    if thread == 0:
        _prefetch_step(codes, scales, _AHEAD, walk, SHAPE)
    output = Output(out + first_row.to(gl.int64) * out_cols, rows, out_cols, is_used)
    zeros = (gl.full([WARPS, 16, 8], 0.0, gl.float32, _mma_layout(WARPS)),) * (SHAPE.cols // 16 * SHAPE.sides)
    batch, place, done = zeros, 0, 0
    for unit in range(first_unit, walk.units, stride):
        sums = zeros
        for step in range(walk.steps):
            is_last = step == walk.steps - 1
            coming = _load_step(
                lanes, gl.where(is_last, unit + stride, unit), gl.where(is_last, 0, step + 1), walk, SHAPE
            )
            if done == opening:
                let_next_kernel_start()
            sums, done = _multiply(loaded, sums, x.dtype.element_ty, SHAPE), done + 1
            # The warps take turns. The branch also keeps the assembler from waiting for the new loads any earlier.
            if thread == done * 32 & 32 * WARPS - 1:
                _prefetch_step(codes, scales, done + _AHEAD, walk, SHAPE)
            loaded = coming
        batch, place = _in_batch(batch, sums, place, SHAPE), place + 1
        if (place == 8 // SHAPE.rows) | (done == total):
            _finish(batch, loaded_factors, unit - (place - 1) * stride, output, walk, SHAPE, EPILOGUE)
            loaded_factors, place = _load_factors(factors, expert, unit + stride, out_cols, walk, SHAPE), 0
