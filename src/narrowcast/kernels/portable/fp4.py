"""FP4 codes times their block scales, as exact 16-bit values. Each kind of chip has its own cheapest way."""

from pathlib import Path

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda, is_hip_cdna4

from narrowcast.kernels.common.decode import decode_block_scales
from narrowcast.kernels.portable.words import (
    SIGNS,
    amd_call,
    as_16_bits,
    in_turn,
    opaque,
    picked,
    rotated_right,
    scaled_fp16,
    select_bytes,
    spread,
    zipped,
)

# Triton links the file into a kernel that calls a function with that word in its name.
GFX950_LIBRARY = (("gfx950", str(Path(__file__).with_name("gfx950.ll"))),)
# The high byte of each magnitude in fp16, from 1.5 down to 0 and from 6 down to 2. Their low bytes are zero.
_SMALL_FP16, _LARGE_FP16 = tl.constexpr(0x3E_3C_38_00), tl.constexpr(0x46_44_42_40)
_MAGNITUDES = tl.constexpr(0x07070707)
_TWO_EXPONENTS = tl.constexpr(0x00800080)  # their lowest bits, in a pair of bf16 values


@triton.constexpr_function
def fp4_shortfall(block_scale: str, dot: str) -> float:
    """By how much `fp4_values` are too small."""
    return 2.0**8 if block_scale == "e4m3" and dot == "bf16" and cuda_capability_geq(8) else 1.0


