"""Undo a fragment order in one launch, for kernels that read canonical weights. Its twin is in formats/."""

import math

import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.unpack import UnpackCall
from narrowcast.targets import Target


def choose_tile(call: UnpackCall, entry: Entry, target: Target) -> Tile:
    return entry.tiles[0]


def plan(call: UnpackCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    """The tile's k counts bytes."""
    weight, (codes, scales), shape = call.source, call.results, call.source.shape
    sizes = (shape[-2], weight.codes.shape[-2], codes.shape[-1], scales.shape[-1])
    constants = (
        8 * weight.format.element.bits,
        64 // weight.format.block_cols,
        weight.layout == FP8_FRAGMENTS,
        tile.m,
        tile.k,
    )
    args = (weight.codes, weight.scales, weight.global_scale, codes, scales, *sizes, *constants)
    blocks = math.prod(shape[:-2]) * ceil_div(shape[-2], tile.m) * ceil_div(codes.shape[-1], tile.k)
    return [Launch(unpack_fragments, blocks, args, {"num_warps": tile.warps})]


@triton.jit
def _byte_of_16_bit_order(word: tl.tensor, register: tl.tensor) -> tl.tensor:
    bits = tl.where(register == 3, (word >> 7 & 0x00D800D8) * 0x821, word << 3 * register)
    nibbles = bits >> 6 & 0x00070007 | bits >> 12 & 0x00080008
    return nibbles | nibbles >> 12


@triton.jit
def _byte_of_8_bit_order(word: tl.tensor, register: tl.tensor, pair: tl.tensor) -> tl.tensor:
    signs = word >> (16 * pair + 4 - 4 * register)
    return word >> (16 * register + 8 * pair) & 0x77 | signs & 0x08 | signs >> 4 & 0x80


@triton.jit
def _e4m3_code(half: tl.tensor, is_lower: tl.tensor) -> tl.tensor:
    return tl.where(
        is_lower == 0, half >> 4 & 0x7F | half >> 8 & 0x80, half & 0x0F | half >> 8 & 0x70 | half >> 4 & 0x80
    )


@triton.jit
def _place(rows: tl.tensor, chunks: tl.tensor) -> tl.tuple:
    """Each row's first chunk, its four threads' number among a strip's, and whether it is the lower of their rows."""
    return (rows // 64).to(tl.int64) * chunks, rows % 64 // 16 * 8 + rows % 8, rows % 16 // 8


@triton.jit
def canonical_codes(
    words: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    exists: tl.tensor,
    chunks: tl.tensor,
    CHUNK_BYTES: tl.constexpr,
    FOR_FP8: tl.constexpr,
) -> tl.tensor:
    """Bytes `at` of some rows of one matrix, each at the bottom of an int32."""
    first_chunk, quad, is_lower = _place(rows, chunks)
    words += first_chunk * (16 * CHUNK_BYTES) + quad * 16 + at // 32 * 512
    if CHUNK_BYTES == 64:
        word = tl.load(words + (at % 8 // 2 * 4 + at % 32 // 8), exists, 0)
        return _e4m3_code(word >> 16 * (at % 2), is_lower)
    elif FOR_FP8:
        word = tl.load(words + (at % 8 // 2 * 4 + at % 32 // 16 * 2 + is_lower), exists, 0)
        return _byte_of_8_bit_order(word, at % 16 // 8, at % 2)
    else:
        word = tl.load(words + (at % 4 * 4 + at % 32 // 8), exists, 0)
        return _byte_of_16_bit_order(word, at % 8 // 4 * 2 + is_lower)


@triton.jit
def canonical_scales(
    words: tl.tensor,
    tops: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    exists: tl.tensor,
    chunks: tl.tensor,
    CHUNK_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Likewise the codes of their block scales. `tops` points to each row's largest, if they are MX's."""
    first_chunk, quad, is_lower = _place(rows, chunks)
    pair = ((first_chunk + block // CHUNK_BLOCKS) * 32 + quad) * (CHUNK_BLOCKS // 2) + block % CHUNK_BLOCKS // 2
    recoded = tl.load(words + pair, exists, 0) >> (16 * is_lower + 8 * (block % 2)) & 0xFF
    if CHUNK_BLOCKS == 2:
        return recoded - 254 + (tl.load(tops).to(tl.int32, bitcast=True) >> 23) & 0xFF
    else:  # from e5m3, in which e4m3's exponents stand 15 higher
        subnormal = (8 + recoded % 8) >> tl.minimum(16 - recoded // 8, 4)
        return tl.where(recoded >= 0xF8, 0x7F, tl.where(recoded >= 16 * 8, recoded - 15 * 8, subnormal))


@triton.jit(do_not_specialize=["n", "chunks"], do_not_specialize_on_alignment=["tops"])
def unpack_fragments(
    ordered_codes: tl.tensor,
    ordered_scales: tl.tensor,
    tops: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    chunks: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    CHUNK_BYTES: tl.constexpr,  # in a row
    CHUNK_BLOCKS: tl.constexpr,
    FOR_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """A block takes one warp's rows of a strip."""
    band, piece = tl.program_id(0) // tl.cdiv(width, BYTES), tl.program_id(0) % tl.cdiv(width, BYTES)
    matrix, warp = (band // tl.cdiv(n, ROWS)).to(tl.int64), band % tl.cdiv(n, ROWS)
    first_chunk, rows = matrix * tl.cdiv(n, 64) * chunks, warp * ROWS + tl.arange(0, ROWS)[:, None]
    out_rows = matrix * n + rows

    at = piece * BYTES + tl.arange(0, BYTES)[None, :]
    inside, words = (rows < n) & (at < width), ordered_codes + first_chunk * (16 * CHUNK_BYTES)
    data = canonical_codes(words, rows, at, inside, chunks, CHUNK_BYTES, FOR_FP8)
    tl.store(codes + out_rows * width + at, data.to(tl.uint8), mask=inside)

    COUNT: tl.constexpr = BYTES // CHUNK_BYTES * CHUNK_BLOCKS
    block = piece * COUNT + tl.arange(0, COUNT)[None, :]
    exists, words = (rows < n) & (block < blocks), ordered_scales + first_chunk * (16 * CHUNK_BLOCKS)
    own_tops = tops + matrix * n + tl.minimum(rows, n - 1)
    byte = canonical_scales(words, own_tops, rows, block, exists, chunks, CHUNK_BLOCKS)
    tl.store(scales + out_rows * blocks + block, byte.to(tl.uint8), mask=exists)
