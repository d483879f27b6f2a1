"""Rows of float32, bf16 or fp16 values, to and from float32. The type is an argument, so one function serves all."""

import torch

from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F16, F32, I16, I32, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import load_up_to, store_up_to

TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
INFINITY_BITS = 0x7F800000
_STORED_AS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16}

# x's rows are multiplied by a power of two that brings their largest value between these. Sums of codes can then
# neither overflow nor fall among the subnormals, which bf16 instructions take for zeros, before the scales apply.
_LEAST_EXPONENT, _MOST_EXPONENT = -40, 90


def size_of(type_code: Value) -> Value:
    return type_code.equals(TYPE_CODES[torch.float32]).choose(4, 2)


def magnitude_bits(values: Value) -> Value:
    """They sort as the magnitudes do, with NaN above infinity."""
    return values.view(I32) & 0x7FFFFFFF


def exponent_shift(largest_bits: Value) -> Value:
    exponent = (largest_bits >> 23) - 127
    return (largest_bits >= INFINITY_BITS).choose(0, exponent.max(_LEAST_EXPONENT).min(_MOST_EXPONENT) - exponent)


@routine
def read_row(f: Function) -> None:
    """Write `count` values as float32, then zeros up to `padded`. Returns the largest `magnitude_bits`."""
    target, source, type_code, count, padded = f.parameters(5)
    lanes = f.isa.lanes
    largest = f.variable(f.constant(I32[lanes], 0))
    for dtype, stored in _STORED_AS.items():
        with f.when(type_code.equals(TYPE_CODES[dtype])):
            for at in f.range(0, padded, lanes):
                raw = load_up_to(source + at * stored.nbytes, stored[lanes], (count - at) * stored.nbytes)
                values = (raw.to(I32) << 16).view(F32) if dtype == torch.bfloat16 else raw.to(F32)
                (target + at * 4).store(values)
                largest.value = largest.value.max(magnitude_bits(values))
    f.result = f.intrinsic("vector.reduce.smax", I32, largest.value).to(I64)


@routine
def write_row(f: Function) -> None:
    """Round `count` float32 values to nearest, ties to even. The source is read in whole vectors."""
    target, type_code, source, count = f.parameters(4)
    for dtype, stored in _STORED_AS.items():
        with f.when(type_code.equals(TYPE_CODES[dtype])):
            for at in f.range(0, count, f.isa.lanes):
                values = (source + at * 4).load(F32[f.isa.lanes])
                rounded = _to_bf16(values) if dtype == torch.bfloat16 else values.to(stored)
                store_up_to(target + at * stored.nbytes, rounded, (count - at) * stored.nbytes)


def rounded(values: Value, type_code: Value) -> Value:
    """As they would be after `write_row` and `read_row`."""
    to_bf16, to_fp16 = (_to_bf16(values).to(I32) << 16).view(F32), values.to(F16).to(F32)
    narrow = type_code.equals(TYPE_CODES[torch.bfloat16]).choose(to_bf16, to_fp16)
    return type_code.equals(TYPE_CODES[torch.float32]).choose(values, narrow)


def _to_bf16(values: Value) -> Value:
    """In integers, since the convert instruction turns subnormals into zeros."""
    bits = values.view(I32)
    return values.is_nan().choose(0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16).to(I16)
