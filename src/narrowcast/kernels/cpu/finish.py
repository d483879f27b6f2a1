"""From float32 sums to a row of the output: the weight's row scales, the bias, the epilogue and the rounding.

A kernel works on SPAN of the weight's rows at a time. For silu_mul, the span's first half is gate and its second up.
"""

import math

from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I32, Value
from narrowcast.kernels.cpu.codegen.vectors import load_up_to, power_of_two
from narrowcast.kernels.cpu.operands import EPILOGUE_CODES, Operands, read_operands, row_scale
from narrowcast.kernels.cpu.plain import read_row, size_of, write_row

SPAN = 192  # every tile's rows and every vector's lanes divide its half
HALF_BYTES = 4 * SPAN // 2
TERMS_BYTES = 2 * 4 * SPAN  # a span's factors, then its biases

_LN_2_HIGH, _LN_2_LOW = 0.693359375, math.log(2) - 0.693359375
# erfc(x) = t * polynomial(t) * exp(-x^2) with t = 1 / (1 + p x), to 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_P, _ERFC_POLYNOMIAL = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def halves_of(given: Operands[Value]) -> Value:
    return given.epilogue.equals(EPILOGUE_CODES["silu_mul"]).choose(2, 1)


@routine
def read_terms(f: Function) -> None:
    """The factors and biases of `count` outputs from `first` on."""
    terms, arguments, first, count = f.parameters(4)
    given, lanes = read_operands(arguments), f.isa.lanes
    for half in f.range(0, halves_of(given)):
        row, factors = first + half * (given.n >> 1), terms + half * HALF_BYTES
        for at in f.range(0, count, lanes):
            for is_shared in f.branches(given.row_scale_step.equals(0)):
                if is_shared:
                    (factors + at * 4).store(row_scale(given, row).broadcast(lanes))
                else:
                    (factors + at * 4).store(
                        load_up_to(given.row_scales + (row + at) * 4, F32[lanes], (count - at) * 4)
                    )
        bias, biases = given.bias + row * size_of(given.bias_type), given.bias.equals(0).choose(0, count)
        f.call(read_row(f.isa), factors + 4 * SPAN, bias, given.bias_type, biases, count)


@routine
def finish_row(f: Function) -> None:
    """Overwrites the sums. `x_shift` is the power of two that this row of x was multiplied by."""
    sums, terms, arguments, out_index, count, x_shift = f.parameters(6)
    given, vector = read_operands(arguments), F32[f.isa.lanes]
    x_factor = power_of_two(x_shift * -1)

    def total(offset: Value) -> Value:
        scaled = (sums + offset).load(vector) * (terms + offset).load(vector)
        return scaled.fma(x_factor, (terms + offset + 4 * SPAN).load(vector))

    for offset in f.range(0, count * 4, vector.nbytes):
        y = f.variable(total(offset))
        for name, activation in (("relu", _relu), ("gelu", _gelu)):
            with f.when(given.epilogue.equals(EPILOGUE_CODES[name])):
                y.value = activation(y.value)
        is_gated = given.epilogue.equals(EPILOGUE_CODES["silu_mul"])
        with f.when(is_gated | given.epilogue.equals(EPILOGUE_CODES["silu"])):
            y.value = y.value / (exp(y.value * -1) + 1)
        with f.when(is_gated):
            y.value = y.value * total(offset + HALF_BYTES)
        (sums + offset).store(y.value)
    f.call(write_row(f.isa), given.out + out_index * size_of(given.out_type), given.out_type, sums, count)


def _relu(x: Value) -> Value:
    return x.max(0)


def _gelu(x: Value) -> Value:
    z = x.abs() * math.sqrt(0.5)
    t = x.like(1) / z.fma(_ERFC_P, 1)
    tail = _polynomial(t, _ERFC_POLYNOMIAL) * t * exp(z * z * -1) * 0.5
    return x * (x < 0).choose(tail, x.like(1) - tail)


def exp(x: Value) -> Value:
    """To about one unit in the last place; 0 under -87, and infinity where float32 overflows."""
    bounded = x.max(-87).min(89)
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    shifted = bounded.fma(1 / math.log(2), rounder)
    n = shifted - rounder
    rest = n.fma(-_LN_2_LOW, n.fma(-_LN_2_HIGH, bounded))
    series = _polynomial(rest, tuple(1 / math.factorial(power) for power in range(7, -1, -1)))
    is_top = n > 127  # 2^128 is no float32, though the result may be
    scale = power_of_two(is_top.choose(shifted - 1, shifted).view(I32))
    return (x < -87).choose(0, is_top.choose(series * 2, series) * scale)


def _polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    """Highest power first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total
