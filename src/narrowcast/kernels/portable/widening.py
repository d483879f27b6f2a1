"""The portable matmul's operands, from codes to exact 16-bit values, a 32-bit word of codes at a time."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip, is_hip_cdna4

from narrowcast.formats.layouts.word_order import WORD_ORDER
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.common.decode import Operand, decode_block_scales, load_bytes, load_elements, named_dtype
from narrowcast.kernels.common.encoding import Encoding
from narrowcast.kernels.portable.fp4 import fp4_by_tables, fp4_shortfall, fp4_values
from narrowcast.kernels.portable.words import (
    SIGNS,
    as_8_bits,
    as_16_bits,
    mirrored,
    opaque,
    rotated_right,
    scaled_fp16,
    spread,
    zipped,
)
from narrowcast.targets import Target

_HALVED = "fp8e4b8"  # where the chip has this FNUZ type, e4m3 is widened as that
_ONES = tl.constexpr(0x01010101)
_FP16_NAN = tl.constexpr(0x7E)  # its high byte
_FNUZ_NAN = tl.constexpr(0x80)


class Codes(NamedTuple):
    """One step of an operand, as it was loaded."""

    data: tl.tensor
    scales: tl.tensor


def decoding_of(encoding: Encoding, dot: str, layout: str = CANONICAL) -> str:
    """How an operand gets to the type that is multiplied."""
    if encoding.element == "plain":
        return "plain"
    if (encoding.as_fnuz and dot == "fp8") or encoding.as_fnuz == _HALVED:
        return "fnuz"
    if dot in ("fp8", "scaled"):
        return "native"
    if layout == WORD_ORDER:
        return "fp4 by tables" if encoding.bits == 4 else "placed for fp16"
    if encoding.bits == 4:
        return "fp4"
    if encoding.hardware_converts:
        return "convert"
    return "through fp16" if encoding.bits == 8 and encoding.specials != "fnuz" else "through float32"


def reads_words(decoding: str, target: Target) -> bool:
    """Whether `load_data` can take such an operand's codes as int32."""
    return target.has("hip") if decoding == "convert" else decoding not in ("plain", "native", "through float32")


@triton.constexpr_function
def shortfall(decoding: str, block_scale: str, dot: str) -> float:
    """By how much an operand's values are too small."""
    return 2.0 if decoding == "fnuz" else fp4_shortfall(block_scale, dot) if decoding == "fp4" else 1.0


