"""Any pair of formats on any GPU: the device code.

It computes out^T = W @ x^T. Matrix instructions want at least 64 or 128 rows on the left but
few columns on the right, so this way round even M = 1 reaches them.
"""

import triton
import triton.language as tl

from narrowcast.kernels.portable.decode import (
    Operand,
    decode_block_scales,
    load_block_scales,
    load_bytes,
    load_elements,
    named_dtype,
    operand_rows,
)

# Row tiles of x that blocks running together share in L2.
GROUP = tl.constexpr(8)


@triton.jit
def _load_values(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """Elements times their one-byte block scales. Those products are exact in bf16."""
    if E.element == "plain":
        at = step * BK + tl.arange(0, BK)[None, :]
        return tl.load(operand.data + at, mask=at < operand.width, other=0.0)
    else:
        values = load_elements(operand.data, step * BK, operand.width, BK, E)
        if E.block_scale == "e8m0" or E.block_scale == "e4m3":
            ROWS: tl.constexpr = values.shape[0]
            scales = decode_block_scales(load_block_scales(operand, step, BK, E), E)
            values = (values.reshape(ROWS, BK // E.block_cols, E.block_cols) * scales[:, :, None]).reshape(ROWS, BK)
        return values


@triton.jit
def _widened_dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor, TYPE: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """An x with more than bf16's eight bits goes in as the exact sum of several bf16 pieces."""
    w = w.to(named_dtype(TYPE))
    for _ in tl.static_range(PIECES - 1):
        x = x.to(tl.float32)
        high = (x.to(tl.int32, bitcast=True) & -(1 << 16)).to(tl.float32, bitcast=True)
        acc = tl.dot(w, high.to(w.dtype).T, acc, input_precision="ieee")
        x = tl.where(x == high, 0.0, x - high)  # inf leaves no remainder
    return tl.dot(w, x.to(w.dtype).T, acc, input_precision="ieee")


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
            w_codes = w_bytes.to(named_dtype(W.hardware_type), bitcast=True)
            return tl.dot(w_codes, x_bytes.to(named_dtype(X.hardware_type), bitcast=True).T, acc)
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


@triton.jit(
    do_not_specialize=["m", "x_row_scale_stride", "w_row_scale_stride", "has_bias"],
    do_not_specialize_on_alignment=["x_row_scales", "w_row_scales", "bias"],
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
    bias: tl.tensor,
    has_bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    X: tl.constexpr,
    W: tl.constexpr,
    DOT: tl.constexpr,  # "fp8" or "scaled" for the chip's own instruction, else the type to widen to
    PIECES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    group_tiles = GROUP * tl.cdiv(n, BN)
    first = tl.program_id(0) // group_tiles * GROUP
    height = tl.minimum(tl.cdiv(m, BM) - first, GROUP)
    within = tl.program_id(0) % group_tiles
    rows = (first + within % height) * BM + tl.arange(0, BM)
    cols = within // height * BN + tl.arange(0, BN)
    # Rows past the end repeat the last one, so that the loop needs no row masks.
    x_rows, w_rows = tl.minimum(rows, m - 1), tl.minimum(cols, n - 1)
    x = operand_rows(x_data, x_scales, x_rows, x_width, x_blocks, X)
    w = operand_rows(w_data, w_scales, w_rows, w_width, w_blocks, W)

    acc = tl.zeros([BN, BM], tl.float32)
    for step in range(tl.cdiv(k, BK)):
        # FP8 tensor cores keep too few bits of a running sum, and float32 scales are not exact
        # in the operand: both call for a fresh sum each step.
        if DOT == "fp8" or W.block_scale == "float32" or X.block_scale == "float32":
            part = _accumulate(tl.zeros([BN, BM], tl.float32), w, x, step, BK, W, X, DOT, PIECES)
            if W.block_scale == "float32":
                part *= tl.load(w.scales + step * BK // W.block_cols)[:, None]
            if X.block_scale == "float32":
                part *= tl.load(x.scales + step * BK // X.block_cols)[None, :]
            acc = tl.fma(part, 1.0, acc)  # Triton would fold a plain addition back into the dot
        else:
            acc = _accumulate(acc, w, x, step, BK, W, X, DOT, PIECES)

    if W.has_row_scale:
        acc *= tl.load(w_row_scales + w_rows * w_row_scale_stride)[:, None]
    if X.has_row_scale:
        acc *= tl.load(x_row_scales + x_rows * x_row_scale_stride)[None, :]
    acc += tl.load(bias + w_rows, mask=has_bias != 0, other=0.0).to(tl.float32)[:, None]
    at = rows[None, :].to(tl.int64) * n + cols[:, None]
    tl.store(out + at, acc.to(out.dtype.element_ty), mask=(rows[None, :] < m) & (cols[:, None] < n))
