"""`short_conv`: a thread takes a stretch of channels through one row's tokens, in float32."""

from collections.abc import Iterator
from typing import NamedTuple

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.recurrent import ConvCall
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I32, I64, Value
from narrowcast.kernels.cpu.finish import exp
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.norm import address, type_code
from narrowcast.kernels.cpu.operands import VALUES_A_THREAD, read_words, scratch_of, share
from narrowcast.kernels.cpu.plain import read_row, rounded, size_of, write_row

_STRETCH = 256  # channels
_BYTES = 4 * _STRETCH


class _Operands(NamedTuple):
    x: Value
    weight: Value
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
    scratch_bytes: Value
    rows: Value
    channels: Value
    width: Value
    stride: Value
    type: Value
    weight_type: Value
    bias_type: Value


class Row(NamedTuple):
    begin: Value
    padding: Value  # where its real tokens end
    end: Value
    old: Value
    new: Value


def read_slots(row: Value, ends: Value, counts: Value, old: Value, new: Value) -> Row:
    before, end, count = (
        at.load(I32).to(I64) for at in (ends + (row - 1).max(0) * 4, ends + row * 4, counts + row * 4)
    )
    begin = (row > 0).choose(before, 0)
    return Row(begin, begin + count, end, (old + row * 8).load(I64), (new + row * 8).load(I64))


def sigmoid(x: Value) -> Value:
    return x.like(1) / (exp(x * -1) + 1)


def _places(f: Function, by_channel: Value, by_tap: Value, width: Value) -> Iterator[tuple[Value, Value]]:
    """Of each float32 in [channels, width], and in [width, channels]."""
    for tap in f.range(0, width):
        for at in f.range(0, _BYTES, 4):
            yield by_channel + at * width + tap * 4, by_tap + tap * _BYTES + at


@routine
def short_conv(f: Function) -> None:
    begin, end, arguments = f.parameters(3)
    given, vector = read_words(_Operands, arguments), F32[f.isa.lanes]
    width, type, size = given.width, given.type, size_of(given.type)
    bias, sums = (scratch_of(given, begin) + index * _BYTES for index in range(2))
    spare, weights, inputs = (
        sums + _BYTES + width * (index * _BYTES) for index in range(3)
    )  # the newest input is last
    stretches = given.channels.ceil_div(_STRETCH)
    for job in f.range(*share(begin, end, given.threads, given.rows * stretches)):
        row = read_slots(job // stretches, given.ends, given.counts, given.old, given.new)
        first = job % stretches * _STRETCH
        count = (given.channels - first).min(_STRETCH)
        old, new = (given.states + (slot * given.channels + first) * width * size for slot in (row.old, row.new))
        weight = given.weight + first * width * size_of(given.weight_type)
        for target, source, source_type, is_read in (
            (weights, weight, given.weight_type, count > 0),
            (inputs, old, type, row.old > 0),
        ):
            f.call(read_row(f.isa), spare, source, source_type, is_read.choose(count * width, 0), width * _STRETCH)
            for by_channel, by_tap in _places(f, spare, target, width):
                by_tap.store(by_channel.load(F32))
        source = given.bias + first * size_of(given.bias_type)
        f.call(read_row(f.isa), bias, source, given.bias_type, given.bias.equals(0).choose(0, count), _STRETCH)
        for token in f.range(row.begin, row.end):
            is_real = token < row.padding
            source = given.x + (token * given.stride + first) * size
            f.call(read_row(f.isa), sums, source, type, is_real.choose(count, 0), _STRETCH)
            for at in f.range(0, is_real.choose(count * 4, 0), vector.nbytes):
                total, last = f.variable((bias + at).load(vector)), at + (width - 1) * _BYTES
                for place in f.range(at, last + 1, _BYTES):
                    value = (place < last).choose(inputs + place + _BYTES, sums + at).load(vector)
                    (inputs + place).store(value)
                    total.value = value.fma((weights + place).load(vector), total.value)
                (sums + at).store((y := rounded(total.value, type)) * sigmoid(y))
            f.call(write_row(f.isa), given.out + (token * given.channels + first) * size, type, sums, count)
        with f.when(row.padding > row.begin):
            for by_channel, by_tap in _places(f, spare, inputs, width):
                by_channel.store(by_tap.load(F32))
            f.call(write_row(f.isa), new, type, spare, count * width)


def kernels(call: ConvCall, isa: InstructionSet) -> list[Function]:
    return [short_conv(isa)]


def run(call: ConvCall, isa: InstructionSet, tile: Tile | None) -> None:
    (channels, width), rows = call.weight.shape, len(call.slots.ends)
    addresses = map(address, (call.x, call.weight, call.bias, call.states, call.out, *call.slots[:4]))
    workspace, sizes = (0, 0, 0, (2 + 3 * width) * _BYTES), (rows, channels, width, call.x.stride(0))
    operands = _Operands._make((*addresses, *workspace, *sizes, *map(type_code, (call.x, call.weight, call.bias))))
    launch(kernels(call, isa), operands, (call.rows + 3 * rows) * channels * width // VALUES_A_THREAD)