@triton.jit
def load_data(operand: Operand, BK: tl.constexpr, FORMAT: tl.constexpr, DECODING: tl.constexpr) -> tl.tensor:
    """Words where they are decoded whole. An operand with aligned rows already points to those."""
    if DECODING == "plain" or operand.data.dtype.element_ty == tl.int32:
        at = tl.arange(0, BK if DECODING == "plain" else BK * FORMAT.bits // 32)[None, :]
        return tl.load(operand.data + at, at < operand.width, 0)
    elif DECODING == "through float32":
        return load_elements(operand.data, 0, operand.width, BK, FORMAT)
    else:
        data = load_bytes(operand.data, 0, operand.width, BK, FORMAT.bits)
        if DECODING != "native" and DECODING != "convert":
            even, odd = tl.split(data.to(tl.int32).reshape(data.shape[0], data.shape[1] // 4, 2, 2))
            low, high = tl.split(even | odd << 8)
            data = low | high << 16
        return data


@triton.jit
def _with_nan(words: tl.tensor, magnitudes: tl.tensor, FORMAT: tl.constexpr, NAN: tl.constexpr) -> tl.tensor:
    """Put a NaN in each four words whose OCP FP8 codes are not all finite. Wherever it is, it spoils the same sums."""
    overflows = magnitudes + _ONES * (1 if FORMAT.specials == "fn" else 4)
    even, odd = tl.split(overflows.reshape(words.shape[0], words.shape[1] // 4, 2, 2))
    first, second = tl.split(even | odd)
    is_replaced = ((first | second) & SIGNS != 0)[:, :, None] & (tl.arange(0, 4) == 0)
    return tl.where(is_replaced, NAN, words.reshape(is_replaced.shape)).reshape(words.shape)


@triton.jit
def fnuz_words(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """OCP FP8 codes as FNUZ ones of half their value, as in formats/fnuz.py. -0 would be NaN there."""
    magnitudes = opaque(words & ~SIGNS)
    return _with_nan((magnitudes + ~SIGNS) & words | magnitudes, magnitudes, FORMAT, _FNUZ_NAN)


@triton.jit
def as_fp8(data: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In the chip's own type."""
    if FORMAT.as_fnuz != "":
        return as_8_bits(fnuz_words(data, FORMAT), named_dtype(FORMAT.as_fnuz))
    elif data.dtype == tl.int32:
        return as_8_bits(data, named_dtype(FORMAT.hardware_type))
    else:
        return data.to(named_dtype(FORMAT.hardware_type), bitcast=True)


@triton.jit
def _fp8_in_fp16(words: tl.tensor, FORMAT: tl.constexpr, IN_WORD_ORDER: tl.constexpr) -> tl.tensor:
    """e5m2 is the high byte of an fp16. e4m3 lies one bit lower, where it reads as 2^-8 of its value."""
    if FORMAT.element == "e5m2":
        return as_16_bits(zipped(tl.zeros_like(words), words), tl.float16)
    elif IN_WORD_ORDER:
        PLACES: tl.constexpr = 0xBF80BF80 - (1 << 32)
        return as_16_bits(opaque(tl.interleave(words, rotated_right(mirrored(words), 2)) & PLACES), tl.float16)
    else:
        high = _with_nan(words & SIGNS | words >> 1 & 0x3F3F3F3F, words & ~SIGNS, FORMAT, _FP16_NAN)
        return as_16_bits(zipped(words << 7 & SIGNS, high), tl.float16)


@triton.jit
def _narrowed(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Of values that the type holds exactly. Most AMD chips round to bf16 in software, with five instructions."""
    if tl.bfloat16 == TYPE:
        return (values.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(TYPE, bitcast=True)
    else:
        return values.to(tl.float32).to(TYPE)


@triton.jit
def _decoded(codes: Codes, FORMAT: tl.constexpr, DECODING: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    scales = codes.scales
    if scales.dtype == tl.uint16:
        scales = tl.interleave(scales, scales >> 8).to(tl.uint8)
    if DECODING == "fp4":
        return fp4_values(codes.data, scales, FORMAT, TYPE)
    elif DECODING == "fp4 by tables":
        return fp4_by_tables(codes.data, scales, FORMAT)
    elif DECODING == "through fp16" or DECODING == "placed for fp16":
        GAIN: tl.constexpr = 2.0**8 if FORMAT.element == "e4m3" else 1.0
        values = _fp8_in_fp16(codes.data, FORMAT, DECODING == "placed for fp16")
        if FORMAT.block_scale == "e8m0":  # these scales times the gain might overflow
            return _narrowed(values * GAIN * spread(decode_block_scales(scales, FORMAT), values.shape[1]), TYPE)
        else:
            return scaled_fp16(values, tl.full([values.shape[0], 1], GAIN, tl.float32), TYPE)
    else:
        values = codes.data if DECODING == "through float32" else as_fp8(codes.data, FORMAT)
        if FORMAT.block_scale == "e8m0":
            return _narrowed(values.to(tl.float32) * spread(decode_block_scales(scales, FORMAT), values.shape[1]), TYPE)
        elif is_hip_cdna4() and DECODING == "convert":  # straight to 16 bits
            return values.to(TYPE)
        else:
            return _narrowed(values, TYPE)


@triton.jit
def widened(codes: Codes, FORMAT: tl.constexpr, DECODING: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Elements times their one-byte block scales. Those products are exact in bf16, and NVFP4's in fp16."""
    values = codes.data if DECODING == "plain" else _decoded(codes, FORMAT, DECODING, TYPE)
    if is_hip() and DECODING != "plain":
        # No instruction. Without a side effect, Triton would decode behind shared memory, and so in every wave.
        values = tl.inline_asm_elementwise("", "=v,0", [values], values.dtype, is_pure=False, pack=2)
    return values
