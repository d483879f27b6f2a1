"""Codes and scales to float32, in registers.

Most elements are an fp16 with fewer bits, so their codes are moved into fp16's places and converted by the
processor. That is exact, subnormals included, but 2^`missing_exponent` too small.
"""

import math

import torch
from torch import Tensor

from narrowcast.formats import elements
from narrowcast.formats.elements import E4M3, Element
from narrowcast.kernels.cpu.codegen.values import F16, F32, I8, I16, I32, Type, Value
from narrowcast.kernels.cpu.operands import CHUNK, Coding

_FP16_EXPONENT_BITS, _FP16_BIAS = 5, 15
_EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu")
_SCALE_VALUES = {
    "e4m3": elements.decode(_EVERY_BYTE, E4M3).tolist(),
    "e8m0": elements.decode_e8m0(_EVERY_BYTE).tolist(),
}


def values_of(element: Element) -> Tensor:
    """By code."""
    return elements.decode(torch.arange(1 << element.bits, device="cpu").byte(), element)


def chunk_type(element: Element) -> Type:
    return I8[CHUNK * element.bits // 8]


def missing_exponent(element: Element) -> int:
    return 0 if element.specials == "fnuz" else _FP16_BIAS - element.bias


def decode(data: Value, element: Element) -> Value:
    """The values of packed bytes, in order."""
    if element.specials == "fnuz":
        return _decode_fnuz(data, element)
    bits, spare = element.bits, _FP16_EXPONENT_BITS - element.exponent_bits
    halves = data.extend_sign(I16) << 8 - spare if bits == 8 else _at_top_of_halves(data, bits).shift_signed(spare)
    if element.specials == "fn":
        # The shift left a copy of the sign in the exponent's top bit. Adding one to the magnitude flips that copy
        # only if the code is NaN, so this sets the bit for NaN and clears it otherwise.
        halves ^= (halves + (1 << 7)) & 0x4000
    elif spare:
        halves &= 0x8000 | ((1 << bits - 1) - 1) << 16 - bits - spare
    return halves.view(F16).to(F32)


def _at_top_of_halves(data: Value, bits: int) -> Value:
    """Each code in the top bits of 16. Below it lies the one before."""
    starts = range(0, 8 * data.type.lanes, bits)
    if bits == 4:
        return data.shuffle(at // 8 for at in starts).to(I16) << data.function.constant(I16, [12, 8] * data.type.lanes)
    windows = data.shuffle(byte for at in starts for byte in (at // 8, (at + bits - 1) // 8)).view(I16)
    return windows << data.function.constant(I16, [16 - bits - at % 8 for at in starts])


def _decode_fnuz(data: Value, element: Element) -> Value:
    """Not through fp16, which has no room for e5m2fnuz's top exponent."""
    codes, places = data.to(I32), element.mantissa_bits
    magnitude = codes & 0x7F
    normal = ((magnitude << 23 - places) + (127 - element.bias << 23)).view(F32)
    subnormal = magnitude.to(F32) * 2.0 ** (1 - element.bias - places)
    signed = (magnitude < 1 << places).choose(subnormal, normal).view(I32) | (codes & 0x80) << 24
    return codes.equals(0x80).choose(math.nan, signed.view(F32))


def load_scale(scales: Value, block: Value, coding: Coding) -> Value:
    """One block's, of a row's scales. A table in memory keeps this off the vector units."""
    address = scales + block * coding.scale_bytes
    if coding.scale_type == "float32":
        return address.load(F32)
    name = str(coding.scale_type)
    return (address.function.table(name, F32, _SCALE_VALUES[name]) + address.load(I8).to(address.type) * 4).load(F32)


def decode_scales(data: Value, coding: Coding) -> Value:
    """A vector of one-byte scales. Those in e4m3 lack their `missing_exponent`."""
    if coding.scale_type == "e4m3":
        return decode(data, E4M3)
    scales = (data.to(I32) << 23).max(1 << 22).view(F32)  # byte 0 is the subnormal 2^-127
    return scales.fma(0, scales)  # byte 255 was infinity, and must be NaN
