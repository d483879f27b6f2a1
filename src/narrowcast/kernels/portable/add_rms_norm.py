"""The experts' weighted sum, the residual add and the RMS norm on any GPU. A thread block holds one token."""

import triton
import triton.language as tl

from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.add_rms_norm import NormCall
from narrowcast.kernels.portable.heads import NormArgs, inverse_rms, norm_args, rounded, weighted
from narrowcast.kernels.portable.overlap import let_next_kernel_start, prefetch, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile

_VALUES_A_THREAD = 8


def plan(call: NormCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    x, size = call.x, call.x.shape[-1]
    padded = triton.next_power_of_2(size)
    norms = (norm_args(call.first, x), norm_args(call.norm, x))
    options = {
        "SIZE": size,
        "PADDED": padded,
        "TOP_K": 0 if call.slots is None else call.slots.shape[1],
        "FIRST": "" if call.first is None else call.first.style,
        "NORM": "" if call.norm is None else call.norm.style,
        "OVERLAPS": target.overlaps_launches,
        "num_warps": min(tile.warps, max(1, padded // (_VALUES_A_THREAD * target.warp_size))),
        "enable_fp_fusion": False,
    }
    args = (x, call.slots, call.weights, call.residual, *norms, call.summed, call.normed)
    return [Launch(add_rms_norm, call.rows, args, options | overlap_options(target))]


@triton.jit
def add_rms_norm(
    x: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    first: NormArgs,
    norm: NormArgs,
    summed: tl.tensor,
    normed: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    FIRST: tl.constexpr,
    NORM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    if FIRST != "":
        prefetch(first.weight, tl.where(token == 0, SIZE, 0), OVERLAPS)
    if NORM != "":
        prefetch(norm.weight, tl.where(token == 0, SIZE, 0), OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    dtype: tl.constexpr = x.dtype.element_ty
    inside, here = at < SIZE, token * SIZE + at
    # Every load is on its way before the first sum over the row.
    if residual is not None:
        added = tl.load(residual + here, inside, 0.0)
    if FIRST != "":
        first_weight = tl.load(first.weight + at, inside, 0.0)
    if NORM != "":
        weight = tl.load(norm.weight + at, inside, 0.0)
    if TOP_K == 0:
        values = tl.load(x + here, inside, 0.0).to(tl.float32)
    else:
        values = tl.zeros([1, PADDED], tl.float32)
        for choice in tl.static_range(TOP_K):
            row = tl.load(x + tl.load(slots + token * TOP_K + choice).to(tl.int64) * SIZE + at, inside, 0.0)
            values += row.to(tl.float32) * tl.load(weights + token * TOP_K + choice).to(tl.float32)
        values = rounded(values, dtype)
    if FIRST != "":
        values = weighted(values * inverse_rms(values, first.eps, SIZE, dtype), first_weight, dtype, FIRST)
    if residual is not None:
        values = rounded(values + added.to(tl.float32), dtype)
    if summed is not None:
        tl.store(summed + here, values, inside)
    if NORM != "":
        values = weighted(values * inverse_rms(values, norm.eps, SIZE, dtype), weight, dtype, NORM)
        tl.store(normed + here, values, inside)
