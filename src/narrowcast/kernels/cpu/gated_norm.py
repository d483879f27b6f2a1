"""`gated_norm`: a group at a time, in float32."""

from typing import NamedTuple

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.recurrent import GatedNormCall, Gating
from narrowcast.kernels.contract.step_operands import Norm
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, Value
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.norm import address, norm_operands, norm_row, type_code
from narrowcast.kernels.cpu.operands import VALUES_A_THREAD, read_words, scratch_of, share
from narrowcast.kernels.cpu.plain import read_row, size_of, write_row
from narrowcast.kernels.cpu.short_conv import sigmoid


class _Operands(NamedTuple):
    x: Value
    gate: Value
    weight: Value
    out: Value
    workspace: Value
    threads: Value
    shared_bytes: Value
    scratch_bytes: Value  # two groups of float32
    values: Value
    size: Value
    group: Value
    weights: Value
    gate_stride: Value
    type: Value
    weight_type: Value
    settings: Value


@routine
def gated_norm(f: Function, gating: Gating) -> None:
    begin, end, arguments = f.parameters(3)
    given, vector = read_words(_Operands, arguments), F32[f.isa.lanes]
    row, group, type = scratch_of(given, begin), given.group, given.type
    spare = row + (given.scratch_bytes >> 1)

    def apply_gate(first: Value) -> None:
        source = given.gate + (first // given.size * given.gate_stride + first % given.size) * size_of(type)
        f.call(read_row(f.isa), spare, source, type, group, group)
        for at in f.range(0, group * 4, vector.nbytes):
            gate = (spare + at).load(vector)
            (row + at).store((row + at).load(vector) * (sigmoid(gate) if gating == "sigmoid" else gate * sigmoid(gate)))

    for index in f.range(*share(begin, end, given.threads, given.values // group)):
        first = index * group
        f.call(read_row(f.isa), row, given.x + first * size_of(type), type, group, group)
        if gating == "before":
            apply_gate(first)
        weight = given.weight + first % given.weights * size_of(given.weight_type)
        f.call(norm_row(f.isa), row, spare, group, type, weight, given.settings)
        if gating != "before":
            apply_gate(first)
        f.call(write_row(f.isa), given.out + first * size_of(type), type, row, group)


def kernels(call: GatedNormCall, isa: InstructionSet) -> list[Function]:
    return [gated_norm(isa, call.gating)]


def run(call: GatedNormCall, isa: InstructionSet, tile: Tile | None) -> None:
    weight, settings = norm_operands(Norm(call.weight, call.eps))
    words = (
        *map(address, (call.x, call.gate, weight, call.out)),
        *(0, 0, 0, 2 * 4 * (call.group + -call.group % 16)),
        *(call.x.numel(), call.x.shape[1], call.group, len(call.weight), call.gate.stride(0)),
        *(type_code(call.x), type_code(weight), settings),
    )
    launch(kernels(call, isa), _Operands._make(words), call.x.numel() // VALUES_A_THREAD)
