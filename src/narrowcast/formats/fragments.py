"""Fragment order: FP4 weights arranged so that each GPU thread loads its own tensor-core operand.

The matrix is padded to strips of 64 rows and chunks of 64 columns, and stored as int32:

    codes   [strip, chunk, warp 4, row 8, lane 4, step 4]    one word is one thread's 64x16 wgmma operand
    scales  [strip, chunk, warp 4, row 8, block pair]        one word is two blocks of rows r and r + 8

The order is lossless, and lives in memory only: nothing outside this package sees it, so it may change.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.elements import E4M3, E8M0_NAN, FLOAT32_MANTISSA_BITS, decode, decode_e8m0, encode
from narrowcast.formats.packing import split_blocks
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.formats.windows import window_elements

FRAGMENTS = "fragments"
STRIP_ROWS = 64
CHUNK_COLS = 64
CHUNK_WORDS = STRIP_ROWS * CHUNK_COLS // 8

# Where each half-word keeps the (mantissa, exponent low, exponent high, sign) bits of its four codes.
# bf16 wants them at 6, 7, 8, 15: one shift and a mask get the first three there, a multiply the fourth.
_BIT_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))

# An MXFP4 block this many binades under its row's largest scale is still exact in fp16.
MAX_MX_SCALE_SPAN = 24
_TOP_MX_SCALE = 254
_NVFP4_SCALE_GAIN = 128.0


def holds(parts: Parts) -> bool:
    """Whether kernels read this weight exactly in fragment order. It waits for the device."""
    if 0 in parts.shape:
        return False
    if parts.format.scale_type == "e4m3":
        return bool(parts.scales.max() < E4M3.sign_bit)
    for rows in _row_groups(parts):
        scales = parts.scales[rows]
        top = scales.amax(-1, keepdim=True)
        non_zero = split_blocks(parts.codes[rows] & 0x77, parts.format.block_cols // 2).amax(-1) > 0
        if (non_zero & (top - scales > MAX_MX_SCALE_SPAN) & (top != E8M0_NAN)).any():
            return False
    return True


def from_canonical(parts: Parts) -> Parts:
    """Reorder a weight that `holds` accepts.

    NVFP4 scales widen to unsigned e5m3, which has no subnormals to decode. MXFP4 scales become
    relative to their row's largest, which takes the place of the global scale.
    """
    strips, chunks = ceil_div(parts.shape[0], STRIP_ROWS), ceil_div(parts.shape[1], CHUNK_COLS)
    blocks = CHUNK_COLS // parts.format.block_cols
    codes = parts.codes.new_empty((strips, chunks, CHUNK_WORDS), dtype=torch.int32)
    scales = parts.codes.new_empty((strips, chunks, STRIP_ROWS * blocks // 4), dtype=torch.int32)
    top = parts.scales.amax(-1, keepdim=True) if parts.global_scale is None else None
    for rows in _row_groups(parts):
        if top is None:
            widened = (decode(parts.scales[rows], E4M3) * _NVFP4_SCALE_GAIN).half()
            recoded = (widened.view(torch.int16) >> 7).to(torch.uint8)
        else:
            recoded = parts.scales[rows] - top[rows] + _TOP_MX_SCALE
        codes[_strips(rows)] = _weave_codes(_pad(parts.codes[rows], CHUNK_COLS // 2))
        scales[_strips(rows)] = _weave_scales(_pad(recoded, blocks), blocks)
    global_scale = parts.global_scale if top is None else decode_e8m0(top)
    return parts._replace(codes=codes, scales=scales, global_scale=global_scale, layout=FRAGMENTS)


def to_canonical(parts: Parts) -> Parts:
    format, is_mx = parts.format, not parts.format.has_global_scale
    assert parts.global_scale is not None
    codes = parts.codes.new_empty(format.codes_shape(parts.shape), dtype=torch.uint8)
    scales = parts.codes.new_empty(format.scales_shape(parts.shape), dtype=torch.uint8)
    for rows in _row_groups(parts):
        height = rows.stop - rows.start
        codes[rows] = _unweave_codes(parts.codes[_strips(rows)])[:height, : codes.shape[1]]
        recoded = _unweave_scales(parts.scales[_strips(rows)])[:height, : scales.shape[1]]
        if is_mx:
            top = (parts.global_scale[rows].view(torch.int32) >> FLOAT32_MANTISSA_BITS).to(torch.uint8)
            scales[rows] = recoded - _TOP_MX_SCALE + top
        else:
            widened = (recoded.to(torch.int16) << 7).view(torch.float16)
            scales[rows] = encode(widened.float() / _NVFP4_SCALE_GAIN, E4M3)
    return Parts(format, parts.shape, codes, scales, None if is_mx else parts.global_scale, CANONICAL)


def _row_groups(parts: Parts) -> list[slice]:
    rows, cols = parts.shape
    # A word holds eight elements, so a group may be that much larger than a float32 window.
    step = STRIP_ROWS * max(1, 8 * window_elements(parts.codes.device) // (STRIP_ROWS * cols))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def _strips(rows: slice) -> slice:
    return slice(rows.start // STRIP_ROWS, ceil_div(rows.stop, STRIP_ROWS))


def _pad(data: Tensor, bytes_per_chunk: int) -> Tensor:
    return F.pad(data, (0, -data.shape[1] % bytes_per_chunk, 0, -data.shape[0] % STRIP_ROWS))


def _weave_codes(data: Tensor) -> Tensor:
    strips = data.shape[0] // STRIP_ROWS
    # [strip, warp, row + 8, row, chunk, step, column + 8, lane], to the four operand registers first.
    registers = data.reshape(strips, 4, 2, 8, -1, 4, 2, 4).permute(6, 2, 0, 4, 1, 3, 7, 5)
    registers = registers.reshape(4, strips, -1, CHUNK_WORDS)
    words = torch.zeros_like(registers[0], dtype=torch.int32)
    for register, places in zip(registers, _BIT_PLACES, strict=True):
        halves = register.int() * 0x1001 & 0x000F000F
        for bit, place in enumerate(places):
            words |= (halves >> bit & 0x00010001) << place
    return words


def _unweave_codes(words: Tensor) -> Tensor:
    strips, chunks, _ = words.shape
    registers = []
    for places in _BIT_PLACES:
        halves = torch.zeros_like(words)
        for bit, place in enumerate(places):
            halves |= (words >> place & 0x00010001) << bit
        registers.append((halves | halves >> 12).to(torch.uint8))
    data = torch.stack(registers).view(2, 2, strips, chunks, 4, 8, 4, 4).permute(2, 4, 1, 5, 3, 7, 0, 6)
    return data.reshape(strips * STRIP_ROWS, -1)


def _weave_scales(data: Tensor, blocks: int) -> Tensor:
    strips = data.shape[0] // STRIP_ROWS
    # [strip, warp, row + 8, row, chunk, block pair, block]
    woven = data.reshape(strips, 4, 2, 8, -1, blocks // 2, 2).permute(0, 4, 1, 3, 5, 2, 6)
    return woven.reshape(strips, -1, STRIP_ROWS * blocks).view(torch.int32)


def _unweave_scales(words: Tensor) -> Tensor:
    strips, chunks, _ = words.shape
    data = words.view(torch.uint8).view(strips, chunks, 4, 8, -1, 2, 2).permute(0, 2, 5, 3, 1, 4, 6)
    return data.reshape(strips * STRIP_ROWS, -1)
