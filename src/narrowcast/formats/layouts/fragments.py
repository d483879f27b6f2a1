"""Fragment order: FP4 or MXFP8 weights arranged so that each GPU thread loads its own tensor-core operand.

The matrix is padded to strips of 64 rows and chunks of 64 columns, and stored as int32:

    codes   [strip, chunk, warp 4, row 8, lane 4, step 4]    one word is one thread's 64x16 wgmma operand
    scales  [strip, chunk, warp 4, row 8, block pair]        one word is two blocks of rows r and r + 8

MXFP8 has the same scales, and twice the words:

    codes   [strip, chunk, block 2, warp 4, row 8, lane 4, eighth 4]    one word is two columns of rows r and r + 8

MXFP4 has a second order, for FP8 activations, with the same scales:

    codes   [strip, chunk, warp 4, row 8, lane 4, block 2, row + 8]    one word is a thread's share of a block

A stack of experts has a leading dimension. The orders are lossless, and live in memory only: nothing outside
this package sees them, so they may change.
"""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.elements import E4M3, E8M0_NAN, FLOAT32_MANTISSA_BITS, decode, decode_e8m0, encode
from narrowcast.formats.packing import split_blocks
from narrowcast.formats.parts import CANONICAL, Layout, Parts
from narrowcast.formats.windows import window_elements

FRAGMENTS = "fragments"
FP8_FRAGMENTS = "fp8 fragments"
_FORMATS = {FRAGMENTS: ("nvfp4", "mxfp4", "mxfp8"), FP8_FRAGMENTS: ("mxfp4",)}
STRIP_ROWS = 64
CHUNK_COLS = 64
_FP4_CHUNK_WORDS = STRIP_ROWS * CHUNK_COLS // 8

# Where each half-word keeps the (mantissa, exponent low, exponent high, sign) bits of its four codes.
# bf16 wants them at 6, 7, 8, 15: one shift and a mask get the first three there, a multiply the fourth.
_BIT_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
_SIGN_NIBBLES = (1, 3, 5, 7, 0, 2, 4, 6)

# An MX block this many binades under its row's largest scale is still exact in fp16, or normal in e4m3.
MAX_MX_SCALE_SPAN = {FRAGMENTS: 24, FP8_FRAGMENTS: 11}
_TOP_MX_SCALE = 254
_E4M3_NAN = 0x7F
_NVFP4_SCALE_GAIN = 128.0

Rows = tuple[Any, ...]  # an expert, if there are any, and a slice of its rows


