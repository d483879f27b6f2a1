"""Any pair of formats on any GPU: tile choice and launch."""

import torch

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.encoding import Encoding, encoding_of, operand_args
from narrowcast.kernels.common.epilogue import bias_or_stand_in, destination_of, epilogue_of
from narrowcast.kernels.common.groups import tile_tables
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.portable.fp4 import GFX950_LIBRARY
from narrowcast.kernels.portable.linear_kernel import Method, Problem, Split, linear
from narrowcast.kernels.portable.widening import decoding_of, reads_words
from narrowcast.targets import Target

# A step must stay inside one float32 scale's block. FP4 weights, which are small, gain from a longer one (4%).
_MOST_STEP = 128
_MOST_ROWS_TO_SPLIT = 64
_WEIGHT_ROWS_AN_SM = 256  # with more, adding the parts costs more than they save
_LEAST_SHARE = 512  # columns


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    """The first tile that covers a group, or else the largest that still gives every processor a block."""
    if call.batch_invariant:  # tiles may use different instructions, which add in different orders
        return entry.tiles[-2]
    m, n = call.rows, call.weight.shape[-2]
    group_rows = m if call.offsets is None else ceil_div(m, len(call.offsets))
    for tile, larger in zip(entry.tiles, entry.tiles[1:], strict=False):
        tiles = ceil_div(m, larger.m) * ceil_div(n, larger.n)
        if group_rows <= tile.m or tiles * _parts(call, larger, tiles, target) < target.processors // 2:
            return tile
    return entry.tiles[-1]


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    x, weight, bias = call.x, call.weight, call.bias
    (m, out_cols), (n, k) = call.out.shape, weight.shape[-2:]
    x_encoding = encoding_of(x.format, target) if isinstance(x, Parts) else Encoding()
    w_encoding = encoding_of(weight.format, target)
    method = _method(call, x_encoding, w_encoding, entry, target, tile)
    table, before, row_tiles = None, [], ceil_div(m, tile.m)
    if call.offsets is not None:
        table, _, cutting = tile_tables(call.offsets, call.out, tile.m, target)
        before, row_tiles = [cutting], len(table) - 1
    tiles, steps = row_tiles * ceil_div(n, tile.n), ceil_div(k, method.step)
    share = ceil_div(steps, _parts(call, tile, tiles, target))
    share += share % 2 if method.takes_two_steps else 0
    parts = ceil_div(steps, share)
    room = (
        weight.codes.new_empty(parts * tiles * tile.m * tile.n * (parts > 1) or 1, dtype=torch.float32)
        if _may_split(call, tile)
        else None
    )
    x_matrix, w_matrix = operand_args(_without_padding(x, k) if isinstance(x, Parts) else x), operand_args(weight)
    w_scales = _in_pairs(w_matrix.scales, w_encoding, method, tile, target)
    operands = (
        x_matrix._replace(data=_in_words(x_matrix.data, method.x_decoding, target), expert_scale_stride=None),
        w_matrix._replace(data=_in_words(w_matrix.data, method.w_decoding, target), scales=w_scales),
        destination_of(call),
        *(bias_or_stand_in(call), int(bias is not None)),
        Problem(table, row_tiles, m, n, k, out_cols),
    )
    constants = (x_encoding, w_encoding, epilogue_of(call, target), method, tile.m, tile.n)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, **_amd_options(method, target)}
    multiplying = Launch(linear, parts * tiles, (*operands, Split(room, tiles, share, 0), *constants), options)
    adding = (
        [Launch(linear, tiles, (*operands, Split(room, tiles, 0, parts), *constants), options)] if parts > 1 else []
    )
    return [*before, multiplying, *adding]


def _method(call: LinearCall, x: Encoding, w: Encoding, entry: Entry, target: Target, tile: Tile) -> Method:
    k, takes_two_steps = call.weight.shape[-1], tile.stages == 1
    dot, pieces = (entry.method, 1) if entry.method else _widened_type(call, target)
    decodings = decoding_of(w, dot, call.layout), decoding_of(x, dot)
    has_float32_blocks, is_x_plain = "float32" in (x.block_scale, w.block_scale), x.element == "plain"
    step = tile.k if w.bits == 4 and is_x_plain and pieces == 1 else min(tile.k, _MOST_STEP)
    # Every piece takes shared memory and registers. So do, in two steps, loose bytes, a second sum and x's codes.
    if pieces > 1:
        step = max(32, step // 4)
    elif takes_two_steps and (k % 32 or "through float32" in decodings):
        step = max(32 if "e8m0" in (x.block_scale, w.block_scale) else 16, step // 4)
    elif takes_two_steps and (has_float32_blocks or not is_x_plain):
        step //= 2
    return Method(
        dot,
        pieces,
        *decodings,
        step,
        has_whole_steps=k % (2 * step if takes_two_steps else step) == 0,
        # FP8 tensor cores keep too few bits of a running sum, and float32 scales are not exact in the operand.
        promotes=has_float32_blocks or (dot == "fp8" and not call.fast_accumulation),
        takes_two_steps=takes_two_steps,
    )


def _amd_options(method: Method, target: Target) -> dict[str, object]:
    if target.has("mfma", "block scales"):
        return {"extern_libs": GFX950_LIBRARY} if "fp4" in (method.w_decoding, method.x_decoding) else {}
    # Two instructions' operands in one read of shared memory, as gfx950 does unasked.
    return {"kpack": 2} if target.has("mfma") and method.takes_two_steps and method.step >= 32 else {}


def _in_words(data: torch.Tensor, decoding: str, target: Target) -> torch.Tensor:
    """As int32, where the kernel decodes whole words and the rows are aligned."""
    return data.view(torch.int32) if reads_words(decoding, target) and data.shape[-1] % 16 == 0 else data


def _in_pairs(scales: torch.Tensor, encoding: Encoding, method: Method, tile: Tile, target: Target) -> torch.Tensor:
    """As uint16, where a lane on AMD has two blocks of a row. It would wait for bytes to take them apart."""
    has_two = encoding.block_cols == 16 and tile.n * method.step >= 32 * tile.warps * target.warp_size
    is_even = scales.shape[-1] % 2 == scales.storage_offset() % 2 == 0
    return scales.view(torch.uint16) if target.has("hip") and has_two and is_even else scales


def _may_split(call: LinearCall, tile: Tile) -> bool:
    return tile.m <= _MOST_ROWS_TO_SPLIT and call.offsets is None and not call.batch_invariant


def _parts(call: LinearCall, tile: Tile, tiles: int, target: Target) -> int:
    """How many blocks share a tile's K."""
    wanted = _WEIGHT_ROWS_AN_SM * target.processors // (tiles * tile.n) if _may_split(call, tile) else 1
    return max(1, min(wanted, call.weight.shape[-1] // _LEAST_SHARE))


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
