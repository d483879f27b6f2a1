"""The Hopper matmul for a few rows of x: operands and launch."""

import triton
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.common.encoding import row_scale_args
from narrowcast.kernels.common.epilogue import bias_or_stand_in, epilogue_of
from narrowcast.kernels.common.tiled.arguments import FRAGMENT_GAINS
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.hopper.gemv_kernel import Factors, Shape, hopper_gemv
from narrowcast.targets import Target

_FEW_EXPERTS = 512  # up to here they share one binary
_STEP_OVERHEAD = 4  # a step's addresses and its x take as long as this many rows of the weight


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    def cost(tile: Tile) -> tuple[int, int, int]:
        return _row_tiles(call, tile), tile.m, _rounds(call, target, tile) * (tile.n + _STEP_OVERHEAD)

    return min(entry.tiles_for(call.variant, target), key=cost)


def _row_tiles(call: LinearCall, tile: Tile) -> int:
    return ceil_div(call.rows, tile.m) if call.offsets is None else call.rows


def _rounds(call: LinearCall, target: Target, tile: Tile) -> int:
    """The units of a block. It takes over half of an SM's registers, so each SM gets one."""
    return ceil_div(ceil_div(call.weight.shape[-2], tile.n), max(1, target.processors // _row_tiles(call, tile)))


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    x, weight, out = call.x, call.weight, call.out
    assert isinstance(x, Tensor) and isinstance(out, Tensor)
    (m, out_cols), experts = out.shape, 0 if call.offsets is None else len(call.offsets)
    epilogue = epilogue_of(call, target)
    sides = 1 + epilogue.is_gated
    shape = Shape(
        rows=tile.m,
        cols=tile.n // sides,
        sides=sides,
        scale_words=weight.scales.shape[-1] // 4,
        gain=FRAGMENT_GAINS[weight.format.name],
        experts=experts and max(_FEW_EXPERTS, triton.next_power_of_2(experts)),
    )
    stride = ceil_div(ceil_div(out_cols, shape.cols), _rounds(call, target, tile))
    factors = Factors(*row_scale_args(weight), bias_or_stand_in(call), int(call.bias is not None))
    args = (
        *(x, m, x.shape[1] // 2),
        *(weight.codes, weight.scales, weight.codes.shape[-2], factors, out, out_cols),
        *(call.offsets, experts, stride, shape, epilogue),
    )
    options = {"num_warps": tile.warps, "maxnreg": tile.registers, "launch_pdl": True}
    return [Launch(hopper_gemv, _row_tiles(call, tile) * stride, args, options)]