def holds(parts: Parts, layout: str = FRAGMENTS) -> bool:
    """Whether kernels read this weight exactly in a fragment order. It waits for the device."""
    if parts.format.name not in _FORMATS[layout] or 0 in parts.shape:
        return False
    if parts.format.scale_type == "e4m3":
        return bool(parts.scales.max() < E4M3.sign_bit)
    is_fp8 = parts.format.element.bits == 8
    for rows in _row_groups(parts):
        scales, magnitudes = parts.scales[rows], parts.codes[rows] & (_E4M3_NAN if is_fp8 else 0x77)
        top = scales.amax(-1, keepdim=True)
        largest = split_blocks(magnitudes, parts.format.block_cols * parts.format.element.bits // 8).amax(-1)
        is_too_small = (largest > 0) & (top - scales > MAX_MX_SCALE_SPAN[layout]) & (top != E8M0_NAN)
        if (is_too_small | (largest == _E4M3_NAN)).any():  # the kernels would read that code as a number
            return False
    return True


def from_canonical(parts: Parts, layout: str = FRAGMENTS) -> Parts:
    """Reorder a weight that `holds` accepts.

    NVFP4 scales widen to unsigned e5m3, which has no subnormals to decode. MX scales become
    relative to their row's largest, which takes the place of the global scale.
    """
    *experts, n, k = parts.shape
    grid = (*experts, ceil_div(n, STRIP_ROWS), ceil_div(k, CHUNK_COLS))
    bits = parts.format.element.bits
    pack_words = _pack_e4m3 if bits == 8 else _pack_codes if layout == FRAGMENTS else _pack_for_fp8
    blocks = CHUNK_COLS // parts.format.block_cols
    codes = parts.codes.new_empty((*grid, STRIP_ROWS * CHUNK_COLS * bits // 32), dtype=torch.int32)
    scales = parts.codes.new_empty((*grid, STRIP_ROWS * blocks // 4), dtype=torch.int32)
    top = parts.scales.amax(-1, keepdim=True) if parts.global_scale is None else None
    for rows in _row_groups(parts):
        if top is None:
            widened = (decode(parts.scales[rows], E4M3) * _NVFP4_SCALE_GAIN).half()
            recoded = (widened.view(torch.int16) >> 7).to(torch.uint8)
        else:
            recoded = parts.scales[rows] - top[rows] + _TOP_MX_SCALE
        codes[_strips(rows)] = pack_words(_pad(parts.codes[rows], CHUNK_COLS * bits // 8))
        scales[_strips(rows)] = _pack_scales(_pad(recoded, blocks), blocks)
    global_scale = parts.global_scale if top is None else decode_e8m0(top)
    return parts._replace(codes=codes, scales=scales, global_scale=global_scale, layout=layout)


def to_canonical(parts: Parts) -> Parts:
    format, is_mx = parts.format, not parts.format.has_global_scale
    assert parts.global_scale is not None
    codes = parts.codes.new_empty(format.codes_shape(parts.shape), dtype=torch.uint8)
    scales = parts.codes.new_empty(format.scales_shape(parts.shape), dtype=torch.uint8)
    is_fp8 = format.element.bits == 8
    unpack_words = _unpack_e4m3 if is_fp8 else _unpack_codes if parts.layout == FRAGMENTS else _unpack_for_fp8
    for rows in _row_groups(parts):
        height = rows[-1].stop - rows[-1].start
        codes[rows] = unpack_words(parts.codes[_strips(rows)])[:height, : codes.shape[-1]]
        recoded = _unpack_scales(parts.scales[_strips(rows)])[:height, : scales.shape[-1]]
        if is_mx:
            top = (parts.global_scale[rows].view(torch.int32) >> FLOAT32_MANTISSA_BITS).to(torch.uint8)
            scales[rows] = recoded - _TOP_MX_SCALE + top
        else:
            widened = (recoded.to(torch.int16) << 7).view(torch.float16)
            scales[rows] = encode(widened.float() / _NVFP4_SCALE_GAIN, E4M3)
    return Parts(format, parts.shape, codes, scales, None if is_mx else parts.global_scale, CANONICAL)


LAYOUTS = tuple(
    Layout(name, partial(holds, layout=name), partial(from_canonical, layout=name), to_canonical) for name in _FORMATS
)


def _row_groups(parts: Parts) -> list[Rows]:
    *experts, rows, cols = parts.shape
    # A word holds eight elements, so a group may be that much larger than a float32 window.
    step = STRIP_ROWS * max(1, 8 * window_elements(parts.codes.device) // (STRIP_ROWS * cols))
    spans = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    return list(itertools.product(*map(range, experts), spans))


def _strips(rows: Rows) -> Rows:
    return *rows[:-1], slice(rows[-1].start // STRIP_ROWS, ceil_div(rows[-1].stop, STRIP_ROWS))


def _pad(data: Tensor, bytes_per_chunk: int) -> Tensor:
    return F.pad(data, (0, -data.shape[1] % bytes_per_chunk, 0, -data.shape[0] % STRIP_ROWS))


def _pack_codes(data: Tensor) -> Tensor:
    strips = data.shape[0] // STRIP_ROWS
    # [strip, warp, row + 8, row, chunk, step, column + 8, lane], to the four operand registers first.
    registers = data.reshape(strips, 4, 2, 8, -1, 4, 2, 4).permute(6, 2, 0, 4, 1, 3, 7, 5)
    registers = registers.reshape(4, strips, -1, _FP4_CHUNK_WORDS)
    words = torch.zeros_like(registers[0], dtype=torch.int32)
    for register, places in zip(registers, _BIT_PLACES, strict=True):
        halves = register.int() * 0x1001 & 0x000F000F
        for bit, place in enumerate(places):
            words |= (halves >> bit & 0x00010001) << place
    return words


def _unpack_codes(words: Tensor) -> Tensor:
    strips, chunks, _ = words.shape
    registers = []
    for places in _BIT_PLACES:
        halves = torch.zeros_like(words)
        for bit, place in enumerate(places):
            halves |= (words >> place & 0x00010001) << bit
        registers.append((halves | halves >> 12).to(torch.uint8))
    data = torch.stack(registers).view(2, 2, strips, chunks, 4, 8, 4, 4).permute(2, 4, 1, 5, 3, 7, 0, 6)
    return data.reshape(strips * STRIP_ROWS, -1)


def _pack_e4m3(data: Tensor) -> Tensor:
    """Row r's codes stand where bf16 wants them, and those of row r + 8 four bits to either side of there."""
    strips = data.shape[0] // STRIP_ROWS
    # [strip, warp, row + 8, row, chunk, block, eighth, lane, column + 1], to the two rows first.
    upper, lower = data.reshape(strips, 4, 2, 8, -1, 2, 4, 4, 2).permute(2, 0, 4, 5, 1, 3, 7, 6, 8)
    low_bytes, high_bytes = upper << 4 | lower & 0x0F, upper & 0x80 | upper >> 4 & 7 | lower & 0x70 | lower >> 7 << 3
    return torch.stack((low_bytes, high_bytes), -1).view(strips, -1, STRIP_ROWS * CHUNK_COLS).view(torch.int32)


def _unpack_e4m3(words: Tensor) -> Tensor:
    strips, chunks, _ = words.shape
    low_bytes, high_bytes = words.view(torch.uint8).view(strips, chunks, 2, 4, 8, 4, 4, 2, 2).unbind(-1)
    upper = low_bytes >> 4 | high_bytes & 0x80 | (high_bytes & 7) << 4
    lower = low_bytes & 0x0F | high_bytes & 0x70 | (high_bytes & 8) << 4
    return torch.stack((upper, lower)).permute(1, 4, 0, 5, 2, 3, 7, 6, 8).reshape(strips * STRIP_ROWS, -1)


def _pack_for_fp8(data: Tensor) -> Tensor:
    """Nibble i of a word holds code i's magnitude; the bytes' bits 7 and 3 hold the signs of codes 0-3 and 4-7."""
    strips = data.shape[0] // STRIP_ROWS
    # [strip, warp, row + 8, row, chunk, block, column + 16, lane, pair], to a word's four bytes last.
    pairs = data.reshape(strips, 4, 2, 8, -1, 2, 2, 4, 2).permute(0, 4, 1, 3, 7, 5, 2, 6, 8)
    words = pairs.contiguous().view(strips, -1, 4 * _FP4_CHUNK_WORDS).view(torch.int32)
    return _move_signs(words, range(8), _SIGN_NIBBLES)


def _unpack_for_fp8(words: Tensor) -> Tensor:
    strips, chunks, _ = words.shape
    pairs = _move_signs(words, _SIGN_NIBBLES, range(8)).view(torch.uint8).view(strips, chunks, 4, 8, 4, 2, 2, 2, 2)
    return pairs.permute(0, 2, 6, 3, 1, 5, 7, 4, 8).reshape(strips * STRIP_ROWS, -1)


def _move_signs(words: Tensor, sources: Iterable[int], targets: Iterable[int]) -> Tensor:
    moved = words & 0x77777777
    for source, target in zip(sources, targets, strict=True):
        moved |= (words >> 4 * source + 3 & 1) << 4 * target + 3
    return moved


def _pack_scales(data: Tensor, blocks: int) -> Tensor:
    strips = data.shape[0] // STRIP_ROWS
    # [strip, warp, row + 8, row, chunk, block pair, block]
    ordered = data.reshape(strips, 4, 2, 8, -1, blocks // 2, 2).permute(0, 4, 1, 3, 5, 2, 6)
    return ordered.reshape(strips, -1, STRIP_ROWS * blocks).view(torch.int32)


def _unpack_scales(words: Tensor) -> Tensor:
    strips, chunks, _ = words.shape
    data = words.view(torch.uint8).view(strips, chunks, 4, 8, -1, 2, 2).permute(0, 2, 5, 3, 1, 4, 6)
    return data.reshape(strips * STRIP_ROWS, -1)
