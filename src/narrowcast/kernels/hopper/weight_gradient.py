"""The gradient of each expert's weight from FP8 operands, which TMA loads.

An expert has about a thousand tokens, so a tile's start and end weigh as much as its loop. Blocks are therefore one
warpgroup each, and two or three share a processor: one multiplies while another loads, adds or stores.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.weight_gradient import GROUP_MULTIPLE, WeightGradientCall
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: WeightGradientCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    def args_of(operand: Parts, rows: int) -> tuple[object, ...]:
        codes = operand.codes.view(operand.format.element.dtype or operand.codes.dtype)
        scales_a_row = 0 if operand.scales.numel() == 1 else operand.scales.shape[-1]
        return TensorDescriptor.from_tensor(codes, [rows, GROUP_MULTIPLE]), operand.scales, scales_a_row

    experts, n, k = call.out.shape
    out, has_blocks = TensorDescriptor.from_tensor(call.out, [1, tile.n, tile.m]), call.x.format.reach == "block"
    args = (*args_of(call.gradient, tile.n), *args_of(call.x, tile.m), call.offsets, out, call.rows, n, k, has_blocks)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return [Launch(hopper_weight_gradient, experts * ceil_div(n, tile.n) * ceil_div(k, tile.m), args, options)]


@triton.jit(
    do_not_specialize=["g_scale_stride", "x_scale_stride", "tokens", "n", "k"],
    do_not_specialize_on_alignment=["offsets"],
)
def hopper_weight_gradient(
    g: tl.tensor_descriptor,
    g_scales: tl.tensor,
    g_scale_stride: tl.tensor,
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    x_scale_stride: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor_descriptor,
    tokens: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    HAS_BLOCKS: tl.constexpr,  # a scale for each row and step; else for each row, or one for all
) -> None:
    """An expert's tiles follow one another, so its operands come from memory once."""
    BN: tl.constexpr = g.block_shape[0]
    BK: tl.constexpr = x.block_shape[0]
    STEP: tl.constexpr = g.block_shape[1]
    across, tiles = tl.cdiv(k, BK), tl.cdiv(n, BN) * tl.cdiv(k, BK)
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    first = tl.maximum(tl.load(offsets + expert - 1, expert > 0, 0), 0) // STEP
    last = tl.minimum(tl.load(offsets + expert), tokens) // STEP
    top, left = tile // across * BN, tile % across * BK
    g_scales += tl.minimum(top + tl.arange(0, BN), n - 1).to(tl.int64) * g_scale_stride
    x_scales += tl.minimum(left + tl.arange(0, BK), k - 1).to(tl.int64) * x_scale_stride
    sums = tl.zeros([BN, BK], tl.float32)
    for step in range(first, last):
        g_codes, x_codes = g.load([top, step * STEP]), x.load([left, step * STEP]).T
        if HAS_BLOCKS:
            sums += tl.dot(g_codes, x_codes) * tl.load(g_scales + step)[:, None] * tl.load(x_scales + step)[None, :]
        else:  # tensor cores keep too few bits of a running sum, so each step's is added in float32
            sums = tl.dot(g_codes, x_codes, sums, max_num_imprecise_acc=STEP)
    if not HAS_BLOCKS:
        sums = sums * tl.load(g_scales)[:, None] * tl.load(x_scales)[None, :]
    out.store([expert, top, left], sums.to(out.dtype)[None, :, :])
