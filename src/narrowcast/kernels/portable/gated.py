"""Gated activations on any GPU, rounded after each step as eager PyTorch rounds them."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.gated import GateCall
from narrowcast.kernels.portable.heads import rounded
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: GateCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    size = call.out.shape[-1]
    args = (call.gate_up, call.out, float(call.alpha), float(call.limit), size, call.kind, tile.k)
    options = {"OVERLAPS": target.overlaps_launches, "num_warps": tile.warps} | overlap_options(target)
    return [Launch(gated, call.out.numel() // size * ceil_div(size, tile.k), args, options)]


@triton.jit
def gated(
    gate_up: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
    COUNT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    dtype: tl.constexpr = out.dtype.element_ty
    TILES: tl.constexpr = (SIZE + COUNT - 1) // COUNT
    row, first = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * COUNT
    start, at = gate_up + row * (2 * SIZE), first + tl.arange(0, COUNT)
    if KIND == "clamped":
        both = 2 * first + tl.arange(0, 2 * COUNT)
        gate, up = tl.split(tl.load(start + both, both < 2 * SIZE, 0.0).to(tl.float32).reshape(COUNT, 2))
        gate = rounded(tl.where(gate > limit, limit, gate), dtype)  # `where` keeps NaN
        up = rounded(tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)), dtype)
        gate *= rounded(tl.sigmoid(rounded(gate * alpha, dtype)), dtype)
        up = rounded(up + 1.0, dtype)
    else:
        gate = tl.load(start + at, at < SIZE, 0.0).to(tl.float32)
        up = tl.load(start + SIZE + at, at < SIZE, 0.0).to(tl.float32)
        if KIND == "silu":
            gate *= tl.sigmoid(gate)
        else:
            tanh = 2.0 * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) - 1.0
            gate *= 0.5 * (1.0 + tanh)
    tl.store(out + row * SIZE + at, rounded(gate, dtype) * up, at < SIZE)
