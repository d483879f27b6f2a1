"""Each group's gradient times its expert's packed weight, on any GPU."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.common.decode import load_scaled_values, operand_rows
from narrowcast.kernels.common.encoding import encoding_of, operand_args
from narrowcast.kernels.common.groups import read_tile, tile_tables
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.targets import Target


def choose_tile(call: InputGradientCall, entry: Entry, target: Target) -> Tile:
    return entry.tiles[0]


def plan(call: InputGradientCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    assert call.offsets is not None  # on a GPU, cuBLAS takes the gradient of one matrix
    _, n, k = call.weight.shape
    table, _, cutting = tile_tables(call.offsets, call.out, tile.m, target)
    step = tile.n * 2 // call.gradient.element_size()
    args = (call.gradient, *operand_args(call.weight), table, call.out, n, k)
    constants = (encoding_of(call.weight.format, target), tile.m, step, tile.k)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return [cutting, Launch(input_gradient, (len(table) - 1) * ceil_div(k, tile.k), args + constants, options)]


@triton.jit(
    do_not_specialize=["row_scale_stride", "expert_scale_stride"], do_not_specialize_on_alignment=["row_scales"]
)
def input_gradient(
    gradient: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    row_scale_stride: tl.tensor,
    expert_scale_stride: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    W: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Scales vary along this sum, so each weight is rounded to the gradient's type, as `dequantize` would."""
    row_tile, col_tile = tl.program_id(0) // tl.cdiv(k, BK), tl.program_id(0) % tl.cdiv(k, BK)
    if row_tile >= tl.load(table):
        return
    expert, first_row, end_row = read_tile(table, row_tile)
    rows = (first_row + tl.arange(0, BM)[:, None]).to(tl.int64)
    acc = tl.zeros([BM, BK], tl.float32)
    for step in range(tl.cdiv(n, BN)):
        summed = step * BN + tl.arange(0, BN)
        w_rows = tl.minimum(summed, n - 1)
        w = operand_rows(codes, scales, expert, n, w_rows, width, blocks, W)
        w_row_scales = row_scales + expert * expert_scale_stride + w_rows * row_scale_stride
        values = load_scaled_values(w, w_row_scales, col_tile, BK, W).to(out.dtype.element_ty)
        piece = tl.load(gradient + rows * n + summed[None, :], (rows < end_row) & (summed[None, :] < n), other=0.0)
        acc = tl.dot(piece, values, acc, input_precision="ieee")
    cols = col_tile * BK + tl.arange(0, BK)[None, :]
    tl.store(out + rows * k + cols, acc.to(out.dtype.element_ty), mask=(rows < end_row) & (cols < k))
