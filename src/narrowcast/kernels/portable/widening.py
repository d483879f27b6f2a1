"""The portable matmul's operands, from codes to exact 16-bit values, a 32-bit word of codes at a time.

FP4's magnitudes are looked up by the instruction that selects bytes. FP8 goes through the chip's convert, or is placed
in fp16. AMD's chips have no arithmetic in bf16, but can read an fp16 inside a float32 multiply.

The joins that put values in order also keep Triton from decoding behind shared memory, where each warp would repeat it.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda, is_hip

from narrowcast.kernels.common.decode import (
    Operand,
    decode_block_scales,
    load_block_scales,
    load_bytes,
    load_elements,
    named_dtype,
)
from narrowcast.kernels.common.encoding import Encoding
from narrowcast.targets import Target

# e4m3 is widened as this FNUZ type where the chip has that, and the caller must then double the sums.
HALVED = tl.constexpr("fp8e4b8")
_SIGNS = tl.constexpr(0x80808080 - (1 << 32))
_ONES = tl.constexpr(0x01010101)
_FP16_NAN = tl.constexpr(0x7E)  # its high byte
_FNUZ_NAN = tl.constexpr(0x80)
# A byte of each of FP4's magnitudes, from 6 down to 0. In fp16 their low bytes are zero.
_FP16_HIGH = tl.constexpr(0x46_44_42_40_3E_3C_38_00)
_BF16_HIGH = tl.constexpr(0x40_40_40_40_3F_3F_3F_00)
_BF16_LOW = tl.constexpr(0xC0_80_40_00_C0_80_00_00 - (1 << 64))


def reads_words(E: Encoding, target: Target) -> bool:
    """Whether `load_values` can take this operand's codes as int32."""
    return E.bits == 4 or (E.bits == 8 and (target.has("hip") if E.hardware_converts else E.specials != "fnuz"))


@triton.jit
def _load_words(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """The codes of a step as int32. An operand with aligned rows already points to those."""
    WORDS: tl.constexpr = BK * E.bits // 32
    if operand.data.dtype.element_ty == tl.int32:
        at = step * WORDS + tl.arange(0, WORDS)[None, :]
        return tl.load(operand.data + at, at < operand.width, 0)
    else:
        data = load_bytes(operand.data, step * BK, operand.width, BK, E.bits).to(tl.int32)
        even, odd = tl.split(data.reshape(data.shape[0], WORDS, 2, 2))
        low, high = tl.split(even | odd << 8)
        return low | high << 16


@tl.core.extern
def _amd_permute(high: tl.tensor, low: tl.tensor, selectors: tl.tensor, _semantic: object = None) -> tl.tensor:
    """By LLVM's own name: unlike inline assembly, it then gets the waits that it needs next to matrix instructions."""
    names = {(tl.int32, tl.int32, tl.int32): ("llvm.amdgcn.perm", tl.int32)}
    return tl.core.extern_elementwise("", "", [high, low, selectors], names, is_pure=True, _semantic=_semantic)


@triton.jit
def _select_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Four of two words' eight bytes. NVIDIA's selectors are the low half-bytes. AMD's are bytes, and 12 gives zero."""
    if is_hip():
        return _amd_permute(high, low, selectors)
    elif is_cuda():
        PTX: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [low, high, selectors], tl.int32, True, 1)
    else:  # Triton's interpreter follows AMD
        result = tl.zeros_like(low)
        for at in tl.static_range(4):
            chosen = selectors >> 8 * at & 15
            result |= (tl.where(chosen < 4, low, tl.where(chosen < 8, high, 0)) >> chosen % 4 * 8 & 255) << 8 * at
        return result


@triton.constexpr_function
def _selectors(order: str, bits: int) -> int:
    return sum(int(byte, 16) << bits * at for at, byte in enumerate(order))


