"""Codes and scales to float32, in registers.

Most elements are an fp16 with fewer bits, so their codes are moved into fp16's places and converted by the
processor. That is exact, subnormals included, but 2^`missing_exponent` too small.
"""

import math
from collections.abc import Iterator

import torch

from narrowcast.formats import elements
from narrowcast.formats.elements import E2M1, E4M3, Element
from narrowcast.kernels.cpu.codegen.values import F16, F32, I8, I16, I32, Type, Value
from narrowcast.kernels.cpu.operands import CHUNK, Coding

_FP16_EXPONENT_BITS, _FP16_BIAS = 5, 15
_EVERY_BYTE = torch.arange(256, dtype=torch.uint8, device="cpu")
_FP4_VALUES = elements.decode(_EVERY_BYTE[:16], E2M1).tolist()
_FP4_BF16 = elements.decode(_EVERY_BYTE[:16], E2M1).bfloat16().view(torch.int16).tolist()
_SCALE_VALUES = {
    "e4m3": elements.decode(_EVERY_BYTE, E4M3).tolist(),
    "e8m0": elements.decode_e8m0(_EVERY_BYTE).tolist(),
}


def chunk_type(element: Element) -> Type:
    return I8[CHUNK * element.bits // 8]


def missing_exponent(element: Element) -> int:
    return 0 if element.specials == "fnuz" else _FP16_BIAS - element.bias


def decode(data: Value, element: Element) -> Value:
    """The values of packed bytes, in order."""
    if element.specials == "fnuz":
        return _decode_fnuz(data, element)
    bits, spare = element.bits, _FP16_EXPONENT_BITS - element.exponent_bits
    halves = _at_top_of_halves(data, bits).shift_signed(spare)
    if element.specials == "fn":
        # The shift left a copy of the sign in the exponent's top bit. Adding one to the magnitude flips that copy
        # only if the code is NaN, so this sets the bit for NaN and clears it otherwise.
        halves ^= (halves + (1 << 7)) & 0x4000
    elif spare:
        halves &= 0x8000 | ((1 << bits - 1) - 1) << 16 - bits - spare
    return halves.view(F16).to(F32)


def _at_top_of_halves(data: Value, bits: int) -> Value:
    """Each code in the top bits of 16. Below a code of fewer than eight bits lies the one before."""
    if bits == 8:
        return data.to(I16) << 8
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


def load_scale(address: Value, coding: Coding) -> Value:
    """One block's scale. A table in memory keeps this off the vector units."""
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


def decode_fp4_lanes(words: Value, as_pairs: bool) -> Iterator[Value]:
    """From eight FP4 codes a lane, vector i holds each lane's code i; as pairs, its codes i and i + 4.

    No code leaves its lane, so a lookup is the whole decoding. Each vector is written only when it is asked for,
    which keeps few of them in registers.
    """
    f = words.function
    if as_pairs:
        table = f.constant(I16, _FP4_BF16 * 2)  # twice over, since the lookup reads five bits
        for at in range(4):
            yield f.intrinsic("x86.avx512.permvar.hi.512", table.type, table, words.view(I16) >> 4 * at).view(F32)
    elif f.isa.has_avx512:
        table = f.constant(F32, _FP4_VALUES)
        for at in range(8):
            yield f.intrinsic("x86.avx512.permvar.sf.512", table.type, table, words >> 4 * at)
    else:
        yield from _decode_fp4_by_bytes(words)


def _decode_fp4_by_bytes(words: Value) -> Iterator[Value]:
    """Look up the two bytes of each code's bf16 value. Bytes move only within 16, which one instruction does."""
    f, count = words.function, words.type.nbytes
    name = "x86.avx2.pshuf.b" if f.isa.architecture == "x86_64" else "aarch64.neon.tbl1"
    tables = [f.constant(I8, [bits >> shift & 0xFF for bits in _FP4_BF16] * (count // 16)) for shift in (0, 8)]
    groups = range(0, count, 16)
    # Each lane's first two bytes, then each lane's last two, so that interleaving brings them back to their lane.
    data = words.view(I8).shuffle(group + at for group in groups for at in sorted(range(16), key=lambda at: at & 2))
    looked_up = [
        [f.intrinsic(name, data.type, table, (data.view(I16) >> shift).view(I8) & 0xF) for table in tables]
        for shift in (0, 4)
    ]
    for start in (0, 8):
        order = [group + at + second for group in groups for at in range(start, start + 8) for second in (0, count)]
        pairs = [low.shuffle(order, high).view(I32) for low, high in looked_up]
        yield from ((each << 16).view(F32) for each in pairs)
        yield from ((each & 0xFFFF0000).view(F32) for each in pairs)
