"""The gradient of each expert's weight from narrow operands, on any GPU."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.decode import (
    Operand,
    decode_block_scales,
    load_block_scales,
    load_bytes,
    load_elements,
    named_dtype,
    operand_rows,
)
from narrowcast.kernels.common.encoding import encoding_of, operand_args
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.weight_gradient import GROUP_MULTIPLE, WeightGradientCall
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: WeightGradientCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    def args_of(operand: Parts) -> tuple[object, ...]:
        codes, scales, row_scales, _, _, row_scale_stride, _ = operand_args(operand)
        return codes, scales, row_scales, row_scale_stride

    experts, n, k = call.out.shape
    g, x = (encoding_of(each.format, target) for each in (call.gradient, call.x))
    args = (*args_of(call.gradient), *args_of(call.x), call.offsets, call.out, call.rows // GROUP_MULTIPLE, n, k)
    constants = (g, x, entry.method or "bf16", GROUP_MULTIPLE, tile.n, tile.m, tile.k)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return [Launch(weight_gradient, experts * ceil_div(n, tile.n) * ceil_div(k, tile.m), args + constants, options)]


@triton.jit
def _values(operand: Operand, step: tl.tensor, STEP: tl.constexpr, E: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """As the matrix instruction takes them. An element times a one-byte scale is exact in bf16."""
    if DOT == "fp8" or DOT == "scaled":
        codes = load_bytes(operand.data, step * STEP, operand.width, STEP, E.bits)
        return codes.to(named_dtype(E.hardware_type), bitcast=True) if DOT == "fp8" else codes
    else:
        values = load_elements(operand.data, step * STEP, operand.width, STEP, E)
        if E.block_scale == "e8m0" or E.block_scale == "e4m3":
            scales = decode_block_scales(load_block_scales(operand, step, STEP, E), E)[:, :, None]
            values = (values.reshape(scales.shape[0], scales.shape[1], E.block_cols) * scales).reshape(values.shape)
        return values.to(named_dtype(DOT))


@triton.jit
def _byte_scales(operand: Operand, step: tl.tensor, STEP: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    scales = load_block_scales(operand, step, STEP, E)
    return scales.to(tl.float8e4nv, bitcast=True) if E.block_scale == "e4m3" else scales


@triton.jit(
    do_not_specialize=["g_row_scale_stride", "x_row_scale_stride", "multiples"],
    do_not_specialize_on_alignment=["offsets"],
)
def weight_gradient(
    g_codes: tl.tensor,
    g_scales: tl.tensor,
    g_row_scales: tl.tensor,
    g_row_scale_stride: tl.tensor,
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    x_row_scales: tl.tensor,
    x_row_scale_stride: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    multiples: tl.tensor,  # the tokens, counted in MULTIPLE so that Triton sees what that divides
    n: tl.tensor,
    k: tl.tensor,
    G: tl.constexpr,
    X: tl.constexpr,
    DOT: tl.constexpr,  # "fp8" or "scaled" for the chip's own instruction, else the type to widen to
    MULTIPLE: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """An expert's tiles follow one another, so its operands come from memory once."""
    across, tiles = tl.cdiv(k, BK), tl.cdiv(n, BN) * tl.cdiv(k, BK)
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    first = tl.maximum(tl.load(offsets + expert - 1, expert > 0, 0) // MULTIPLE, 0)
    last, tokens = tl.minimum(tl.load(offsets + expert) // MULTIPLE, multiples), multiples * MULTIPLE
    rows, cols = tile // across * BN + tl.arange(0, BN), tile % across * BK + tl.arange(0, BK)
    g_rows, x_rows = tl.minimum(rows, n - 1), tl.minimum(cols, k - 1)
    g = operand_rows(g_codes, g_scales, 0, n, g_rows, tokens // 8 * G.bits, tokens // G.block_cols, G)
    x = operand_rows(x_codes, x_scales, 0, k, x_rows, tokens // 8 * X.bits, tokens // X.block_cols, X)
    sums = tl.zeros([BN, BK], tl.float32)
    for step in range(first * (MULTIPLE // STEP), last * (MULTIPLE // STEP)):
        left, right = _values(g, step, STEP, G, DOT), _values(x, step, STEP, X, DOT).T
        if DOT == "scaled":
            G_TYPE: tl.constexpr = G.element
            X_TYPE: tl.constexpr = X.element
            g_bytes, x_bytes = _byte_scales(g, step, STEP, G), _byte_scales(x, step, STEP, X)
            sums = tl.dot_scaled(left, g_bytes, G_TYPE, right, x_bytes, X_TYPE, sums)
        elif G.block_scale == "float32":
            block = step * STEP // G.block_cols
            part = tl.dot(left, right, input_precision="ieee") * tl.load(g.scales + block)[:, None]
            sums += part * tl.load(x.scales + block)[None, :]
        elif DOT == "fp8":  # tensor cores keep too few bits of a running sum, and Triton would fold `+` into it
            sums = tl.fma(tl.dot(left, right), 1.0, sums)
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee")
    if G.has_row_scale:
        sums *= tl.load(g_row_scales + g_rows * g_row_scale_stride)[:, None]
        sums *= tl.load(x_row_scales + x_rows * x_row_scale_stride)[None, :]
    at = (expert.to(tl.int64) * n + rows[:, None]) * k + cols[None, :]
    tl.store(out + at, sums.to(out.dtype.element_ty), (rows[:, None] < n) & (cols[None, :] < k))
