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
    (tokens, size), experts, router = call.x.shape, call.logits.shape[1], call.router
    options = {
        "SIZE": size,
        "EXPERTS": experts,
        "TOP_K": router.top_k,
        "NORMALIZE": router.normalize,
        "SIGMOID": router.is_sigmoid,
        "GROUPS": router.groups,
        "KEPT_GROUPS": router.kept_groups,
        "COUNT": tile.m,
        "OVERLAPS": target.overlaps_launches,
        "num_warps": tile.warps,
    }
    return [
        Launch(
            route,
            tokens,
            (call.x, call.logits, call.bias, float(router.scale), *call.out),
            options | overlap_options(target),
        )
    ]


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
def _scores(logits: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    if SIGMOID:
        return tl.sigmoid(logits)
    else:
        shares = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        return shares / tl.sum(shares, 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    ranked: tl.tensor,
    experts: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:
    """Minus infinity for the experts of the other groups. A group's first expert stands for it in their ranking."""
    ranked, totals = ranked.to(tl.float32), tl.full(ranked.shape, float("-inf"), tl.float32)
    for group in tl.static_range(GROUPS):
        own = tl.where(experts // SIZE == group, ranked, float("-inf"))
        total = tl.max(own, 1, keep_dims=True)
        if BY_TWO:
            best = tl.min(tl.where(own == total, experts, GROUPS * SIZE), 1, keep_dims=True)
            total += tl.max(tl.where(experts == best, float("-inf"), own), 1, keep_dims=True)
        totals = tl.where(experts == group * SIZE, total, totals)
    is_kept = (_ranks(totals, experts, GROUPS * SIZE, KEPT) > 0).to(tl.int64)
    kept = tl.sum(is_kept << tl.minimum(experts // SIZE, GROUPS), 1, keep_dims=True)  # a bit for each group
    return tl.where(kept >> tl.minimum(experts // SIZE, GROUPS) & 1 == 1, ranked, float("-inf"))


@triton.jit
def route(
    x: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    row_experts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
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
        ranked = tl.load(logits + others * EXPERTS + experts[None, :], exists, 0.0)
        if SIGMOID or bias is not None:
            ranked = _scores(tl.where(experts[None, :] < EXPERTS, ranked.to(tl.float32), float("-inf")), SIGMOID)
        if bias is not None:
            ranked += tl.load(bias + experts[None, :], experts[None, :] < EXPERTS, 0.0)
        if KEPT_GROUPS < GROUPS:
            ranked = _in_best_groups(ranked, experts[None, :], EXPERTS // GROUPS, GROUPS, KEPT_GROUPS, SIGMOID)
        ranks = _ranks(ranked, experts[None, :], EXPERTS, TOP_K)
        tally = 1 + tl.where(others < token, BASE, 0) + tl.where(others == token, ranks * BASE * BASE, 0)
        tallies += tl.where(exists & (ranks > 0), tally, 0)
    tally = tl.sum(tallies, 0)
    counts, before, choice = tally % BASE, tally // BASE % BASE, tally // BASE // BASE - 1
    ends, is_chosen = tl.cumsum(counts, 0), choice >= 0
    slot = ends - counts + before

    shares = tl.sigmoid(own_logits) if SIGMOID else tl.exp(own_logits - tl.max(own_logits))
    if NORMALIZE or not SIGMOID:  # zero times a share keeps the NaN of an expert that was not chosen
        total = tl.sum(shares * is_chosen.to(tl.float32) if NORMALIZE else shares)
        shares /= tl.where(total < 1e-20, 1e-20, total)
    shares *= scale
    tl.store(offsets + experts, ends, (experts < EXPERTS) & (token == 0))
    tl.store(row_experts + slot, experts, is_chosen)
    tl.store(slots + token * TOP_K + choice, slot, is_chosen)
    tl.store(weights + token * TOP_K + choice, shares, is_chosen)
    choices = tl.arange(0, _padded(TOP_K))[:, None]
    targets = tl.max(tl.where(choice[None, :] == choices, slot[None, :], 0), 1, keep_dims=True)
    tl.store(rows + targets * SIZE + at, row, (choices < TOP_K) & (at < SIZE))
