"""Any pair of formats on any GPU: the device code.

It computes out^T = W @ x^T. Matrix instructions want at least 64 or 128 rows on the left but
few columns on the right, so this way round even M = 1 reaches them.

With too few tiles to fill the chip, it is launched twice. First several blocks share each tile's K, and store their
sums. Then one block a tile, with a share of nothing, adds those in order and finishes it.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from narrowcast.kernels.common.decode import Operand, load_block_scales, load_bytes, named_dtype, operand_rows
from narrowcast.kernels.common.encode import store_bytes
from narrowcast.kernels.common.epilogue import Destination, activate, copy_scale, destination, quantize_tile
from narrowcast.kernels.common.groups import read_tile
from narrowcast.kernels.portable.widening import HALVED, load_as_fnuz, load_values

# Row tiles of x that blocks running together share in L2.
GROUP = tl.constexpr(8)
_PARTS_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def _operand(
    data: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    height: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    E: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
) -> Operand:
    if data.dtype.element_ty == tl.int32:
        width = width // 16 * 4  # from bytes to words, so that Triton sees that loads of four are aligned
    found = operand_rows(data, scales, matrix, height, rows, width, blocks, E)
    if WHOLE_STEPS:  # no index reaches this bound, so the compiler drops the masks
        width = tl.full([], 1 << 32, tl.int64)
        blocks = width
    return Operand(found.data, found.scales, width, blocks)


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
def _fp8_operand(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    if E.as_fnuz != "":
        return load_as_fnuz(operand, step, BK, E)
    else:
        data = load_bytes(operand.data, step * BK, operand.width, BK, E.bits)
        return data.to(named_dtype(E.hardware_type), bitcast=True)


@triton.jit
def _accumulate(
    acc: tl.tensor,
    w: Operand,
    x: Operand,
    step: tl.tensor,
    BK: tl.constexpr,
    W: tl.constexpr,
    X: tl.constexpr,
    DOT: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tensor:
    if DOT == "fp8":
        return tl.dot(_fp8_operand(w, step, BK, W), _fp8_operand(x, step, BK, X).T, acc)
    elif DOT == "scaled":
        w_bytes = load_bytes(w.data, step * BK, w.width, BK, W.bits)
        x_bytes = load_bytes(x.data, step * BK, x.width, BK, X.bits)
        w_scales, x_scales = load_block_scales(w, step, BK, W), load_block_scales(x, step, BK, X)
        if W.block_scale == "e4m3":
            w_scales = w_scales.to(tl.float8e4nv, bitcast=True)
            x_scales = x_scales.to(tl.float8e4nv, bitcast=True)
        W_TYPE: tl.constexpr = W.element
        X_TYPE: tl.constexpr = X.element
        return tl.dot_scaled(w_bytes, w_scales, W_TYPE, x_bytes.T, x_scales, X_TYPE, acc)
    else:
        TYPE: tl.constexpr = named_dtype(DOT)
        return _widened_dot(load_values(w, step, BK, W, TYPE), load_values(x, step, BK, X, TYPE), acc, TYPE, PIECES)


@triton.jit
def _store(
    values: tl.tensor,
    out: Destination,
    rows: tl.tensor,
    end_row: tl.tensor,
    col: tl.tensor,
    out_cols: tl.tensor,
    OUT: tl.constexpr,
    R: tl.constexpr,
) -> None:
    rows, cols = rows[:, None].to(tl.int64), col + tl.arange(0, values.shape[1])[None, :]
    if OUT.element == "plain":
        tl.store(out.data + rows * out_cols + cols, values, mask=(rows < end_row) & (cols < out_cols))
    else:
        data, scales = quantize_tile(tl.where(cols < out_cols, values, 0.0), out, OUT, R)
        store_bytes(out.data + rows * out.width, col, out.width, rows < end_row, data, OUT)
        if OUT.block_scale != "none":
            at = col // OUT.block_cols + tl.arange(0, scales.shape[1])[None, :]
            tl.store(out.scales + rows * out.blocks + at, scales, mask=(rows < end_row) & (at < out.blocks))


@triton.jit(
    do_not_specialize=[
        *("m", "row_tiles", "x_row_scale_stride", "w_row_scale_stride", "w_expert_scale_stride", "has_bias"),
        *("tiles", "share", "parts_to_add"),
    ],
    do_not_specialize_on_alignment=["x_row_scales", "w_row_scales", "bias", "out_scale"],
)
def linear(
    x_data: tl.tensor,
    x_scales: tl.tensor,
    x_row_scales: tl.tensor,
    x_width: tl.tensor,
    x_blocks: tl.tensor,
    x_row_scale_stride: tl.tensor,
    w_data: tl.tensor,
    w_scales: tl.tensor,
    w_row_scales: tl.tensor,
    w_width: tl.tensor,
    w_blocks: tl.tensor,
    w_row_scale_stride: tl.tensor,
    w_expert_scale_stride: tl.tensor,
    out_data: tl.tensor,
    out_scales: tl.tensor,
    out_width: tl.tensor,
    out_blocks: tl.tensor,
    out_scale: tl.tensor,
    out_scale_copy: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    table: tl.tensor,  # of groups.py, or None
    row_tiles: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    out_cols: tl.tensor,
    parts: tl.tensor,  # room for each block's sums, or None if this tile never splits K
    tiles: tl.tensor,
    share: tl.tensor,  # a block's steps along K
    parts_to_add: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    E: tl.constexpr,
    OUT: tl.constexpr,
    R: tl.constexpr,
    DOT: tl.constexpr,  # "fp8" or "scaled" for the chip's own instruction, else the type to widen to
    PIECES: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,  # K is a multiple of BK
    PROMOTES: tl.constexpr,  # start a fresh sum each step
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    copy_scale(out_scale, out_scale_copy)
    SIDES: tl.constexpr = 2 if E.is_gated else 1  # gate and up rows alternate in the tile
    COLS: tl.constexpr = BN // SIDES
    group_tiles = GROUP * tl.cdiv(out_cols, COLS)
    tile = tl.program_id(0) if parts is None else tl.program_id(0) % tiles
    first = tile // group_tiles * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % group_tiles
    row_tile, col = first + within % height, within // height * COLS
    expert, first_row, end_row = 0, row_tile * BM, m
    if table is not None:
        if row_tile >= tl.load(table):
            return
        expert, first_row, end_row = read_tile(table, row_tile)
    rows, place = first_row + tl.arange(0, BM), tl.arange(0, BN)
    # Rows past the end repeat the last one, so that the loop needs no row masks.
    x_rows = tl.minimum(rows, end_row - 1)
    w_rows = tl.minimum(col + place // SIDES, out_cols - 1) + place % SIDES * out_cols
    x = _operand(x_data, x_scales, 0, m, x_rows, x_width, x_blocks, X, WHOLE_STEPS)
    if X.element == "plain" and BM == 16 and not is_hip():  # but one row, loaded 16 times by every block, costs 6%
        x = Operand(x.data, x.scales, tl.where(rows[:, None] < end_row, x_width, 0), x.blocks)
    w = _operand(w_data, w_scales, expert, n, w_rows, w_width, w_blocks, W, WHOLE_STEPS)

    acc = tl.zeros([BN, BM], tl.float32)
    start = 0 if parts is None else tl.program_id(0) // tiles * share
    for step in range(start, tl.minimum(start + share, tl.cdiv(k, BK))):
        if PROMOTES:
            part = _accumulate(tl.zeros([BN, BM], tl.float32), w, x, step, BK, W, X, DOT, PIECES)
            if W.block_scale == "float32":
                part *= tl.load(w.scales + step * BK // W.block_cols)[:, None]
            if X.block_scale == "float32":
                part *= tl.load(x.scales + step * BK // X.block_cols)[None, :]
            acc = tl.fma(part, 1.0, acc)  # Triton would fold a plain addition back into the dot
        else:
            acc = _accumulate(acc, w, x, step, BK, W, X, DOT, PIECES)

    if parts is not None:
        room = parts + (place[:, None] * BM + tl.arange(0, BM)[None, :])
        if tl.num_programs(0) > tiles:
            tl.store(room + tl.program_id(0) * (BN * BM), acc)
            return
        for batch in range(0, parts_to_add, _PARTS_IN_FLIGHT):
            for i in tl.static_range(_PARTS_IN_FLIGHT):
                acc += tl.load(room + ((batch + i) * tiles + tile) * (BN * BM), batch + i < parts_to_add, 0.0)

    if DOT == "fp8" and W.as_fnuz + X.as_fnuz != "":  # an OCP byte read as FNUZ is half its value
        acc *= 4.0 if W.as_fnuz != "" and X.as_fnuz != "" else 2.0
    if DOT != "fp8" and (W.as_fnuz == HALVED or X.as_fnuz == HALVED):
        acc *= 4.0 if W.as_fnuz == X.as_fnuz else 2.0
    if W.has_row_scale:
        acc *= tl.load(w_row_scales + expert * w_expert_scale_stride + w_rows * w_row_scale_stride)[:, None]
    if X.has_row_scale:
        acc *= tl.load(x_row_scales + x_rows * x_row_scale_stride)[None, :]
    acc += tl.load(bias + expert * n + w_rows, mask=has_bias != 0, other=0.0).to(tl.float32)[:, None]
    if E.is_gated:
        gate, up = tl.split(acc.T.reshape(BM, COLS, 2))
        values = activate(gate, E) * up
    else:
        values = activate(acc.T, E)
    TYPE: tl.constexpr = E.rounds_to
    out = destination(out_data, out_scales, out_width, out_blocks, out_scale)
    _store(values.to(named_dtype(TYPE)), out, rows, end_row, col, out_cols, OUT, R)
