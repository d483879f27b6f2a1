"""Dequantize any format on any GPU. Matmuls use it to widen their operands too."""

import triton
import triton.language as tl
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.decode import load_scaled_values, operand_rows
from narrowcast.kernels.common.encoding import encoding_of, operand_args
from narrowcast.kernels.common.indices import block_and_sizes, needs_wide_indices
from narrowcast.kernels.contract.entry import Entry, Tile, least_padded
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.targets import Target


def choose_tile(call: DequantizeCall, entry: Entry, target: Target) -> Tile:
    return least_padded(entry.tiles, call.rows, call.out.shape[-1])


def plan(call: DequantizeCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    source = call.source.as_matrix().map(Tensor.contiguous)
    return [launch(source, call.out.view(source.shape), target, tile, with_row_scales=True)]


def launch(source: Parts, out: Tensor, target: Target, tile: Tile, *, with_row_scales: bool) -> Launch:
    """`out` may have longer rows than `source`."""
    (m, k), encoding = source.shape, encoding_of(source.format, target)
    encoding = encoding._replace(has_row_scale=encoding.has_row_scale and with_row_scales)
    args = (*operand_args(source)[:-1], out, out.shape[1], m, k, encoding, tile.m, tile.k, target.overlaps_launches)
    options = {"WIDE": needs_wide_indices(m, k), "num_warps": tile.warps} | overlap_options(target)
    return Launch(dequantize, ceil_div(m, tile.m) * ceil_div(k, tile.k), args, options)


@triton.jit(do_not_specialize=["m", "row_scale_stride"], do_not_specialize_on_alignment=["row_scales"])
def dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    row_scale_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    OVERLAPS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    block, m, k = block_and_sizes(m, k, WIDE)
    steps = tl.cdiv(k, BK)
    step = block % steps
    rows = block // steps * BM + tl.arange(0, BM)
    inside = tl.minimum(rows, m - 1)
    source = operand_rows(codes, scales, 0, m, inside, width, blocks, FORMAT)
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    values = load_scaled_values(source, row_scales + inside * row_scale_stride, step, BK, FORMAT)
    cols = step * BK + tl.arange(0, BK)[None, :]
    at = rows[:, None].to(tl.int64) * out_stride + cols
    tl.store(out + at, values.to(out.dtype.element_ty), mask=(rows[:, None] < m) & (cols < k))
