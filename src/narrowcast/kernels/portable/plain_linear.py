"""A router's logits for a few tokens on any GPU. A thread block makes one logit."""

import triton
import triton.language as tl

from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.plain_linear import PlainCall
from narrowcast.kernels.portable.overlap import let_next_kernel_start, prefetch, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: PlainCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    experts, size = call.weight.shape
    args = (call.x, call.weight, call.bias, call.out, experts, size, triton.next_power_of_2(size))
    options = {"OVERLAPS": target.overlaps_launches, "num_warps": tile.warps} | overlap_options(target)
    return [Launch(plain_linear, call.out.numel(), args, options)]


@triton.jit
def plain_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    token, expert, at = tl.program_id(0) // EXPERTS, tl.program_id(0) % EXPERTS, tl.arange(0, PADDED)
    prefetch(weight + expert * SIZE, tl.where(token == 0, SIZE, 0), OVERLAPS)
    if bias is not None:
        prefetch(bias, tl.where(tl.program_id(0) == 0, EXPERTS, 0), OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    logit = 0.0 if bias is None else tl.load(bias + expert).to(tl.float32)
    inputs = tl.load(x + token * SIZE + at, at < SIZE, 0.0).to(tl.float32)
    logit += tl.sum(inputs * tl.load(weight + expert * SIZE + at, at < SIZE, 0.0).to(tl.float32))
    tl.store(out + tl.program_id(0), logit)
