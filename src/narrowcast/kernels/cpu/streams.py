"""How the kernel for few rows turns a row's codes into vectors, a step at a time.

The codes come out in whatever order is cheapest, and x is copied into that order. All that counts is that the codes
in one lane belong to one block, so that the lane has one scale.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from narrowcast.formats.elements import E2M1, Element
from narrowcast.kernels.cpu import decode
from narrowcast.kernels.cpu.codegen.values import F32, I8, I16, I32, Value
from narrowcast.kernels.cpu.codegen.vectors import unzip
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.operands import CHUNK


class Stream(NamedTuple):
    order: list[int]  # of a step's codes, as they come out
    vectors: Callable[[Value], Iterator[Value]]  # from its bytes. Each is written when asked for, to spare registers
    are_pairs: bool = False  # of bf16 values, in place of float32
    missing_exponent: int = 0

    @property
    def step(self) -> int:
        return len(self.order)


def streams_pairs(element: Element) -> bool:
    return element.bits != 6 and element.specials != "fnuz"


def has_wide_stream(element: Element, isa: InstructionSet) -> bool:
    """One whose step is so long that its scales fill a vector. It leaves registers for only one row of x."""
    return isa.has_pair_products and element == E2M1


def stream_of(element: Element, isa: InstructionSet, is_wide: bool) -> Stream:
    """A set with pair products gets bf16 x only."""
    lanes = range(isa.lanes)
    if is_wide:
        places = [start + at for start in (0, 8) for at in range(4)]
        order = [16 * lane + at + half for at in places for lane in lanes for half in (0, 4)]
        return Stream(order, _fp4_blocks, True)
    if element.bits == 16 and isa.has_pair_products:
        return Stream(list(range(CHUNK)), lambda data: iter([data]), True)
    if element.bits == 16:
        starts = range(0, CHUNK, 2 * isa.lanes)
        return Stream([start + 2 * lane + half for start in starts for half in (0, 1) for lane in lanes], _bf16)
    if isa.has_pair_products and element == E2M1:
        return Stream(
            [8 * lane + at + 4 * half for at in range(4) for lane in lanes for half in (0, 1)], _fp4_pairs, True
        )
    if isa.has_pair_products and streams_pairs(element):
        order = [group + start + at for start in (0, 8) for group in range(0, 64, 16) for at in range(8)]
        return Stream(order, partial(_fp8_pairs, element), True)
    if element == E2M1:
        return Stream([8 * lane + at for at in range(8) for lane in lanes], _fp4 if isa.has_avx512 else _fp4_by_bytes)

    def in_order(data: Value) -> Iterator[Value]:
        return iter(decode.decode(data, element).split(isa.lanes))

    return Stream(list(range(CHUNK)), in_order, missing_exponent=decode.missing_exponent(element))


def look_up_fp4(codes: Value) -> Value:
    """The value of the low four bits of each 32-bit lane, with AVX-512."""
    table = codes.function.constant(F32, decode.values_of(E2M1).tolist())
    return codes.function.intrinsic("x86.avx512.permvar.sf.512", table.type, table, codes)


def _bf16(data: Value) -> Iterator[Value]:
    for pairs in data.view(I32).split(data.function.isa.lanes):
        yield from ((pairs << 16).view(F32), (pairs & 0xFFFF0000).view(F32))


def _fp4(data: Value) -> Iterator[Value]:
    return (look_up_fp4(data.view(I32) >> 4 * at) for at in range(8))


def _fp4_pairs(data: Value) -> Iterator[Value]:
    table = data.function.constant(I16, _bf16_bits(E2M1) * 2)  # twice over, since the lookup reads five bits
    for at in range(4):
        yield data.function.intrinsic("x86.avx512.permvar.hi.512", table.type, table, data.view(I16) >> 4 * at)


def _fp4_blocks(data: Value) -> Iterator[Value]:
    """Of two cache lines, with 16 adjacent codes in each lane."""
    for half in unzip(*data.view(I32).split(data.function.isa.lanes)):
        yield from _fp4_pairs(half)


def _fp8_pairs(element: Element, data: Value) -> Iterator[Value]:
    """Look up the two bytes of each magnitude's bf16 value, in tables of 128."""
    f = data.function

    def look_up(table: list[int]) -> Value:
        halves = f.constant(I8, table[:64]), f.constant(I8, table[64:128])
        return f.intrinsic("x86.avx512.vpermi2var.qi.512", data.type, halves[0], data, halves[1])

    low, high = _bf16_bytes(element)
    return _interleaved(look_up(low), look_up([byte & 0x7F for byte in high]) | data & 0x80)


def _fp4_by_bytes(data: Value) -> Iterator[Value]:
    """Look up the two bytes of each code's bf16 value, in tables of 16."""
    f, groups = data.function, range(0, data.type.lanes, 16)
    name = "x86.avx2.pshuf.b" if f.isa.architecture == "x86_64" else "aarch64.neon.tbl1"
    tables = [f.constant(I8, table * len(groups)) for table in _bf16_bytes(E2M1)]
    # Each lane's first two bytes, then each lane's last two, so that interleaving brings them back to their lane.
    data = data.shuffle(group + at for group in groups for at in sorted(range(16), key=lambda at: at & 2))
    even, odd = (
        _interleaved(*(f.intrinsic(name, data.type, table, codes & 0xF) for table in tables))
        for codes in (data, (data.view(I16) >> 4).view(I8))
    )
    for pairs in zip(even, odd, strict=True):
        yield from ((each << 16).view(F32) for each in pairs)
        yield from ((each & 0xFFFF0000).view(F32) for each in pairs)


def _interleaved(low: Value, high: Value) -> Iterator[Value]:
    """Two vectors of 16-bit values. Bytes move only within groups of 16, which takes one instruction."""
    count = low.type.lanes
    for start in (0, 8):
        places = [group + start + at for group in range(0, count, 16) for at in range(8)]
        yield low.shuffle([place + second for place in places for second in (0, count)], high).view(I32)


def _bf16_bits(element: Element) -> list[int]:
    return decode.values_of(element).bfloat16().view(torch.int16).tolist()


def _bf16_bytes(element: Element) -> list[list[int]]:
    return [[bits >> shift & 0xFF for bits in _bf16_bits(element)] for shift in (0, 8)]
