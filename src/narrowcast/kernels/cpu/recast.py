"""Recast rows to INT8, with the bytes of the twin."""

import math

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.recast import INT8, INT8_HADAMARD, INT8_ROW_MULTIPLE, LEAST_INT8_AMAX, RecastCall
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I32
from narrowcast.kernels.cpu.hadamard import butterflies
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.operands import (
    NO_OPERANDS,
    VALUES_A_THREAD,
    Coding,
    matrix_operands,
    read_operands,
    row_scale,
    scratch_of,
    share,
)
from narrowcast.kernels.cpu.plain import INFINITY_BITS, TYPE_CODES, magnitude_bits, read_row, size_of
from narrowcast.kernels.cpu.widen import widen

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


@routine
def to_int8(f: Function, coding: Coding | None) -> None:
    """From the quantized matrix, or without `coding` from x."""
    begin, end, arguments = f.parameters(3)
    given, block, one = read_operands(arguments), F32[INT8_HADAMARD], f.table("one", F32, [1.0])
    values, padded = scratch_of(given, begin), given.k.round_up(INT8_ROW_MULTIPLE)
    for at in f.range(*share(begin, end, given.threads, given.m)):
        row = given.first_row + at
        if coding is None:
            source = given.x + row * given.k * size_of(given.x_type)
            f.call(read_row(f.isa), values, source, given.x_type, given.k, padded)
        else:
            f.call(widen(f.isa, coding, False), values, 0, arguments, row, 1, 0, given.k, one)
            (values + given.k * 4).store(f.constant(F32[INT8_ROW_MULTIPLE], 0))
        largest = f.variable(f.constant(I32[block.lanes], 0))
        for place in f.range(values, values + padded * 4, block.nbytes):
            place.store(rotated := butterflies(place.load(block), INT8_HADAMARD))
            largest.value = largest.value.max(magnitude_bits(rotated))
        bits = f.intrinsic("vector.reduce.smax", I32, largest.value)
        amax = (bits < INFINITY_BITS).choose(bits.view(F32), math.nan)
        (given.int8_scales + at * 4).store(amax * (INT8_HADAMARD**-0.5 / INT8.element.max) * row_scale(given, row))
        factor = amax.like(INT8.element.max) / amax.max(LEAST_INT8_AMAX)
        for col in f.range(0, padded, block.lanes):
            (given.out + at * padded + col).store(((values + col * 4).load(block) * factor + _ROUNDER).view(I32).to(I8))


def kernels(call: RecastCall, isa: InstructionSet) -> list[Function]:
    return [to_int8(isa, Coding.of(call.source.format) if isinstance(call.source, Parts) else None)]


def run(call: RecastCall, isa: InstructionSet, tile: Tile | None) -> None:
    call = call.without_prologue()
    source, out, k = call.source, call.out, call.source.shape[-1]
    assert isinstance(out, Parts)
    if isinstance(source, Parts):
        experts = map(source.expert, range(source.shape[0])) if len(source.shape) == 3 else [source]
        matrices = list(map(matrix_operands, experts))
    else:
        matrices = [NO_OPERANDS._replace(x=source.data_ptr(), x_type=TYPE_CODES[source.dtype], k=k)]
    done, width = 0, out.shape[-1]
    for matrix in matrices:
        for span in call.spans:
            operands = matrix._replace(
                out=out.codes.data_ptr() + done * width,
                int8_scales=out.scales.data_ptr() + done * 4,
                first_row=span.start,
                m=len(span),
                scratch_bytes=4 * (width + INT8_ROW_MULTIPLE),
            )
            launch(kernels(call, isa), operands, len(span) * k // VALUES_A_THREAD)
            done += len(span)
