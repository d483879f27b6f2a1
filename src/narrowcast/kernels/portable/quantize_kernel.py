"""Every cast, plain or fused: the device code.

A block reads one tile of a batch of matrices, and quantizes it along its rows, its columns or both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.kernels.common.encode import (
    INF_BITS,
    divide_by_shared,
    inf_to_nan,
    magnitude_bits,
    row_amax_bits,
    scale_blocks,
    scale_of,
    store_bytes,
    to_bytes,
    widen,
)
from narrowcast.kernels.common.indices import block_and_sizes
from narrowcast.kernels.portable.hadamard import rotated
from narrowcast.kernels.portable.heads import inverse_rms
from narrowcast.kernels.portable.prologue import Input, gathered, load, load_rows, load_through


class Result(NamedTuple):
    """Where one direction's result goes. Its rows are x's rows or x's columns."""

    codes: tl.tensor
    scales: tl.tensor
    row_scales: tl.tensor
    given: tl.tensor  # the static scales, or the bits of the largest magnitudes
    width: tl.tensor  # bytes in a row of codes
    blocks: tl.tensor  # scales in a row
    height: tl.tensor  # rows in a matrix


@triton.jit
def _joined(rows: tl.tuple, FIRST: tl.constexpr = 0, STEP: tl.constexpr = 1) -> tl.tensor:
    """In order along new last dimensions of 2. A join is within each thread."""
    if len(rows) == STEP:
        return rows[FIRST]
    else:
        return tl.join(_joined(rows, FIRST, 2 * STEP), _joined(rows, FIRST + STEP, 2 * STEP))


