"""From a router's logits to rows sorted by expert, in one launch on any GPU.

A thread block places one token. To know where, it finds every token's experts for itself, so this is for few tokens.
Of equal logits, the first wins.
"""

import triton
import triton.language as tl

from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.routing import RouteCall
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile

BASE = tl.constexpr(1024)  # three counts, each less than this, share a word as its digits


def plan(call: RouteCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    (tokens, size), experts, top_k = call.x.shape, call.logits.shape[1], call.out.slots.shape[1]
    options = {
        "SIZE": size,
        "EXPERTS": experts,
        "TOP_K": top_k,
        "NORMALIZE": call.normalize,
        "COUNT": tile.m,
        "OVERLAPS": target.overlaps_launches,
        "num_warps": tile.warps,
    }
    return [Launch(route, tokens, (call.x, call.logits, *call.out), options | overlap_options(target))]


@triton.constexpr_function
def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _ranks(logits: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> tl.tensor:
    """For logits [tokens, experts]: 1 for each token's best, 2 for the next, and 0 past the TOP_K-th."""
    bits = logits.to(tl.float32).to(tl.int32, bitcast=True)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers that order as the floats do
    if logits.dtype == tl.float32:
        keys, TAKEN = keys.to(tl.int64) << 13, -(1 << 62)
    else:  # the low bits are free, to make every key differ
        keys, TAKEN = keys & -(1 << 13), -(1 << 31)
    keys = tl.where(experts < EXPERTS, keys | (EXPERTS - experts), TAKEN)
    ranks = tl.zeros(keys.shape, tl.int32)
    for rank in tl.static_range(1, TOP_K + 1):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, TAKEN, keys)
    return ranks


@triton.jit
def route(
    x: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    row_experts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    token, tokens = tl.program_id(0), tl.num_programs(0)
    at, experts = tl.arange(0, _padded(SIZE))[None, :], tl.arange(0, _padded(EXPERTS))
    row = tl.load(x + token * SIZE + at, at < SIZE)
    own_logits = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)

    # For each expert: its tokens, those before this one, and its rank with this one.
    tallies = tl.zeros([COUNT, _padded(EXPERTS)], tl.int32)
    for first in tl.range(0, tokens, COUNT, num_stages=1):
        others = first + tl.arange(0, COUNT)[:, None]
        exists = (others < tokens) & (experts[None, :] < EXPERTS)
        ranks = _ranks(
            tl.load(logits + others * EXPERTS + experts[None, :], exists, 0.0), experts[None, :], EXPERTS, TOP_K
        )
        tally = 1 + tl.where(others < token, BASE, 0) + tl.where(others == token, ranks * BASE * BASE, 0)
        tallies += tl.where(exists & (ranks > 0), tally, 0)
    tally = tl.sum(tallies, 0)
    counts, before, choice = tally % BASE, tally // BASE % BASE, tally // BASE // BASE - 1
    ends, is_chosen = tl.cumsum(counts, 0), choice >= 0
    slot = ends - counts + before

    shares = tl.exp(own_logits - tl.max(own_logits))
    # Zero times a share keeps the NaN of an expert that was not chosen.
    shares /= tl.sum(shares * is_chosen.to(tl.float32) if NORMALIZE else shares)
    tl.store(offsets + experts, ends, (experts < EXPERTS) & (token == 0))
    tl.store(row_experts + slot, experts, is_chosen)
    tl.store(slots + token * TOP_K + choice, slot, is_chosen)
    tl.store(weights + token * TOP_K + choice, shares, is_chosen)
    choices = tl.arange(0, _padded(TOP_K))[:, None]
    targets = tl.max(tl.where(choice[None, :] == choices, slot[None, :], 0), 1, keep_dims=True)
    tl.store(rows + targets * SIZE + at, row, (choices < TOP_K) & (at < SIZE))
