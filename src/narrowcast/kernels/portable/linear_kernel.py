"""Any pair of formats on any GPU: the device code.

It computes out^T = W @ x^T. Matrix instructions want at least 64 or 128 rows on the left but
few columns on the right, so this way round even M = 1 reaches them.

With too few tiles to fill the chip, it is launched twice. First several blocks share each tile's K, and store their
sums. Then one block a tile, with a share of nothing, adds those in order and finishes it.
"""

import triton
import triton.language as tl

from narrowcast.kernels.common.decode import (
    Operand,
    decode_block_scales,
    load_block_scales,
    load_bytes,
    load_elements,
    named_dtype,
    operand_rows,
    place_fp4,
)
from narrowcast.kernels.common.encode import store_bytes
from narrowcast.kernels.common.epilogue import Destination, activate, copy_scale, destination, quantize_tile
from narrowcast.kernels.common.groups import read_tile

# Row tiles of x that blocks running together share in L2.
GROUP = tl.constexpr(8)
NVFP4_GAIN = tl.constexpr(128.0)
_PARTS_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def _load_nvfp4(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """Its values over NVFP4_GAIN. The scales make up for the rest of the 2^-126 that `place_fp4` leaves."""
    values = place_fp4(load_bytes(operand.data, step * BK, operand.width, BK, E.bits))
    ROWS: tl.constexpr = values.shape[0]
    # `decode_bits` in fewer instructions: every lane that shares a block repeats them.
    signed = load_block_scales(operand, step, BK, E).to(tl.int8, bitcast=True).to(tl.int32)
    scales = (signed << 20 & (0x07F00000 - (1 << 31))).to(tl.float32, bitcast=True) * 2.0**120
    scales = tl.where(tl.abs(scales) > 448.0, float("nan"), scales * (2.0**126 / NVFP4_GAIN))
    return (values.reshape(ROWS, BK // 16, 16) * scales[:, :, None]).reshape(ROWS, BK)


@triton.jit
def _load_values(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """Elements times their one-byte block scales. Those products are exact in bf16, and NVFP4's in fp16."""
    if E.element == "plain":
        at = step * BK + tl.arange(0, BK)[None, :]
        return tl.load(operand.data + at, mask=at < operand.width, other=0.0)
    elif E.block_scale == "e4m3":
        return _load_nvfp4(operand, step, BK, E)
    else:
        values = load_elements(operand.data, step * BK, operand.width, BK, E)
        if E.block_scale == "e8m0":
            ROWS: tl.constexpr = values.shape[0]
            scales = decode_block_scales(load_block_scales(operand, step, BK, E), E)
            values = (values.reshape(ROWS, BK // E.block_cols, E.block_cols) * scales[:, :, None]).reshape(ROWS, BK)
        return values


@triton.jit
def _narrowed(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Of values that the type holds exactly. Most AMD chips round to bf16 in software, with five instructions."""
    if TYPE == "bf16" and values.dtype == tl.float32:
        return (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(named_dtype(TYPE))


@triton.jit
def _widened_dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor, TYPE: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """An x with more than bf16's eight bits goes in as the exact sum of several bf16 pieces."""
    w = _narrowed(w, TYPE)
    for _ in tl.static_range(PIECES - 1):
        x = x.to(tl.float32)
        high = (x.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
        acc = tl.dot(w, high.to(w.dtype).T, acc, input_precision="ieee")
        x = tl.where(x == high, 0.0, x - high)  # inf leaves no remainder
    return tl.dot(w, x.to(w.dtype).T, acc, input_precision="ieee")


@triton.jit
def fnuz_bytes(data: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The conversion of formats/fnuz.py: -0 becomes 0, and what is not finite becomes NaN."""
    FIRST_NON_FINITE: tl.constexpr = 0x7F if E.specials == "fn" else 0x7C
    return tl.where(data & 0x7F >= FIRST_NON_FINITE, 0x80, tl.where(data == 0x80, 0, data)).to(tl.uint8)


@triton.jit
def _fp8_operand(data: tl.tensor, E: tl.constexpr) -> tl.tensor:
    if E.as_fnuz != "":
        return fnuz_bytes(data, E).to(named_dtype(E.as_fnuz), bitcast=True)
    else:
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
    if DOT == "scaled" or DOT == "fp8":
        w_bytes = load_bytes(w.data, step * BK, w.width, BK, W.bits)
        x_bytes = load_bytes(x.data, step * BK, x.width, BK, X.bits)
        if DOT == "fp8":
            return tl.dot(_fp8_operand(w_bytes, W), _fp8_operand(x_bytes, X).T, acc)
        else:
            w_scales, x_scales = load_block_scales(w, step, BK, W), load_block_scales(x, step, BK, X)
            if W.block_scale == "e4m3":
                w_scales = w_scales.to(tl.float8e4nv, bitcast=True)
                x_scales = x_scales.to(tl.float8e4nv, bitcast=True)
            W_TYPE: tl.constexpr = W.element
            X_TYPE: tl.constexpr = X.element
            return tl.dot_scaled(w_bytes, w_scales, W_TYPE, x_bytes.T, x_scales, X_TYPE, acc)
    else:
        return _widened_dot(_load_values(w, step, BK, W), _load_values(x, step, BK, X), acc, DOT, PIECES)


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
    x = operand_rows(x_data, x_scales, 0, m, x_rows, x_width, x_blocks, X)
    if X.element == "plain" and BM == 16:  # but one row, loaded 16 times by every block, costs 6%
        x = Operand(x.data, x.scales, tl.where(rows[:, None] < end_row, x_width, 0), x.blocks)
    w = operand_rows(w_data, w_scales, expert, n, w_rows, w_width, w_blocks, W)

    acc = tl.zeros([BN, BM], tl.float32)
    start = 0 if parts is None else tl.program_id(0) // tiles * share
    for done in range(share):
        step = start + done  # the last share may pass the end, where all loads give 0
        if PROMOTES:
            part = _accumulate(tl.zeros([BN, BM], tl.float32), w, x, step, BK, W, X, DOT, PIECES)
            if W.block_scale == "float32":
                part *= tl.load(w.scales + step * BK // W.block_cols, step * BK < k, 0.0)[:, None]
            if X.block_scale == "float32":
                part *= tl.load(x.scales + step * BK // X.block_cols, step * BK < k, 0.0)[None, :]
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
    if DOT != "scaled" and (W.block_scale == "e4m3" or X.block_scale == "e4m3"):
        acc *= NVFP4_GAIN * NVFP4_GAIN if W.block_scale == X.block_scale else NVFP4_GAIN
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
