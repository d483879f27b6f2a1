"""The gradient for x through a frozen weight, a slab of it at a time."""

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.groups import group_operands
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.linear import launch_passes
from narrowcast.kernels.cpu.many_rows import many_rows_transposed, stage_x
from narrowcast.kernels.cpu.operands import Coding


def kernels(call: InputGradientCall, isa: InstructionSet) -> list[Function]:
    return [stage_x(isa, False, True), many_rows_transposed(isa, Coding.of(call.weight.format))]


def run(call: InputGradientCall, isa: InstructionSet, tile: Tile | None) -> None:
    for _, operands in group_operands(call.gradient, call.weight, call.offsets, call.out):
        launch_passes(kernels(call, isa), operands, call.gradient, call.out, as_pairs=False)
