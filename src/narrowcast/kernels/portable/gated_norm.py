"""A mixer's gated norm on any GPU. A thread block takes as many groups as fill its tile, and at least one."""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.recurrent import GatedNormCall
from narrowcast.kernels.portable.heads import inverse_rms, rounded
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: GatedNormCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    size, padded = call.x.shape[1], triton.next_power_of_2(call.group)
    groups, warps = max(1, tile.k // padded), tile.warps * min(4, max(1, padded // tile.k))
    sizes = (size, call.group, len(call.weight), padded, groups)
    args = (call.x, call.gate, call.weight, call.out, call.gate.stride(0), float(call.eps), *sizes, call.gating)
    options = {"OVERLAPS": target.overlaps_launches, "num_warps": warps} | overlap_options(target)
    return [Launch(gated_norm, call.rows * ceil_div(size // call.group, groups), args, options)]


@triton.jit
def gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    WEIGHTS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    GATING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    dtype: tl.constexpr = out.dtype.element_ty
    TILES: tl.constexpr = (SIZE // GROUP + GROUPS - 1) // GROUPS
    token, inside = (tl.program_id(0) // TILES).to(tl.int64), tl.arange(0, PADDED)[None, :]
    first = (tl.program_id(0) % TILES * GROUPS + tl.arange(0, GROUPS)[:, None]) * GROUP
    at, mask = first + inside, (first < SIZE) & (inside < GROUP)
    values = tl.load(x + token * SIZE + at, mask, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + at, mask, 0.0).to(tl.float32)
    weights = tl.load(weight + first % WEIGHTS + inside, mask, 0.0).to(tl.float32)
    gates = tl.sigmoid(gates) if GATING == "sigmoid" else gates * tl.sigmoid(gates)
    if GATING == "before":
        values *= gates
    values = rounded(weights * rounded(values * inverse_rms(values, eps, GROUP, dtype), dtype), dtype)
    tl.store(out + token * SIZE + at, values if GATING == "before" else values * gates, mask)