@triton.jit
def fp4_values(words: tl.tensor, scale_codes: tl.tensor, FORMAT: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == TYPE and cuda_capability_geq(8):
        return as_16_bits(_by_bf16_multiplies(words, scale_codes, FORMAT), TYPE)
    elif tl.bfloat16 == TYPE and is_hip_cdna4():
        return as_16_bits(_by_converts(words, scale_codes, FORMAT), TYPE)
    else:
        return scaled_fp16(as_16_bits(_in_fp16(words), tl.float16), _scales(scale_codes, FORMAT), TYPE)


@triton.jit
def _scales(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.block_scale != "e4m3":
        return decode_block_scales(codes, FORMAT)
    elif is_hip_cdna4():
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        return _e4m3_scales(codes, 1.0)


@triton.jit
def _e4m3_scales(codes: tl.tensor, GAIN: tl.constexpr) -> tl.tensor:
    """`decode_bits` in fewer instructions. The code of NaN reads as 480, which alone overflows the last product."""
    signed = codes.to(tl.int8, bitcast=True).to(tl.int32)
    scales = (signed << 20 & (0x07F00000 - (1 << 31))).to(tl.float32, bitcast=True) * 2.0**120
    return tl.fma(scales * (2.0**128 / 464), 0.0, scales * GAIN)


@triton.jit
def _high_bytes(magnitudes: tl.tensor) -> tl.tensor:
    small, large = tl.full(magnitudes.shape, _SMALL_FP16, tl.int32), tl.full(magnitudes.shape, _LARGE_FP16, tl.int32)
    return select_bytes(small, large, magnitudes)


@triton.jit
def _in_fp16(words: tl.tensor) -> tl.tensor:
    if is_cuda():
        magnitudes = tl.interleave(words & 0x77777777, (words & 0x77777777) >> 16)
        signs = zipped(words << 4, words) & SIGNS
        return zipped(tl.zeros_like(signs), _high_bytes(magnitudes) | signs)
    elif is_hip_cdna4():
        NAME: tl.constexpr = "gfx950_fp4_in_fp16"
        return in_turn(
            amd_call(NAME, words, 0), amd_call(NAME, words, 1), amd_call(NAME, words, 2), amd_call(NAME, words, 3)
        )
    else:
        even = _high_bytes(words & _MAGNITUDES) | words << 4 & SIGNS
        odd = _high_bytes(words >> 4 & _MAGNITUDES) | words & SIGNS
        return in_turn(
            picked(even, odd, "c0c4"), picked(even, odd, "c1c5"), picked(even, odd, "c2c6"), picked(even, odd, "c3c7")
        )


@triton.jit
def _times(pairs: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Words of two bf16 values, times the upper half of a float32."""
    PTX: tl.constexpr = """{
        .reg .b16 low, high; .reg .b32 both, zeros;
        mov.b32 {low, high}, $2; mov.b32 both, {high, high}; mov.b32 zeros, 0x80008000;
        fma.rn.bf16x2 $0, $1, both, zeros;
    }"""
    return tl.inline_asm_elementwise(PTX, "=r,r,r", [pairs, factors], tl.int32, True, 1)


@triton.jit
def _by_bf16_multiplies(words: tl.tensor, scale_codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From Ampere on. One integer multiply moves a magnitude and its sign to where they read as 2^-126 of the value."""
    even, odd = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
    codes = in_turn(
        picked(even, odd, "0c4c"), picked(even, odd, "1c5c"), picked(even, odd, "2c6c"), picked(even, odd, "3c7c")
    )
    pairs = codes * 0x1040 & (0x81C081C0 - (1 << 32))
    if FORMAT.block_scale == "e4m3":  # these scales have room for most of that
        scales = _e4m3_scales(scale_codes, 2.0**126 / fp4_shortfall("e4m3", "bf16"))
    else:
        pairs = _times(pairs, tl.full(pairs.shape, 2.0**126, tl.float32))
        scales = decode_block_scales(scale_codes, FORMAT)
    return _times(pairs, spread(scales, pairs.shape[1]))


@triton.jit
def _by_converts(words: tl.tensor, scale_codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    NAME: tl.constexpr = "gfx950_fp4_times" if FORMAT.block_scale == "e4m3" else "gfx950_fp4_times_power"
    if FORMAT.block_scale == "e4m3":
        scales = _scales(scale_codes, FORMAT)
    else:
        scales = (scale_codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    scales = spread(scales, words.shape[1])
    return in_turn(
        amd_call(NAME, words, scales, 0),
        amd_call(NAME, words, scales, 1),
        amd_call(NAME, words, scales, 2),
        amd_call(NAME, words, scales, 3),
    )


@triton.jit
def fp4_by_tables(words: tl.tensor, scale_codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """From word order to bf16. AMD has no arithmetic in that, so each block gets a table of its eight magnitudes.

    Doubling adds to the exponent, which is right for the scales that word order holds.
    """
    if FORMAT.block_scale == "e4m3":
        scales = (scale_codes.to(tl.int16) << 7).to(tl.float16, bitcast=True).to(tl.float32)  # 2^-8 of their value
        least, third = opaque(tl.fma(scales, 0.5 * 2**8, 0.0)), opaque(tl.fma(scales, 1.5 * 2**8, 0.0))
        halves = picked(least.to(tl.int32, bitcast=True), third.to(tl.int32, bitcast=True), "2367")
    else:
        halves = scale_codes.to(tl.int32) * _TWO_EXPONENTS + (0x0040_0000 - 0x80)
    wholes = halves + _TWO_EXPONENTS  # from 0.5 and 1.5 times the scale, to 1 and 3 times
    WORDS: tl.constexpr = words.shape[1]
    low = spread(picked(halves, wholes, "c042"), WORDS), spread(picked(halves, wholes, "0642"), WORDS)
    high = spread(picked(halves, wholes, "c153"), WORDS), spread(picked(halves, wholes, "1753") + 0x01010001, WORDS)
    first, second = _looked_up(words, low, high)
    third, fourth = _looked_up(rotated_right(words, 4), low, high)
    return as_16_bits(in_turn(first, second, third, fourth), tl.bfloat16)


@triton.jit
def _looked_up(codes: tl.tensor, low_table: tl.tuple, high_table: tl.tuple) -> tl.tuple:
    """Two pairs of values, from a code in each byte."""
    low = select_bytes(low_table[0], low_table[1], codes & _MAGNITUDES)
    high = select_bytes(high_table[0], high_table[1], codes & _MAGNITUDES) | codes & SIGNS
    return picked(low, high, "0415"), picked(low, high, "2637")
