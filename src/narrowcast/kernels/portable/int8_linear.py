"""The product of two INT8 operands on any GPU whose matrix instructions Triton uses."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.epilogue import activate, bias_or_stand_in, epilogue_of
from narrowcast.kernels.common.groups import read_tile, tile_tables
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.int8_linear import Int8Call
from narrowcast.targets import Target

choose_tile = only_tile
_GROUP = tl.constexpr(8)  # row tiles of x that blocks running together share in L2


def plan(call: Int8Call, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    x, weight, (m, out_cols), (n, k) = call.x, call.weight, call.out.shape, call.weight.shape[-2:]
    assert isinstance(x, Parts)
    table, launches, row_tiles = None, [], ceil_div(m, tile.m)
    if call.offsets is not None:
        table, _, cutting = tile_tables(call.offsets, call.out, tile.m, target)
        launches, row_tiles = [cutting], len(table) - 1
    operands = (x.codes, x.scales, weight.codes, weight.scales, bias_or_stand_in(call), int(call.bias is not None))
    args = (*operands, call.out, table, row_tiles, m, n, k, out_cols, epilogue_of(call, target), *tile[:3])
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return [*launches, Launch(int8_linear, row_tiles * ceil_div(n, tile.n), args, options)]


@triton.jit(do_not_specialize=["has_bias", "row_tiles", "m"], do_not_specialize_on_alignment=["bias"])
def int8_linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    has_bias: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,  # of groups.py, or None
    row_tiles: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,  # a multiple of BK
    out_cols: tl.tensor,
    EPILOGUE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    SIDES: tl.constexpr = 2 if EPILOGUE.is_gated else 1  # gate and up rows alternate in the tile
    COLS: tl.constexpr = BN // SIDES
    group_tiles = _GROUP * tl.cdiv(out_cols, COLS)
    first, within = tl.program_id(0) // group_tiles * _GROUP, tl.program_id(0) % group_tiles
    height = tl.minimum(row_tiles - first, _GROUP)
    row_tile, col = first + within % height, within // height * COLS
    expert, first_row, end_row = 0, row_tile * BM, m
    if table is not None:
        if row_tile >= tl.load(table):
            return
        expert, first_row, end_row = read_tile(table, row_tile)
    rows, place, along = first_row + tl.arange(0, BM), tl.arange(0, BN), tl.arange(0, BK)
    # Rows past the end repeat the last one, so that the loop needs no masks.
    x_rows = tl.minimum(rows, end_row - 1)
    w_rows = expert * n + tl.minimum(col + place // SIDES, out_cols - 1) + place % SIDES * out_cols
    x_at = x + x_rows[:, None].to(tl.int64) * k + along[None, :]
    w_at = w + w_rows[None, :].to(tl.int64) * k + along[:, None]
    sums = tl.zeros([BM, BN], tl.int32)
    for left in range(0, k, BK):
        sums = tl.dot(tl.load(x_at + left), tl.load(w_at + left), sums, out_dtype=tl.int32)

    values = sums.to(tl.float32) * tl.load(w_scales + w_rows)[None, :] * tl.load(x_scales + x_rows)[:, None]
    values += tl.load(bias + w_rows, mask=has_bias != 0, other=0.0).to(tl.float32)[None, :]
    if EPILOGUE.is_gated:
        gate, up = tl.split(values.reshape(BM, COLS, 2))
        values = activate(gate, EPILOGUE) * up
    else:
        values = activate(values, EPILOGUE)
    cols = col + tl.arange(0, COLS)[None, :]
    at = out + rows[:, None].to(tl.int64) * out_cols + cols
    tl.store(at, values.to(out.dtype.element_ty), mask=(rows[:, None] < end_row) & (cols < out_cols))
