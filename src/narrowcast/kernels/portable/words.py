"""Device code for values that are packed in 32-bit words."""

from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import is_cuda, is_hip

SIGNS = tl.constexpr(0x80808080 - (1 << 32))


@tl.core.extern
def amd_call(name: tl.constexpr, *operands: tl.tensor | tl.constexpr, _semantic: Any = None) -> tl.tensor:
    """A function that returns a word, by its name in LLVM. Unlike inline assembly, it gets the waits that it needs."""
    tensors = [_semantic.to_tensor(each) for each in operands]
    names = {tuple(each.dtype for each in tensors): (name.value, tl.int32)}
    return tl.core.extern_elementwise("", "", tensors, names, is_pure=True, _semantic=_semantic)


@triton.jit
def select_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Four of two words' eight bytes. NVIDIA's selectors are the low half-bytes, and AMD's are bytes."""
    if is_hip():
        return amd_call("llvm.amdgcn.perm", high, low, selectors)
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
def picked(low: tl.tensor, high: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """ORDER names a byte of the two words for each place, from the lowest. c gives zero if byte 4 is under 128."""
    return select_bytes(low, high, tl.full(low.shape, _selectors(ORDER, 4 if is_cuda() else 8), tl.int32))


@triton.jit
def zipped(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Twice as many words, whose bytes come from the two in turn."""
    return tl.interleave(picked(first, second, "0415"), picked(first, second, "2637"))


@triton.jit
def in_turn(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def rotated_right(words: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return opaque((words.to(tl.uint32) >> BY).to(tl.int32) | words << 32 - BY)


@triton.jit
def mirrored(words: tl.tensor) -> tl.tensor:
    if is_hip():
        return amd_call("llvm.bitreverse.i32", words)
    else:
        result = tl.zeros_like(words)
        for bit in tl.static_range(32):
            result |= (words >> bit & 1) << 31 - bit
        return result


@triton.jit
def opaque(words: tl.tensor) -> tl.tensor:
    """No instruction. It hides how the words were made, so that AMD's compiler does not take them apart."""
    if is_hip():
        words = tl.inline_asm_elementwise("", "=v,0", [words], words.dtype, is_pure=True, pack=1)
    return words


@triton.jit
def as_16_bits(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(words, words >> 16).to(tl.int16).to(TYPE, bitcast=True)


@triton.jit
def as_8_bits(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    words = opaque(words)
    return in_turn(words, words >> 8, words >> 16, words >> 24).to(tl.int8).to(TYPE, bitcast=True)


@triton.jit
def spread(scales: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """Each block's scale for all its columns."""
    ROWS: tl.constexpr = scales.shape[0]
    return scales[:, :, None].broadcast_to(ROWS, scales.shape[1], COLS // scales.shape[1]).reshape(ROWS, COLS)


@triton.jit
def scaled_fp16(values: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """fp16 values times a float32 scale for each block. The type must hold the scales and products."""
    if tl.float16 == TYPE:
        return values * spread(scales.to(TYPE), values.shape[1])
    else:
        # AMD reads an fp16 inside a float32 fma, but not if its compiler can pair them, or has to round to bf16.
        wide = opaque(tl.fma(values.to(tl.float32), spread(scales, values.shape[1]), 0.0).to(tl.int32, bitcast=True))
        even, odd = tl.split(wide.reshape(values.shape[0], values.shape[1] // 2, 2))
        return as_16_bits(picked(even, odd, "2367"), tl.bfloat16)
