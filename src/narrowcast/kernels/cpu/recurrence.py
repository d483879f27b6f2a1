"""`recurrence`: a thread takes one head through one row's tokens, with the state in its new slot."""

import math
from typing import NamedTuple

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.recurrent import L2_EPS, RecurrenceCall
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, Type, Value
from narrowcast.kernels.cpu.codegen.vectors import sum_of
from narrowcast.kernels.cpu.finish import exp
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.norm import address, as_float, float_bits, type_code
from narrowcast.kernels.cpu.operands import VALUES_A_THREAD, read_words, scratch_of, share
from narrowcast.kernels.cpu.plain import read_row, rounded, size_of, write_row
from narrowcast.kernels.cpu.short_conv import read_slots, sigmoid


class _Operands(NamedTuple):
    x: Value
    dt: Value
    beta_or_skip: Value
    a_log: Value
    bias: Value
    states: Value
    out: Value
    ends: Value
    counts: Value
    old: Value
    new: Value
    workspace: Value
    threads: Value
    shared_bytes: Value
    scratch_bytes: Value  # four rows of float32
    rows: Value
    heads: Value
    key_heads: Value
    key_size: Value
    value_size: Value
    channels: Value
    q_start: Value
    k_start: Value
    v_start: Value
    dt_stride: Value
    beta_stride: Value
    least_step: Value
    most_step: Value
    type: Value
    beta_or_skip_type: Value
    a_log_type: Value
    bias_type: Value


class _Token(NamedTuple):
    """The addresses of one head's float32 values. The output takes the place of v."""

    q: Value
    k: Value
    v: Value
    before: Value  # the state
    after: Value


def _softplus(x: Value) -> Value:
    """log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1."""
    e = exp(x.abs() * -1)
    z, series = e / (e + 2), x.like(0)
    for power in range(15, 0, -2):
        series = series.fma(z * z, 2 / power)
    return series.fma(z, x.max(0))


def _set_length(f: Function, row: Value, size: Value, square: Value) -> None:
    """To 1 over the root of `square`."""
    vector = F32[f.isa.lanes]
    squares = f.variable(f.constant(vector, 0))
    for at in f.range(row, row + size * 4, vector.nbytes):
        squares.value = at.load(vector).fma(at.load(vector), squares.value)
    factor = square.like(1) / f.intrinsic("sqrt", F32, (sum_of(squares.value) + L2_EPS) * square)
    for at in f.range(row, row + size * 4, vector.nbytes):
        at.store(at.load(vector) * factor)


def _delta_rule(f: Function, given: _Operands, token: _Token, decay: Value, gain: Value, vector: Type) -> None:
    _set_length(f, token.q, given.key_size, given.key_size.to(F32))
    _set_length(f, token.k, given.key_size, decay.like(1))
    for column in f.range(0, given.value_size * 4, vector.nbytes):
        known, out = (f.variable(f.constant(vector, 0)) for _ in range(2))
        for key in f.range(0, given.key_size * 4, 4):
            state = (token.before + key * given.value_size + column).load(vector)
            known.value = state.fma((token.k + key).load(F32), known.value)
        update = ((token.v + column).load(vector) - known.value * decay) * gain
        for key in f.range(0, given.key_size * 4, 4):
            at = key * given.value_size + column
            state = update.fma((token.k + key).load(F32), (token.before + at).load(vector) * decay)
            (token.after + at).store(state)
            out.value = state.fma((token.q + key).load(F32), out.value)
        (token.v + column).store(out.value)


def _mamba(f: Function, given: _Operands, token: _Token, decay: Value, step: Value, skip: Value, vector: Type) -> None:
    for value in f.range(0, given.value_size * 4, 4):
        v, out = (token.v + value).load(F32), f.variable(f.constant(vector, 0))
        for key in f.range(0, given.key_size * 4, vector.nbytes):
            at = value * given.key_size + key
            state = (token.k + key).load(vector).fma(v * step, (token.before + at).load(vector) * decay)
            (token.after + at).store(state)
            out.value = state.fma((token.q + key).load(vector), out.value)
        (token.v + value).store(v.fma(skip, sum_of(out.value)))


