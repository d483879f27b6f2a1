"""The block Hadamard transform on any GPU. It adds as formats/hadamard.py does, whatever the layout."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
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
    tl.store(out + at, rotated(tl.load(x + at, inside, 0.0), SIZE, x.dtype.element_ty), inside)


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _butterfly(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE)
    # Each value's partner: nothing is left of this within a thread, and one shuffle between threads.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.fma(pairs, tl.broadcast(signs, pairs)[0], partners).reshape(x.shape[0], x.shape[1])


@triton.jit
def butterflies(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of float32 [rows, columns]."""
    for stage in tl.static_range(_log2(SIZE)):
        x = _butterfly(x, 1 << stage)
    return x


@triton.jit
def rotated(x: tl.tensor, SIZE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Rounded to `dtype`. A size of 0 leaves x as it is."""
    if SIZE == 0:
        return x
    else:
        return (butterflies(x.to(tl.float32), SIZE) * SIZE**-0.5).to(dtype)
