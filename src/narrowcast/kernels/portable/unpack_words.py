"""Undo word order, for kernels that read canonical weights. Its twin is in formats/."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.layouts.word_order import PLACES
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.unpack import UnpackCall
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: UnpackCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    """The tile's k counts words."""
    words, out = call.source.codes.view(torch.uint32), call.out.codes.view(torch.uint32)
    args = (words, out, words.numel() // 4, call.source.format.element.bits, tile.k)
    return [Launch(unpack_words, ceil_div(words.numel(), tile.k), args, {"num_warps": tile.warps})]


def run(call: UnpackCall, entry: Entry, target: Target, tile: Tile, start: Callable[[Launch], None]) -> None:
    start(*plan(call, entry, target, tile))
    if call.source.format.reach == "block":
        call.out.scales.copy_(call.source.scales)


@triton.constexpr_function
def _place(bits: int, bit: int) -> int:
    return PLACES[bits][bit]


@triton.jit(do_not_specialize=["quads"])
def unpack_words(words: tl.tensor, out: tl.tensor, quads: tl.tensor, BITS: tl.constexpr, WORDS: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    inside = at < 4 * quads.to(tl.int64)
    moved, canonical = tl.load(words + at, inside), tl.zeros([WORDS], tl.uint32)
    for bit in tl.static_range(32):
        canonical |= (moved >> _place(BITS, bit) & 1) << bit
    tl.store(out + at, canonical, inside)