@routine
def recurrence(f: Function, is_delta: bool, lanes: int) -> None:
    begin, end, arguments = f.parameters(3)
    given, vector = read_words(_Operands, arguments), F32[lanes]
    q, k, v, spare = (scratch_of(given, begin) + (given.scratch_bytes >> 2) * index for index in range(4))
    type, size, state_bytes = given.type, size_of(given.type), given.key_size * given.value_size * 4

    def read(target: Value, source: Value, index: Value, its_type: Value, count: Value | int) -> Value:
        f.call(read_row(f.isa), target, source + index * size_of(its_type), its_type, count, count)
        return target.load(F32)

    for job in f.range(*share(begin, end, given.threads, given.rows * given.heads)):
        row, head = read_slots(job // given.heads, given.ends, given.counts, given.old, given.new), job % given.heads
        old, new = (given.states + (slot * given.heads + head) * state_bytes for slot in (row.old, row.new))
        rate = exp(read(spare, given.a_log, head, given.a_log_type, 1)) * -1
        bias = read(spare, given.bias, head, given.bias_type, 1)
        in_keys, in_values = head // (given.heads // given.key_heads) * given.key_size, head * given.value_size
        with f.when(row.old.equals(0) & (row.padding > row.begin)):
            for at in f.range(new, new + state_bytes, vector.nbytes):
                at.store(f.constant(vector, 0))
        for at in f.range(row.begin, row.padding):
            read(q, given.x, at * given.channels + given.q_start + in_keys, type, given.key_size)
            read(k, given.x, at * given.channels + given.k_start + in_keys, type, given.key_size)
            read(v, given.x, at * given.channels + given.v_start + in_values, type, given.value_size)
            token = _Token(q, k, v, (at.equals(row.begin) & (row.old > 0)).choose(old, new), new)
            step = read(spare, given.dt, at * given.dt_stride + head, type, 1) + bias
            other = read(spare, given.beta_or_skip, at * given.beta_stride + head, given.beta_or_skip_type, 1)
            if is_delta:
                _delta_rule(f, given, token, exp(rate * _softplus(step)), rounded(sigmoid(other), type), vector)
            else:
                step = rounded(_softplus(rounded(step, type)), type)
                limited = step.max(as_float(given.least_step)).min(as_float(given.most_step))
                step = (row.old.equals(0) | (row.padding - row.begin > 1)).choose(limited, step)
                _mamba(f, given, token, exp(rate * step), step, other, vector)
            out = given.out + (at * given.heads * given.value_size + in_values) * size
            f.call(write_row(f.isa), out, type, v, given.value_size)
        for at in f.range(row.padding, row.end):
            f.call(read_row(f.isa), v, 0, type, 0, given.value_size)
            out = given.out + (at * given.heads * given.value_size + in_values) * size
            f.call(write_row(f.isa), out, type, v, given.value_size)


def kernels(call: RecurrenceCall, isa: InstructionSet) -> list[Function]:
    """The delta rule takes four registers of a state's row at a time, so that its sums do not wait for each other."""
    is_delta = call.beta is not None
    return [recurrence(isa, is_delta, math.gcd(call.states.shape[3], isa.lanes * (4 if is_delta else 1)))]


def run(call: RecurrenceCall, isa: InstructionSet, tile: Tile | None) -> None:
    variant, decay, other = call.variant, call.decay, call.skip if call.beta is None else call.beta
    tensors = (call.x, call.dt, other, decay.a_log, decay.bias, call.states, call.out, *call.slots[:4])
    longest, rows = max(variant.key_size, variant.value_size), len(call.slots.ends)
    words = (
        *map(address, tensors),
        *(0, 0, 0, 4 * 4 * (longest + -longest % 16)),
        *(rows, variant.heads, variant.key_heads, variant.key_size, variant.value_size, variant.channels),
        *variant.starts,
        *(call.dt.stride(0), 0 if call.beta is None else call.beta.stride(0)),
        *map(float_bits, (decay.least, decay.most)),
        *map(type_code, (call.x, other, decay.a_log, decay.bias)),
    )
    work = call.out.numel() * variant.key_size // VALUES_A_THREAD
    launch(kernels(call, isa), _Operands._make(words), min(rows * variant.heads, work))