@triton.jit
def _bytes(low: tl.tensor, high: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """ORDER has a selector for each byte, from the lowest."""
    return _select_bytes(low, high, tl.full(low.shape, _selectors(ORDER, 4 if is_cuda() else 8), tl.int32))


@triton.jit
def _looked_up(selectors: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    table = tl.full(selectors.shape, TABLE, tl.int64)
    return _select_bytes(table.to(tl.int32), (table >> 32).to(tl.int32), selectors)


@triton.jit
def _zipped(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Twice as many words, whose bytes come from the two in turn."""
    return tl.interleave(_bytes(first, second, "0415"), _bytes(first, second, "2637"))


@triton.jit
def _halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(words, words >> 16).to(tl.int16).to(TYPE, bitcast=True)


@triton.jit
def _opaque(words: tl.tensor) -> tl.tensor:
    """No instruction. It hides how the words were made, so that AMD's compiler does not take them apart."""
    if is_hip():
        words = tl.inline_asm_elementwise("", "=v,0", [words], tl.int32, True, 1)
    return words


@triton.jit
def _as_fp8(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    words = _opaque(words)
    data = tl.interleave(tl.interleave(words, words >> 16), tl.interleave(words >> 8, words >> 24))
    return data.to(tl.int8).to(TYPE, bitcast=True)


@triton.jit
def _in_blocks(values: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return values.reshape(values.shape[0], scales.shape[1], values.shape[1] // scales.shape[1])


@triton.jit
def _scaled_fp16(pairs: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Words of two fp16 values, times a float32 scale for each block. The type must hold the scales and products."""
    values = _halves(pairs, tl.float16)
    if tl.float16 == TYPE:
        return (_in_blocks(values, scales) * scales.to(TYPE)[:, :, None]).reshape(values.shape)
    else:
        # One at a time, and packed by hand: to multiply in pairs, AMD's compiler would widen apart from the fma.
        wide = tl.fma(_in_blocks(values, scales).to(tl.float32), scales[:, :, None], 0.0).to(tl.int32, bitcast=True)
        even, odd = tl.split(_opaque(wide).reshape(pairs.shape[0], pairs.shape[1], 2))
        return _halves(_bytes(even, odd, "2367"), tl.bfloat16)


@triton.jit
def _scaled_bf16(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The same for bf16, from Ampere on."""
    PTX: tl.constexpr = "{ .reg .b32 zeros; mov.b32 zeros, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zeros; }"
    bits = scales.to(tl.int32, bitcast=True)
    factors = [_in_blocks(pairs, scales), _bytes(bits, bits, "2323")[:, :, None]]
    return _halves(
        tl.inline_asm_elementwise(PTX, "=r,r,r", factors, tl.int32, True, 1).reshape(pairs.shape), tl.bfloat16
    )


@triton.jit
def _fp4_values(words: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if is_cuda():
        magnitudes = tl.interleave(words & 0x77777777, (words & 0x77777777) >> 16)
        signs = _zipped(words << 4, words) & _SIGNS
        if tl.bfloat16 == TYPE and cuda_capability_geq(8):
            pairs = _zipped(_looked_up(magnitudes, _BF16_LOW), _looked_up(magnitudes, _BF16_HIGH) | signs)
            return _scaled_bf16(pairs, scales)
        else:
            return _scaled_fp16(_zipped(tl.zeros_like(signs), _looked_up(magnitudes, _FP16_HIGH) | signs), scales, TYPE)
    else:
        even = _looked_up(words & 0x07070707, _FP16_HIGH) | words << 4 & _SIGNS
        odd = _looked_up(words >> 4 & 0x07070707, _FP16_HIGH) | words & _SIGNS
        first_and_third = tl.interleave(_bytes(even, odd, "c0c4"), _bytes(even, odd, "c2c6"))
        second_and_fourth = tl.interleave(_bytes(even, odd, "c1c5"), _bytes(even, odd, "c3c7"))
        return _scaled_fp16(tl.interleave(first_and_third, second_and_fourth), scales, TYPE)


@triton.jit
def _with_nan(words: tl.tensor, magnitudes: tl.tensor, E: tl.constexpr, NAN: tl.constexpr) -> tl.tensor:
    """Put a NaN in each four words whose OCP FP8 codes are not all finite. Wherever it is, it spoils the same sums."""
    overflows = magnitudes + _ONES * (1 if E.specials == "fn" else 4)
    even, odd = tl.split(overflows.reshape(words.shape[0], words.shape[1] // 4, 2, 2))
    first, second = tl.split(even | odd)
    is_replaced = ((first | second) & _SIGNS != 0)[:, :, None] & (tl.arange(0, 4) == 0)
    return tl.where(is_replaced, NAN, words.reshape(is_replaced.shape)).reshape(words.shape)


@triton.jit
def fnuz_words(words: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """OCP FP8 codes as FNUZ ones of half their value, as in formats/fnuz.py. -0 would be NaN there."""
    magnitudes = _opaque(words & ~_SIGNS)
    return _with_nan((magnitudes + ~_SIGNS) & words | magnitudes, magnitudes, E, _FNUZ_NAN)


@triton.jit
def load_as_fnuz(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    return _as_fp8(fnuz_words(_load_words(operand, step, BK, E), E), named_dtype(E.as_fnuz))


@triton.jit
def _fp8_in_fp16(words: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """e5m2 is the high byte of an fp16. e4m3 lies one bit lower, where it reads as 2^-8 of its value."""
    if E.element == "e5m2":
        return _zipped(tl.zeros_like(words), words)
    else:
        high = words & _SIGNS | words >> 1 & 0x3F3F3F3F
        return _zipped(words << 7 & _SIGNS, _with_nan(high, words & ~_SIGNS, E, _FP16_NAN))


@triton.jit
def _scales(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    codes = load_block_scales(operand, step, BK, E)
    if E.block_scale == "e4m3":  # `decode_bits` in fewer instructions
        signed = codes.to(tl.int8, bitcast=True).to(tl.int32)
        scales = (signed << 20 & (0x07F00000 - (1 << 31))).to(tl.float32, bitcast=True) * 2.0**120
        return tl.where(tl.abs(scales) > 448.0, float("nan"), scales)
    else:
        return decode_block_scales(codes, E)


@triton.jit
def _narrowed(values: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Of values that the type holds exactly. Most AMD chips round to bf16 in software, with five instructions."""
    if tl.bfloat16 == TYPE:
        return (values.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(TYPE, bitcast=True)
    else:
        return values.to(tl.float32).to(TYPE)


@triton.jit
def load_values(operand: Operand, step: tl.tensor, BK: tl.constexpr, E: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Elements times their one-byte block scales. Those products are exact in bf16, and NVFP4's in fp16."""
    if E.element == "plain":
        at = step * BK + tl.arange(0, BK)[None, :]
        return tl.load(operand.data + at, mask=at < operand.width, other=0.0)
    elif E.bits == 4:
        return _fp4_values(_load_words(operand, step, BK, E), _scales(operand, step, BK, E), TYPE)
    elif E.bits == 8 and E.specials != "fnuz" and not E.hardware_converts and E.as_fnuz != HALVED:
        GAIN: tl.constexpr = 2.0**8 if E.element == "e4m3" else 1.0
        pairs = _fp8_in_fp16(_load_words(operand, step, BK, E), E)
        if E.block_scale == "e8m0":  # these scales times the gain might overflow
            values, scales = _halves(pairs, tl.float16) * GAIN, _scales(operand, step, BK, E)
            return _narrowed((_in_blocks(values, scales) * scales[:, :, None]).reshape(values.shape), TYPE)
        else:
            return _scaled_fp16(pairs, tl.full([pairs.shape[0], 1], GAIN, tl.float32), TYPE)
    else:
        if E.as_fnuz == HALVED:
            values = load_as_fnuz(operand, step, BK, E)
        elif operand.data.dtype.element_ty == tl.int32:
            values = _as_fp8(_load_words(operand, step, BK, E), named_dtype(E.hardware_type))
        else:
            values = load_elements(operand.data, step * BK, operand.width, BK, E)
        if E.block_scale == "e8m0":
            scales = _scales(operand, step, BK, E)
            return _narrowed(
                (_in_blocks(values.to(tl.float32), scales) * scales[:, :, None]).reshape(values.shape), TYPE
            )
        elif values.dtype == tl.float8e4nv or values.dtype == tl.float8e5:  # gfx950 converts these straight to 16 bits
            return values.to(TYPE)
        else:
            return _narrowed(values, TYPE)
