"""Any pair of formats on any GPU: the device code.

It computes out^T = W @ x^T. Matrix instructions want at least 64 or 128 rows on the left but
few columns on the right, so this way round even M = 1 reaches them.

With too few tiles to fill the chip, it is launched twice. First several blocks share each tile's K, and store their
sums. Then one block a tile, with a share of nothing, adds those in order and finishes it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from narrowcast.compat.triton_internals import specialized_by_field
from narrowcast.kernels.common.decode import Operand, named_dtype, operand_rows
from narrowcast.kernels.common.encode import store_bytes
from narrowcast.kernels.common.encoding import Matrix
from narrowcast.kernels.common.epilogue import Destination, activate, copy_scale, quantize_tile
from narrowcast.kernels.common.groups import read_tile
from narrowcast.kernels.portable.widening import Codes, as_fp8, load_data, shortfall, widened

# Row tiles of x that blocks running together share in L2.
GROUP = tl.constexpr(8)
_PARTS_IN_FLIGHT = tl.constexpr(4)


class Method(NamedTuple):
    """Compile-time constants."""

    dot: str  # "fp8" or "scaled" for the chip's own instruction, else the type to widen to
    pieces: int  # of that type, for x
    w_decoding: str  # as widening.py names them
    x_decoding: str
    step: int  # columns
    has_whole_steps: bool
    promotes: bool  # start a fresh sum each step
    takes_two_steps: bool  # in a turn of the loop


class Problem(NamedTuple):
    table: tl.tensor  # of groups.py, or None
    row_tiles: tl.tensor
    m: tl.tensor
    n: tl.tensor
    k: tl.tensor
    out_cols: tl.tensor


class Split(NamedTuple):
    parts: tl.tensor  # room for each block's sums, or None if this tile never splits K
    tiles: tl.tensor
    share: tl.tensor  # a block's steps along K
    parts_to_add: tl.tensor


@triton.jit
def _operand(
    stored: Matrix, matrix: tl.tensor, height: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr, METHOD: tl.constexpr
) -> Operand:
    data, scales, width, blocks = stored.data, stored.scales, stored.width, stored.blocks
    if data.dtype.element_ty == tl.int32:
        width = width // 16 * 4  # from bytes to words, so that Triton sees that loads of four are aligned
    if scales.dtype.element_ty == tl.uint16:
        blocks //= 2
    found = operand_rows(data, scales, matrix, height, rows, width, blocks, FORMAT)
    if METHOD.has_whole_steps:  # no index reaches this bound, so the compiler drops the masks
        width = tl.full([], 1 << 32, tl.int64)
        blocks = width
    return Operand(found.data, found.scales, width, blocks)


@triton.jit
def _advanced(operand: Operand, steps: tl.tensor, FORMAT: tl.constexpr, METHOD: tl.constexpr) -> Operand:
    """The same rows, from so many steps further on."""
    DATA: tl.constexpr = operand.data.dtype.element_ty.primitive_bitwidth
    SCALE: tl.constexpr = 2 if operand.scales.dtype.element_ty == tl.uint16 else 1
    first = steps * (METHOD.step if FORMAT.element == "plain" else METHOD.step * FORMAT.bits // DATA)
    if METHOD.step >= FORMAT.block_cols:  # Triton then sees which loads are aligned
        first_block = steps * (METHOD.step // FORMAT.block_cols // SCALE)
    else:
        first_block = steps * METHOD.step // FORMAT.block_cols
    return Operand(
        operand.data + first, operand.scales + first_block, operand.width - first, operand.blocks - first_block
    )


@triton.jit
def _load(
    operand: Operand, steps: tl.tensor, FORMAT: tl.constexpr, DECODING: tl.constexpr, METHOD: tl.constexpr
) -> Codes:
    operand = _advanced(operand, steps, FORMAT, METHOD)
    data = load_data(operand, METHOD.step, FORMAT, DECODING)
    if FORMAT.block_scale == "none":
        scales = tl.zeros([], tl.uint8)
    elif FORMAT.block_scale == "float32":
        scales = tl.load(operand.scales, operand.blocks > 0, 0.0)
    else:
        at = tl.arange(0, METHOD.step // FORMAT.block_cols // (operand.scales.dtype.element_ty.primitive_bitwidth // 8))
        if is_hip() and DECODING != "native":  # a lane then loads those of its own codes
            at = tl.max_contiguous(at, 1)
        scales = tl.load(operand.scales[:, None] + at[None, :], at[None, :] < operand.blocks, 0)
    return Codes(data, scales)


@triton.jit
def _load_both(
    w: Operand, x: Operand, step: tl.tensor, WEIGHT: tl.constexpr, INPUT: tl.constexpr, METHOD: tl.constexpr
) -> tl.tuple:
    return _load(w, step, WEIGHT, tl.constexpr(METHOD.w_decoding), METHOD), _load(
        x, step, INPUT, tl.constexpr(METHOD.x_decoding), METHOD
    )


@triton.jit
def _widened_dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor, TYPE: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """An x with more than bf16's eight bits goes in as the exact sum of several bf16 pieces."""
    w = w.to(TYPE)
    for _ in tl.static_range(PIECES - 1):
        x = x.to(tl.float32)
        high = (x.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
        acc = tl.dot(w, high.to(w.dtype).T, acc, input_precision="ieee")
        x = tl.where(x == high, 0.0, x - high)  # inf leaves no remainder
    return tl.dot(w, x.to(w.dtype).T, acc, input_precision="ieee")


@triton.jit
def _dot(
    w: Codes, x: Codes, acc: tl.tensor, WEIGHT: tl.constexpr, INPUT: tl.constexpr, METHOD: tl.constexpr
) -> tl.tensor:
    DOT: tl.constexpr = METHOD.dot
    if DOT == "fp8":
        return tl.dot(as_fp8(w.data, WEIGHT), as_fp8(x.data, INPUT).T, acc)
    elif DOT == "scaled":
        w_scales, x_scales = w.scales, x.scales
        if WEIGHT.block_scale == "e4m3":
            w_scales = w_scales.to(tl.float8e4nv, bitcast=True)
            x_scales = x_scales.to(tl.float8e4nv, bitcast=True)
        W_TYPE: tl.constexpr = WEIGHT.element
        X_TYPE: tl.constexpr = INPUT.element
        return tl.dot_scaled(w.data, w_scales, W_TYPE, x.data.T, x_scales, X_TYPE, acc)
    else:
        TYPE: tl.constexpr = named_dtype(DOT)
        w_values = widened(w, WEIGHT, tl.constexpr(METHOD.w_decoding), TYPE)
        return _widened_dot(
            w_values, widened(x, INPUT, tl.constexpr(METHOD.x_decoding), TYPE), acc, TYPE, METHOD.pieces
        )


@triton.jit
def _accumulate(
    both: tl.tuple, acc: tl.tensor, WEIGHT: tl.constexpr, INPUT: tl.constexpr, METHOD: tl.constexpr
) -> tl.tensor:
    w, x = both
    if METHOD.promotes:
        part = _dot(w, x, tl.zeros_like(acc), WEIGHT, INPUT, METHOD)
        if WEIGHT.block_scale == "float32":
            part *= w.scales[:, None]
        if INPUT.block_scale == "float32":
            part *= x.scales[None, :]
        return tl.fma(part, 1.0, acc)  # Triton would fold a plain addition back into the dot
    else:
        return _dot(w, x, acc, WEIGHT, INPUT, METHOD)


@triton.jit
def _sums(
    w: Operand,
    x: Operand,
    start: tl.tensor,
    end: tl.tensor,
    WEIGHT: tl.constexpr,
    INPUT: tl.constexpr,
    METHOD: tl.constexpr,
) -> tl.tensor:
    acc = tl.zeros([w.data.shape[0], x.data.shape[0]], tl.float32)
    if not METHOD.takes_two_steps:
        for step in range(start, end):
            acc = _accumulate(_load_both(w, x, step, WEIGHT, INPUT, METHOD), acc, WEIGHT, INPUT, METHOD)
    elif start < end:
        # Each step is loaded while the other is multiplied. Triton's own pipeline would copy every register of codes.
        even = _load_both(w, x, start, WEIGHT, INPUT, METHOD)
        for step in range(start, end, 2):
            odd = _load_both(w, x, step + 1, WEIGHT, INPUT, METHOD)
            acc = _accumulate(even, acc, WEIGHT, INPUT, METHOD)
            even = _load_both(
                w, x, tl.minimum(step + 2, end - 1), WEIGHT, INPUT, METHOD
            )  # which the last turn does not use
            acc = _accumulate(odd, acc, WEIGHT, INPUT, METHOD)
    return acc


@triton.jit
def _store(
    values: tl.tensor,
    out: Destination,
    rows: tl.tensor,
    end_row: tl.tensor,
    col: tl.tensor,
    out_cols: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    OUTPUT: tl.constexpr = EPILOGUE.format
    rows, cols = rows[:, None].to(tl.int64), col + tl.arange(0, values.shape[1])[None, :]
    if OUTPUT.element == "plain":
        tl.store(out.data + rows * out_cols + cols, values, mask=(rows < end_row) & (cols < out_cols))
    else:
        data, scales = quantize_tile(tl.where(cols < out_cols, values, 0.0), out, EPILOGUE)
        store_bytes(out.data + rows * out.width, col, out.width, rows < end_row, data, OUTPUT)
        if OUTPUT.block_scale != "none":
            at = col // OUTPUT.block_cols + tl.arange(0, scales.shape[1])[None, :]
            tl.store(out.scales + rows * out.blocks + at, scales, mask=(rows < end_row) & (at < out.blocks))


@specialized_by_field
@triton.jit(
    do_not_specialize=[
        *("x.row_scale_stride", "weight.row_scale_stride", "weight.expert_scale_stride", "has_bias"),
        *("problem.m", "problem.row_tiles", "split.tiles", "split.share", "split.parts_to_add"),
    ],
    do_not_specialize_on_alignment=["x.row_scales", "weight.row_scales", "out.given_scale", "bias"],
)
def linear(
    x: Matrix,
    weight: Matrix,
    out: Destination,
    bias: tl.tensor,
    has_bias: tl.tensor,
    problem: Problem,
    split: Split,
    INPUT: tl.constexpr,
    WEIGHT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    METHOD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row_tiles, m, n, k, out_cols = problem.row_tiles, problem.m, problem.n, problem.k, problem.out_cols
    tiles, share, parts_to_add = split.tiles, split.share, split.parts_to_add
    copy_scale(out)
    SIDES: tl.constexpr = 2 if EPILOGUE.is_gated else 1  # gate and up rows alternate in the tile
    COLS: tl.constexpr = BN // SIDES
    group_tiles = GROUP * tl.cdiv(out_cols, COLS)
    tile = tl.program_id(0) if split.parts is None else tl.program_id(0) % tiles
    first = tile // group_tiles * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % group_tiles
    row_tile, col = first + within % height, within // height * COLS
    expert, first_row, end_row = 0, row_tile * BM, m
    if problem.table is not None:
        if row_tile >= tl.load(problem.table):
            return
        expert, first_row, end_row = read_tile(problem.table, row_tile)
    rows, place = first_row + tl.arange(0, BM), tl.arange(0, BN)
    # Rows past the end repeat the last one, so that the loop needs no row masks.
    x_rows = tl.minimum(rows, end_row - 1)
    w_rows = tl.minimum(col + place // SIDES, out_cols - 1) + place % SIDES * out_cols
    x_tile = _operand(x, 0, m, x_rows, INPUT, METHOD)
    if INPUT.element == "plain" and BM <= 16 and not is_hip():  # but one row, loaded 16 times by every block, costs 6%
        x_tile = Operand(x_tile.data, x_tile.scales, tl.where(rows[:, None] < end_row, x.width, 0), x_tile.blocks)
    w_tile = _operand(weight, expert, n, w_rows, WEIGHT, METHOD)
    start = 0 if split.parts is None else tl.program_id(0) // tiles * share
    acc = _sums(w_tile, x_tile, start, tl.minimum(start + share, tl.cdiv(k, METHOD.step)), WEIGHT, INPUT, METHOD)

    if split.parts is not None:
        room = split.parts + (place[:, None] * BM + tl.arange(0, BM)[None, :])
        if tl.num_programs(0) > tiles:
            tl.store(room + tl.program_id(0) * (BN * BM), acc)
            return
        for batch in range(0, parts_to_add, _PARTS_IN_FLIGHT):
            for i in tl.static_range(_PARTS_IN_FLIGHT):
                acc += tl.load(room + ((batch + i) * tiles + tile) * (BN * BM), batch + i < parts_to_add, 0.0)

    acc *= shortfall(METHOD.w_decoding, WEIGHT.block_scale, METHOD.dot) * shortfall(
        METHOD.x_decoding, INPUT.block_scale, METHOD.dot
    )
    if WEIGHT.has_row_scale:
        row_scales = weight.row_scales + expert * weight.expert_scale_stride
        acc *= tl.load(row_scales + w_rows * weight.row_scale_stride)[:, None]
    if INPUT.has_row_scale:
        acc *= tl.load(x.row_scales + x_rows * x.row_scale_stride)[None, :]
    acc += tl.load(bias + expert * n + w_rows, mask=has_bias != 0, other=0.0).to(tl.float32)[:, None]
    if EPILOGUE.is_gated:
        gate, up = tl.split(acc.T.reshape(BM, COLS, 2))
        values = activate(gate, EPILOGUE) * up
    else:
        values = activate(acc.T, EPILOGUE)
    TYPE: tl.constexpr = EPILOGUE.rounds_to
    _store(values.to(named_dtype(TYPE)), out, rows, end_row, col, out_cols, EPILOGUE)
