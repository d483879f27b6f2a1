"""Each head times its own rows of a weight that stays as it is stored, on any GPU.

A thread block decodes all that a few of one head's outputs need, while the previous kernel runs, and then takes some
tokens through that.
"""

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.kernels.common.decode import decode_bits, decode_block_scales, load_scaled_values, operand_rows
from narrowcast.kernels.common.encoding import Encoding, encoding_of, operand_args
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.head_linear import HeadCall
from narrowcast.kernels.portable.overlap import let_next_kernel_start, wait_for_previous_kernel
from narrowcast.kernels.portable.unpack import canonical_codes, canonical_scales
from narrowcast.targets import Target

choose_tile = only_tile

_TOKENS_A_BLOCK = 64


def plan(call: HeadCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    """The tile's n counts outputs. For keys those are columns, and it is raised to whole blocks of the format."""
    x, weight, variant, is_keys = call.x, call.weight, call.variant, call.role == "keys"
    encoding = encoding_of(weight.format, target) if isinstance(weight, Parts) else Encoding()
    codes, scales, row_scales, *_, row_scale_stride, _ = operand_args(weight)
    summed = max(triton.next_power_of_2(x.shape[2]), 16 if is_keys else 128)
    piece, width, blocks = max(tile.n, encoding.block_cols if is_keys else 1), weight.shape[1], 0
    if isinstance(weight, Parts):
        width, blocks = weight.format.codes_shape(weight.shape)[1], ceil_div(variant.rank, encoding.block_cols)
    options = {
        "WEIGHT": encoding,
        "ORDERED": call.layout != CANONICAL,
        "FOR_FP8": call.layout == FP8_FRAGMENTS,
        "IS_KEYS": is_keys,
        "KEY_ROWS": variant.key_rows,
        "VALUE_ROWS": variant.value_rows,
        "RANK": variant.rank,
        "WIDTH": width,
        "BLOCKS": blocks,
        "ROWS": summed if is_keys else piece,
        "COLS": piece if is_keys else summed,
        "STEP": tile.m,
        "TOKENS": _TOKENS_A_BLOCK,
        "OVERLAPS": target.overlaps_launches,
        "num_warps": tile.warps,
    }
    args = (x, codes, scales, row_scales, call.out, *x.stride()[:2], row_scale_stride, len(x), variant.heads)
    count = ceil_div(len(x), _TOKENS_A_BLOCK) * variant.heads * ceil_div(call.out.shape[2], piece)
    return [Launch(head_linear, count, args, options | overlap_options(target))]


@triton.jit
def _load_ordered(
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    row_scale_stride: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    step: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RANK: tl.constexpr,
    WEIGHT: tl.constexpr,
    FOR_FP8: tl.constexpr,
) -> tl.tensor:
    """As `load_scaled_values`, from a fragment order. Rows past `last` repeat it.

    Flat loads leave the compiler no order to choose, and give each thread whole blocks with their scales.
    """
    CHUNKS: tl.constexpr = (RANK + 63) // 64
    BYTES: tl.constexpr = WEIGHT.block_cols * WEIGHT.bits // 8
    COUNT: tl.constexpr = COLS // WEIGHT.block_cols
    BLOCKS: tl.constexpr = ROWS * COUNT
    at = tl.arange(0, BYTES * BLOCKS)
    rows, block = tl.minimum(first + at // COUNT % ROWS, last), step * COUNT + at % COUNT
    is_stored = block < CHUNKS * 64 // WEIGHT.block_cols
    data = canonical_codes(codes, rows, block * BYTES + at // BLOCKS, is_stored, CHUNKS, 8 * WEIGHT.bits, FOR_FP8)
    data = data.reshape(BYTES, BLOCKS).T
    values = decode_bits(tl.interleave(data, data >> 4) if WEIGHT.bits == 4 else data & 0xFF, WEIGHT)

    at = tl.arange(0, BLOCKS)
    rows, block = tl.minimum(first + at // COUNT, last), step * COUNT + at % COUNT
    exists, tops = block * WEIGHT.block_cols < RANK, row_scales + rows * row_scale_stride
    scale_codes = canonical_scales(scales, tops, rows, block, exists, CHUNKS, 64 // WEIGHT.block_cols)
    factors = decode_block_scales(tl.where(exists, scale_codes, 0), WEIGHT)
    if WEIGHT.has_row_scale:
        factors *= tl.load(tops)
    return (values * factors[:, None]).reshape(ROWS, COLS)


@triton.jit(do_not_specialize=["row_scale_stride", "tokens", "heads"], do_not_specialize_on_alignment=["row_scales"])
def head_linear(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    row_scale_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    WEIGHT: tl.constexpr,
    ORDERED: tl.constexpr,
    FOR_FP8: tl.constexpr,
    IS_KEYS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    VALUE_ROWS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,  # of a canonical row, in bytes, and in scales
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,  # of the weight, in a block
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    INPUTS: tl.constexpr = KEY_ROWS if IS_KEYS else RANK
    OUTPUTS: tl.constexpr = RANK if IS_KEYS else VALUE_ROWS
    PIECE: tl.constexpr = COLS if IS_KEYS else ROWS
    pieces = tl.cdiv(OUTPUTS, PIECE)
    piece, head = tl.program_id(0) % pieces, tl.program_id(0) // pieces % heads
    outputs = piece * PIECE + tl.arange(0, PIECE)
    top = head * (KEY_ROWS + VALUE_ROWS)
    if IS_KEYS:
        last, step = top + KEY_ROWS - 1, piece
    else:
        top, last, step = top + KEY_ROWS + piece * PIECE, top + KEY_ROWS + VALUE_ROWS - 1, 0
    rows = tl.minimum(top + tl.arange(0, ROWS), last)
    if WEIGHT.element == "plain":
        cols = step * COLS + tl.arange(0, COLS)[None, :]
        weight = tl.load(codes + rows[:, None] * RANK + cols, cols < RANK, 0.0)
    elif ORDERED:
        weight = _load_ordered(
            codes, scales, row_scales, row_scale_stride, top, last, step, ROWS, COLS, RANK, WEIGHT, FOR_FP8
        )
    else:
        operand = operand_rows(codes, scales, 0, 0, rows, WIDTH, BLOCKS, WEIGHT)
        weight = load_scaled_values(operand, row_scales + rows * row_scale_stride, step, COLS, WEIGHT)
    weight = weight.to(out.dtype.element_ty)
    if not IS_KEYS:
        weight = weight.T
    wait_for_previous_kernel(OVERLAPS)
    begin, inputs = tl.program_id(0) // (pieces * heads) * TOKENS, tl.arange(0, weight.shape[0])[None, :]
    for first in tl.range(begin, tl.minimum(begin + TOKENS, tokens), STEP, num_stages=1):
        token = (first + tl.arange(0, STEP)[:, None]).to(tl.int64)
        starts = x + token * token_stride + head.to(tl.int64) * head_stride
        given = tl.load(starts + inputs, (token < tokens) & (inputs < INPUTS), 0.0)
        product, is_wanted = tl.dot(given, weight, input_precision="ieee"), outputs[None, :] < OUTPUTS
        tl.store(out + (token * heads + head) * OUTPUTS + outputs[None, :], product, (token < tokens) & is_wanted)
