"""From each token's chosen experts to rows sorted by expert, in one launch on any GPU.

Thread block i places choice i, by counting those that sort before it, and counts expert i's offset on the way. Every
block reads all the choices, so this is for few tokens.
"""

import triton
import triton.language as tl

from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.deal import DealCall
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: DealCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    size, choices, out = call.x.shape[1], call.chosen.numel(), call.out
    options = {
        "SIZE": size,
        "PADDED": triton.next_power_of_2(size),
        "EXPERTS": len(out.offsets),
        "TOP_K": call.chosen.shape[1],
        "COUNT": tile.n,
        "OVERLAPS": target.overlaps_launches,
        "num_warps": tile.warps,
    }
    args = (call.x, call.chosen, call.expert_map, choices, out.rows, out.experts, out.offsets, out.slots)
    return [Launch(deal, max(choices, len(out.offsets)), args, options | overlap_options(target))]


@triton.jit
def _own_experts(chosen: tl.tensor, exists: tl.tensor, expert_map: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    experts = tl.load(chosen, exists, -1)
    if expert_map is not None:
        experts = tl.load(expert_map + experts, experts >= 0, -1)
    return tl.where(experts < 0, EXPERTS, experts)


@triton.jit(do_not_specialize=["choices"])
def deal(
    x: tl.tensor,
    chosen: tl.tensor,
    expert_map: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,
    row_experts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    block, at = tl.program_id(0), tl.arange(0, PADDED)
    exists = block < choices
    row = tl.load(x + block // TOP_K * SIZE + at, exists & (at < SIZE))
    expert = _own_experts(chosen + block, exists, expert_map, EXPERTS)

    before, up_to_offset = tl.zeros([COUNT], tl.int32), tl.zeros([COUNT], tl.int32)
    for first in tl.range(0, choices, COUNT, num_stages=1):
        others = first + tl.arange(0, COUNT)
        theirs = _own_experts(chosen + others, others < choices, expert_map, EXPERTS)
        before += ((theirs < expert) | ((theirs == expert) & (others < block))).to(tl.int32)
        up_to_offset += (theirs <= block).to(tl.int32)
    slot = tl.sum(before)
    tl.store(offsets + block, tl.sum(up_to_offset), block < EXPERTS)
    tl.store(row_experts + slot, expert, exists)
    tl.store(slots + block, slot, exists)
    tl.store(rows + slot * SIZE + at, row, exists & (at < SIZE))
