"""Any pair of formats on any GPU: tile choice and launch."""

import torch

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.encoding import Encoding, encoding_of, operand_args
from narrowcast.kernels.common.epilogue import bias_or_stand_in, destination_args, epilogue_constants
from narrowcast.kernels.common.groups import tile_tables
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.portable.linear_kernel import linear
from narrowcast.targets import Target

_MAX_FLOAT32_SCALE_STEP = 128  # a step must stay inside one block


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    """The first tile that covers a group, or else the largest that still gives every processor a block."""
    if call.batch_invariant:  # tiles may use different instructions, which add in different orders
        return entry.tiles[(len(entry.tiles) - 1) // 2]
    m, n = call.rows, call.weight.shape[-2]
    group_rows = m if call.offsets is None else ceil_div(m, len(call.offsets))
    for tile, larger in zip(entry.tiles, entry.tiles[1:], strict=False):
        starves = ceil_div(m, larger.m) * ceil_div(n, larger.n) < target.processors // 2
        if group_rows <= tile.m or starves:
            return tile
    return entry.tiles[-1]


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    x, weight, bias = call.x, call.weight, call.bias
    (m, out_cols), (n, k) = call.out.shape, weight.shape[-2:]
    x_encoding = encoding_of(x.format, target) if isinstance(x, Parts) else Encoding()
    w_encoding = encoding_of(weight.format, target)
    dot, pieces = (entry.method, 1) if entry.method else _widened_type(call)
    has_float32_blocks = "float32" in (x_encoding.block_scale, w_encoding.block_scale)
    # FP8 tensor cores keep too few bits of a running sum, and float32 scales are not exact in the operand.
    promotes = has_float32_blocks or (dot == "fp8" and not call.fast_accumulation)
    step = min(tile.k, _MAX_FLOAT32_SCALE_STEP) if has_float32_blocks else tile.k
    if pieces > 1:
        step = max(32, step // 4)  # every piece takes shared memory and registers
    table, before, row_tiles = None, [], ceil_div(m, tile.m)
    if call.offsets is not None:
        table, _, cutting = tile_tables(call.offsets, call.out, tile.m, target)
        before, row_tiles = [cutting], len(table) - 1
    args = (
        *operand_args(_without_padding(x, k) if isinstance(x, Parts) else x)[:-1],
        *operand_args(weight),
        *destination_args(call),
        *(bias_or_stand_in(call), int(bias is not None), table, row_tiles, m, n, k, out_cols),
        *(x_encoding, w_encoding, *epilogue_constants(call, target), dot, pieces, promotes, tile.m, tile.n, step),
    )
    blocks = row_tiles * ceil_div(n, tile.n)
    return [*before, Launch(linear, blocks, args, {"num_warps": tile.warps, "num_stages": tile.stages})]


def _widened_type(call: LinearCall) -> tuple[str, int]:
    """The type both operands widen to without loss, and how many pieces of it x takes."""
    x_dtype = torch.bfloat16 if isinstance(call.x, Parts) else call.x.dtype
    if x_dtype == torch.float16:
        # MX scales reach far beyond fp16's range.
        return ("bf16", 2) if call.weight.format.scale_type == "e8m0" else ("fp16", 1)
    return "bf16", 3 if x_dtype == torch.float32 else 1


def _without_padding(x: Parts, k: int) -> Parts:
    """Zero the bits after a row's last code, which `from_parts` takes as they come, so that they add nothing."""
    used_bits = k * x.format.element.bits
    if used_bits == 8 * x.codes.shape[1]:
        return x
    codes = x.codes.clone()
    codes[:, used_bits // 8] &= (1 << used_bits % 8) - 1
    codes[:, used_bits // 8 + 1 :] = 0
    return x._replace(codes=codes)