@triton.jit
def _load_columns(
    source: Input,
    index: tl.tensor,  # a gather's, as `x_rows` is
    x_rows: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    BM: tl.constexpr,
    BK: tl.constexpr,
    RUN: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    """The tile transposed, in float32. A thread has 32 adjacent values of RUN columns, so blocks need no shuffles."""
    BLOCKS: tl.constexpr = BM // 32
    at = tl.arange(0, BLOCKS * BK)
    starts, cols = top + at // BK * 32, tl.max_contiguous(left + at % BK, RUN)
    pointers = source.data + (starts.to(tl.int64) * source.row_stride + cols)
    rows: tl.tuple = ()
    for row in tl.static_range(32):
        if index is None:
            values = tl.load(pointers, (row < source.m - starts) & (cols < source.k), 0.0)
            pointers += source.row_stride  # one instruction; from Triton 3.7, a product for each row takes three
        else:
            whole, picked = gathered(source, starts + row, index, x_rows)
            values = load(whole, picked, cols)
        # `widen` takes pairs. Given lone values, the assembler waits for some before it has asked for the rest.
        rows += (widen(values, R) if RUN > 1 else values.to(tl.float32),)
    return _joined(rows).reshape(BLOCKS, BK, 32).permute(1, 0, 2).reshape(BK, BM)


@triton.jit
def _prefetch(source: Input, top: tl.tensor, left: tl.tensor, BM: tl.constexpr, BK: tl.constexpr) -> None:
    """Ask L2 for a later block's tile, so that memory stays busy while the few resident blocks compute."""
    LINE: tl.constexpr = 1024 // source.data.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = max(1, BK // LINE)
    lines = tl.arange(0, BM * LINES)
    rows, cols = top + lines // LINES, left + lines % LINES * LINE
    at = source.data + rows.to(tl.int64) * source.row_stride + cols
    inside = ((rows < source.m) & (cols < source.k)).to(tl.int32)
    PTX: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(PTX, "=r,l,r", [at, inside], tl.int32, False, 1)


@triton.jit
def _silu_mul(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    wide = gate.to(tl.float32)
    return (wide / (1.0 + tl.exp(-wide))).to(gate.dtype) * up


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, k: tl.tensor, eps: tl.tensor, R: tl.constexpr, ROUNDS_FIRST: tl.constexpr
) -> tl.tensor:
    wide = widen(x, R)
    normed = wide * inverse_rms(wide, eps, k, x.dtype)
    if not ROUNDS_FIRST:
        return (normed * weight.to(tl.float32)).to(x.dtype)
    elif weight.dtype == x.dtype:
        return normed.to(x.dtype) * weight
    else:  # torch promotes any two different types to float32
        return normed.to(x.dtype).to(tl.float32) * weight.to(tl.float32)


@triton.jit
def _measure(
    values: tl.tensor, result: Result, matrix: tl.tensor, top: tl.tensor, E: tl.constexpr, PER_ROW: tl.constexpr
) -> None:
    bits = magnitude_bits(values.to(tl.float32))
    if E.block_scale == "e4m3":
        bits = tl.where(bits < INF_BITS, bits, 0)  # in NVFP4 these spoil their own block only
    if PER_ROW:
        rows = top + tl.arange(0, values.shape[0])
        tl.atomic_max(result.given + matrix * result.height + rows, tl.max(bits, 1), rows < result.height, "relaxed")
    else:
        tl.atomic_max(result.given, tl.max(bits), sem="relaxed")


@triton.jit
def _row_scales(
    values: tl.tensor,
    result: Result,
    rows: tl.tensor,
    inside: tl.tensor,
    left: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    SCALE: tl.constexpr,
    PER_ROW: tl.constexpr,
) -> tl.tensor:
    """Find the tile's FP8 or global scales, [rows, 1] or [1, 1], and store them if they are this block's to store."""
    if PER_ROW:
        at, wanted, is_owner = rows, inside, inside & (left == 0)
    else:
        at = tl.zeros([1, 1], tl.int32)
        wanted, is_owner = at == 0, at == tl.program_id(0)
    if SCALE == "static":
        scales = tl.load(result.given + at, mask=wanted, other=1.0)
    elif SCALE == "measured":
        scales = scale_of(tl.load(result.given + at, mask=wanted, other=0), E, R)
    else:
        scales = scale_of(row_amax_bits(values, R), E, R)
    if SCALE != "static" or not PER_ROW:  # those may be one an expert, and the host copies them
        tl.store(result.row_scales + at, scales, mask=is_owner)
    return scales


@triton.jit
def _store_block_scales(
    scales: tl.tensor,
    result: Result,
    matrix: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    E: tl.constexpr,
    SWIZZLE: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = scales.shape[1]
    cols = left // (COUNT * E.block_cols) * COUNT + tl.arange(0, COUNT)[None, :]
    if scales.shape[0] == 1 and E.bits == 4:  # a thread stores those of its own 32 values, which needs no barrier
        cols = tl.max_contiguous(cols, [1, 32 // E.block_cols])
    inside = (rows < result.height) & (cols < result.blocks)
    if SWIZZLE:
        bands, groups = tl.cdiv(result.height, 128), tl.cdiv(result.blocks, 4)
        at = ((matrix * bands + rows // 128) * groups + cols // 4) * 512 + (
            rows % 32 * 16 + rows % 128 // 32 * 4 + cols % 4
        )
        tl.store(result.scales + at, tl.where(inside, scales, 0), mask=(rows < 128 * bands) & (cols < 4 * groups))
    else:
        at = (matrix * tl.cdiv(result.height, E.block_rows) + rows // E.block_rows) * result.blocks + cols
        tl.store(result.scales + at, scales, mask=inside & (rows % E.block_rows == 0))


@triton.jit
def _quantize(
    values: tl.tensor,
    result: Result,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    SCALE: tl.constexpr,
    PER_ROW: tl.constexpr,
    SWIZZLE: tl.constexpr,
) -> None:
    if SCALE == "measuring":
        _measure(values, result, matrix, top, E, PER_ROW)
    else:
        rows = top + tl.arange(0, values.shape[0])[:, None]
        inside, flat_rows = rows < result.height, matrix * result.height + rows
        row_scales = tl.full([1, 1], 1.0, tl.float32)
        if E.has_row_scale:
            row_scales = _row_scales(values, result, flat_rows, inside, left, E, R, SCALE, PER_ROW)
        if E.block_scale == "none":
            values = widen(values, R)
            values = divide_by_shared(
                inf_to_nan(values) if SCALE == "static" else values, row_scales, R, SCALE == "static"
            )
        else:
            values, scales = scale_blocks(values, row_scales, E, R)
            _store_block_scales(scales, result, matrix, rows, left, E, SWIZZLE)
        store_bytes(result.codes + flat_rows * result.width, left, result.width, inside, to_bytes(values, E, R), E)


@triton.jit(
    do_not_specialize=["m", "group_rows", "rows_ahead", "row_tiles", "col_tiles"],
    do_not_specialize_on_alignment=["given", "t_given"],
)
def quantize(
    x: tl.tensor,
    x_matrix_stride: tl.tensor,
    x_row_stride: tl.tensor,
    other: tl.tensor,
    other_matrix_stride: tl.tensor,
    other_row_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    summed: tl.tensor,
    first: tl.tensor,  # a prologue's, to `prologue_eps`
    first_stride: tl.tensor,
    second: tl.tensor,
    second_stride: tl.tensor,
    head_cols: tl.tensor,
    group_rows: tl.tensor,
    prologue_eps: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    given: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    t_codes: tl.tensor,
    t_scales: tl.tensor,
    t_row_scales: tl.tensor,
    t_given: tl.tensor,
    t_width: tl.tensor,
    t_blocks: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    rows_ahead: tl.tensor,
    row_tiles: tl.tensor,
    col_tiles: tl.tensor,
    E: tl.constexpr,
    R: tl.constexpr,
    SCALE: tl.constexpr,  # "static", "in tile", or the two passes "measuring" and "measured"
    PER_ROW: tl.constexpr,
    SWIZZLE: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    HADAMARD: tl.constexpr,
    P: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    COLUMN_RUN: tl.constexpr,
    KEEPS_APART: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAPS: tl.constexpr,  # start before the previous kernel ends
) -> None:
    """Arguments that a call does not have are None. Those starting with t_ are for the transposed result."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    block, m, k = block_and_sizes(m, k, WIDE)
    band = block // col_tiles
    matrix = (band // row_tiles).to(tl.int64) if KEEPS_APART else tl.zeros([], tl.int64)
    top, left = (band % row_tiles if KEEPS_APART else band) * BM, block % col_tiles * BK
    source = Input(x + matrix * x_matrix_stride, x_row_stride, m, k)
    if rows_ahead is not None:
        if head_cols is None:
            _prefetch(source, top + rows_ahead, left, BM, BK)
        else:
            _prefetch(Input(x, x_row_stride, m, k - head_cols), top + rows_ahead, left, BM, BK)
            _prefetch(Input(first, first_stride, m, head_cols), top + rows_ahead, left, BM, BK)
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    if t_codes is not None:
        columns = _load_columns(source, first, group_rows, top, left, BM, BK, COLUMN_RUN, R)
        columns = rotated(columns, HADAMARD, x.dtype.element_ty)
        transposed = Result(t_codes, t_scales, t_row_scales, t_given, t_width, t_blocks, k)
        _quantize(columns, transposed, matrix, left, top, E, R, SCALE, PER_ROW, SWIZZLE)
    if codes is not None:  # for both directions, this second load of the tile comes from the cache
        rows = top + tl.arange(0, BM)
        values = load_through(
            source,
            rows,
            left,
            first,
            first_stride,
            second,
            second_stride,
            head_cols,
            group_rows,
            prologue_eps,
            BK,
            P,
            R,
        )
        values = rotated(values, HADAMARD, values.dtype)
        if other is not None:
            others = load_rows(Input(other + matrix * other_matrix_stride, other_row_stride, m, k), rows, left, BK)
            if weight is None:
                values = _silu_mul(values, others)
            else:
                values += others
                if SCALE != "measuring":
                    cols = left + tl.arange(0, BK)[None, :]
                    tl.store(summed + (matrix * m + rows[:, None]) * k + cols, values, (rows[:, None] < m) & (cols < k))
        if weight is not None:
            weights = load_rows(Input(weight, 0, m, k), rows, left, BK)
            # Rows past the end must stay zero even if eps is, or their NaN would reach a tensor's scale.
            values = _rms_norm(values, weights, k, tl.where(rows[:, None] < m, eps, 1.0), R, ROUNDS_FIRST)
        result = Result(codes, scales, row_scales, given, width, blocks, m)
        _quantize(values, result, matrix, top, left, E, R, SCALE, PER_ROW, SWIZZLE)
