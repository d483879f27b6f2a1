"""The block Hadamard transform by itself, on any GPU."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.common.hadamard import rotated
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.hadamard import HadamardCall
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: HadamardCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    blocks, size = call.x.shape
    span = max(tile.k, size)
    args = (call.x, call.out, blocks, size, span, target.overlaps_launches)
    options = {"num_warps": tile.warps} | overlap_options(target)
    return [Launch(hadamard, ceil_div(blocks * size, span), args, options)]


@triton.jit(do_not_specialize=["blocks"])
def hadamard(
    x: tl.tensor, out: tl.tensor, blocks: tl.int64, SIZE: tl.constexpr, SPAN: tl.constexpr, OVERLAPS: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)[None, :]
    inside = at < blocks * SIZE
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    tl.store(out + at, rotated(tl.load(x + at, inside, 0.0), SIZE), inside)
