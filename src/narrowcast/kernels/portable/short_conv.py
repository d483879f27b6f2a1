"""A mixer's causal convolution on any GPU. A thread block takes some channels of some of one row's tokens."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.recurrent import ConvCall, RecurrenceCall
from narrowcast.kernels.portable.heads import rounded
from narrowcast.kernels.portable.overlap import let_next_kernel_start, prefetch, wait_for_previous_kernel
from narrowcast.targets import Target

_MOST_PARTS = 16  # of a row's tokens. Every row gets as many blocks, also a step beside a long prompt


def choose_tile(call: ConvCall | RecurrenceCall, entry: Entry, target: Target) -> Tile:
    return entry.tiles_for(call.variant, target)[0]


def plan(call: ConvCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    (channels, width), slots = call.weight.shape, call.slots
    parts = min(ceil_div(slots.longest, tile.m), _MOST_PARTS)
    tensors = (call.x, call.weight, call.bias, call.states, call.out, *slots[:4])
    args = (*tensors, call.x.stride(0), parts, channels, width, triton.next_power_of_2(width), tile.m, tile.n)
    options = {"OVERLAPS": target.overlaps_launches, "num_warps": tile.warps, "num_stages": 1} | overlap_options(target)
    return [Launch(short_conv, len(slots.ends) * parts * ceil_div(channels, tile.n), args, options)]


@triton.jit
def tokens_of(row: tl.tensor, ends: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a row's tokens begin, how many it has, and how many of those are real."""
    begin = tl.load(ends + row - 1, row > 0, 0)
    return begin.to(tl.int64), tl.load(ends + row) - begin, tl.load(counts + row)


@triton.jit
def _inputs(
    x: tl.tensor, stride: tl.tensor, state_end: tl.tensor, has_state: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Those before the row's first token are in its state."""
    earlier = tl.load(state_end + at, mask & (at < 0) & has_state, 0.0)
    return tl.where(at < 0, earlier, tl.load(x + at.to(tl.int64) * stride, mask & (at >= 0), 0.0))


@triton.jit(do_not_specialize=["parts"])
def short_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    counts: tl.tensor,
    old_slots: tl.tensor,
    new_slots: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    TILES: tl.constexpr = (CHANNELS + COUNT - 1) // COUNT
    first, part, row = tl.program_id(0) % TILES * COUNT, tl.program_id(0) // TILES % parts, tl.program_id(0) // TILES
    row //= parts
    begin, span, count = tokens_of(row, ends, counts)
    old, new = tl.load(old_slots + row), tl.load(new_slots + row)
    fetched = tl.where(part == 0, tl.minimum(COUNT, CHANNELS - first) * WIDTH, 0)
    prefetch(weight + first * WIDTH, fetched, OVERLAPS)
    prefetch(states + (old * CHANNELS + first) * WIDTH, fetched, OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    channel = first + tl.arange(0, COUNT)[None, :]
    is_channel = channel < CHANNELS
    x += begin * stride + channel
    state_end = states + (old * CHANNELS + channel + 1) * WIDTH
    for start in range(part * TOKENS, span, parts * TOKENS):
        at = start + tl.arange(0, TOKENS)[:, None]
        sums = tl.zeros((TOKENS, COUNT), tl.float32)
        for tap in tl.static_range(WIDTH):
            inputs = _inputs(x, stride, state_end, old != 0, at + (tap + 1 - WIDTH), is_channel & (at < count))
            sums += inputs.to(tl.float32) * tl.load(weight + channel * WIDTH + tap, is_channel, 0.0).to(tl.float32)
        if bias is not None:
            sums += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
        sums = rounded(sums, out.dtype.element_ty)
        activated = tl.where(at < count, sums * tl.sigmoid(sums), 0.0)
        tl.store(out + (begin + at) * CHANNELS + channel, activated, is_channel & (at < span))
    if (part == 0) & (count > 0):
        taps = tl.arange(0, PADDED_WIDTH)[:, None]
        is_kept = is_channel & (taps < WIDTH)
        last = _inputs(x, stride, state_end, old != 0, count - WIDTH + taps, is_kept)
        tl.store(states + (new * CHANNELS + channel) * WIDTH + taps, last, is_kept)
