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
from narrowcast.kernels.portable.widening import reads_words
from narrowcast.targets import Target

# A step must stay inside one float32 scale's block. FP4 weights, which are small, gain from a longer one (4%), and
# on AMD so does the count of instructions for FP8.
_MOST_STEP = 128
_MOST_ROWS_TO_SPLIT = 64
_BLOCKS_AN_SM = 4
_LEAST_SHARE = 512  # columns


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
    dot, pieces = (entry.method, 1) if entry.method else _widened_type(call, target)
    has_float32_blocks = "float32" in (x_encoding.block_scale, w_encoding.block_scale)
    # FP8 tensor cores keep too few bits of a running sum, and float32 scales are not exact in the operand.
    promotes = has_float32_blocks or (dot == "fp8" and not call.fast_accumulation)
    is_amd_fp8 = target.has("hip") and reads_words(w_encoding, target) and not has_float32_blocks
    takes_long_steps = (w_encoding.bits == 4 or is_amd_fp8) and not isinstance(x, Parts) and pieces == 1
    step = tile.k if takes_long_steps else min(tile.k, _MOST_STEP)
    if pieces > 1:
        step = max(32, step // 4)  # every piece takes shared memory and registers
    table, before, row_tiles = None, [], ceil_div(m, tile.m)
    if call.offsets is not None:
        table, _, cutting = tile_tables(call.offsets, call.out, tile.m, target)
        before, row_tiles = [cutting], len(table) - 1
    tiles, steps = row_tiles * ceil_div(n, tile.n), ceil_div(k, step)
    may_split = tile.m <= _MOST_ROWS_TO_SPLIT and table is None and not call.batch_invariant
    share = ceil_div(steps, _parts(tiles, k, target) if may_split else 1)
    parts = ceil_div(steps, share)
    room = (
        weight.codes.new_empty(parts * tiles * tile.m * tile.n * (parts > 1) or 1, dtype=torch.float32)
        if may_split
        else None
    )
    x_data, *x_rest = operand_args(_without_padding(x, k) if isinstance(x, Parts) else x)[:-1]
    w_data, *w_rest = operand_args(weight)
    operands = (
        *(_in_words(x_data, x_encoding, entry, target), *x_rest),
        *(_in_words(w_data, w_encoding, entry, target), *w_rest),
        *destination_args(call).values(),
        *(bias_or_stand_in(call), int(bias is not None), table, row_tiles, m, n, k, out_cols, room, tiles),
    )
    constants = (
        x_encoding,
        w_encoding,
        *epilogue_constants(call, target),
        dot,
        pieces,
        k % step == 0,
        promotes,
        tile.m,
        tile.n,
        step,
    )
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    multiplying = Launch(linear, parts * tiles, (*operands, share, 0, *constants), options)
    adding = [Launch(linear, tiles, (*operands, 0, parts, *constants), options)] if parts > 1 else []
    return [*before, multiplying, *adding]


def _in_words(data: torch.Tensor, encoding: Encoding, entry: Entry, target: Target) -> torch.Tensor:
    """As int32, where the kernel decodes whole words and the rows are aligned."""
    decodes_words = bool(encoding.as_fnuz) if entry.method else reads_words(encoding, target)
    return data.view(torch.int32) if decodes_words and data.shape[-1] % 16 == 0 else data


def _parts(tiles: int, k: int, target: Target) -> int:
    """How many blocks share a tile's K."""
    return max(1, min(_BLOCKS_AN_SM * target.processors // tiles, k // _LEAST_SHARE))


def _widened_type(call: LinearCall, target: Target) -> tuple[str, int]:
    """The type both operands widen to without loss, and how many pieces of it x takes."""
    x_dtype = torch.bfloat16 if isinstance(call.x, Parts) else call.x.dtype
    if x_dtype == torch.float16:
        # MX scales reach far beyond fp16's range, and gfx90a's matrix instruction takes its subnormals for zero.
        needs_range = call.weight.format.scale_type == "e8m0" or (target.has("mfma") and target.fp8 is None)
        return ("bf16", 2) if needs_range else ("fp16", 1)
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
