"""Device code that turns packed bytes into float32, with integer operations where the chip has no convert."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.kernels.common.encoding import Encoding

NAN_BITS = tl.constexpr(0x7FC00000)


class Operand(NamedTuple):
    """One tile's rows of a plain or quantized matrix."""

    data: tl.tensor  # [rows, 1] pointers
    scales: tl.tensor  # [rows] pointers
    width: tl.tensor  # of a row of data, in its own elements
    blocks: tl.tensor  # scales in a row


@triton.jit
def operand_rows(
    data: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    height: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    FORMAT: tl.constexpr,
) -> Operand:
    """`rows` of one matrix in a stack of matrices that have `height` rows each."""
    matrix = tl.cast(matrix, tl.int64)
    scale_rows = matrix * tl.cdiv(height, FORMAT.block_rows) + rows // FORMAT.block_rows
    return Operand(data + (matrix * height + rows[:, None]) * width, scales + scale_rows * blocks, width, blocks)


@triton.jit
def load_block_scales(operand: Operand, step: tl.tensor, BK: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = BK // FORMAT.block_cols
    at = step * COUNT + tl.arange(0, COUNT)[None, :]
    return tl.load(operand.scales[:, None] + at, mask=at < operand.blocks, other=0)


@triton.constexpr_function
def e4m3_encoding() -> Encoding:
    return Encoding("e4m3", bits=8, mantissa_bits=3, bias=7, specials="fn")


@triton.constexpr_function
def named_dtype(name: str) -> tl.dtype:
    return tl.dtype(name)


@triton.jit
def decode_bits(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The value of the code in the low bits of each int32."""
    # With its sign at the top and its exponent at the bottom of float32's, a code reads as
    # value * 2^(bias - 127), subnormals included.
    MAGNITUDE: tl.constexpr = ((1 << (FORMAT.bits - 1)) - 1) << (23 - FORMAT.mantissa_bits)
    bits = (codes << (32 - FORMAT.bits)) >> (9 + FORMAT.mantissa_bits - FORMAT.bits) & (MAGNITUDE - (1 << 31))
    if FORMAT.specials == "fn":
        bits = tl.where(codes & 0x7F == 0x7F, NAN_BITS, bits)
    elif FORMAT.specials == "ieee":
        bits = tl.where(codes & 0x7C == 0x7C, bits | 0x7F800000, bits)
    elif FORMAT.specials == "fnuz":
        bits = tl.where(codes == 0x80, NAN_BITS, bits)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT.bias)


@triton.jit
def _place_fp4(data: tl.tensor) -> tl.tensor:
    """Each byte's two values times 2^-126: as `decode_bits` places them, but both at once."""
    MASK: tl.constexpr = 0x01C00000 - (1 << 31)
    signed = data.to(tl.int8, bitcast=True).to(tl.int32)
    # Multiplies and left shifts have a pipe of their own.
    return tl.interleave((signed & 0xF) * 0x10400000 & MASK, signed << 18 & MASK).to(tl.float32, bitcast=True)


@triton.jit
def decode_block_scales(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.block_scale == "e8m0":
        codes = scales.to(tl.int32)
        # The top mantissa bit makes 0 the subnormal 2^-127, and 255 NaN.
        bits = codes << 23 | tl.where((codes == 0) | (codes == 255), 1 << 22, 0)
        return bits.to(tl.float32, bitcast=True)
    elif FORMAT.block_scale == "e4m3":
        return decode_bits(scales.to(tl.int32), e4m3_encoding())
    else:
        return scales


@triton.jit
def load_elements(
    row_starts: tl.tensor, first: tl.tensor, row_bytes: tl.tensor, COLS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Unscaled float32 values [rows, COLS] from column `first` on; zero past the row's last byte."""
    if FORMAT.bits == 6:
        at = first // 4 * 3 + 3 * tl.arange(0, COLS // 4)[None, :]
        word = tl.load(row_starts + at, mask=at < row_bytes, other=0).to(tl.int32)
        word |= tl.load(row_starts + at + 1, mask=at < row_bytes, other=0).to(tl.int32) << 8
        word |= tl.load(row_starts + at + 2, mask=at < row_bytes, other=0).to(tl.int32) << 16
        codes = tl.interleave(tl.interleave(word, word >> 12), tl.interleave(word >> 6, word >> 18))
        return decode_bits(codes, FORMAT)
    else:
        data = load_bytes(row_starts, first, row_bytes, COLS, FORMAT.bits)
        if FORMAT.hardware_converts:
            return data.to(named_dtype(FORMAT.hardware_type), bitcast=True).to(tl.float32)
        elif FORMAT.bits == 4:
            return _place_fp4(data) * 2.0**126
        else:
            return decode_bits(data.to(tl.int32), FORMAT)


@triton.jit
def load_scaled_values(
    operand: Operand, row_scales: tl.tensor, step: tl.tensor, BK: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Float32 values with all their scales, in the reference's order of rounding. `row_scales` is [rows] pointers."""
    values = load_elements(operand.data, step * BK, operand.width, BK, FORMAT)
    if FORMAT.block_scale != "none":
        ROWS: tl.constexpr = values.shape[0]
        factors = decode_block_scales(load_block_scales(operand, step, BK, FORMAT), FORMAT)
        if FORMAT.has_row_scale:
            factors *= tl.load(row_scales)[:, None]
        values = (values.reshape(ROWS, BK // FORMAT.block_cols, FORMAT.block_cols) * factors[:, :, None]).reshape(
            ROWS, BK
        )
    elif FORMAT.has_row_scale:
        values *= tl.load(row_scales)[:, None]
    return values


@triton.jit
def load_bytes(
    row_starts: tl.tensor, first: tl.tensor, row_bytes: tl.tensor, COLS: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The bytes of COLS four- or eight-bit codes a row."""
    BYTES: tl.constexpr = COLS * BITS // 8
    at = first // COLS * BYTES + tl.arange(0, BYTES)[None, :]
    return tl.load(row_starts + at, mask=at < row_bytes, other=0)
