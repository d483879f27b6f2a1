"""The gradient for x through a frozen weight, a slab of it at a time."""

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.groups import group_operands
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.linear import launch_passes
from narrowcast.kernels.cpu.many_rows import LEAST_MX_SCALE, many_rows_transposed, stage_x
from narrowcast.kernels.cpu.operands import Coding


def _kernels(call: InputGradientCall, isa: InstructionSet, as_pairs: bool) -> list[Function]:
    return [stage_x(isa, as_pairs, True), many_rows_transposed(isa, Coding.of(call.weight.format), as_pairs)]


def kernels(call: InputGradientCall, isa: InstructionSet) -> list[Function]:
    return _kernels(call, isa, False) + (_kernels(call, isa, True) if isa.multiplies_bf16 else [])


def run(call: InputGradientCall, isa: InstructionSet, tile: Tile | None) -> None:
    as_pairs = isa.multiplies_bf16 and _is_exact_in_bf16(call.weight)
    for _, operands in group_operands(call.gradient, call.weight, call.offsets, call.out):
        launch_passes(_kernels(call, isa, as_pairs), operands, call.gradient, call.out, as_pairs)


def _is_exact_in_bf16(weight: Parts) -> bool:
    """Here the sum runs over rows, so only a scale that all of a matrix's rows share can wait for it."""
    if (scales := weight.row_scales) is not None:
        return bool((scales == scales[..., :1, :]).all())
    return bool(weight.scales.flatten(-2).amax(-1).min() >= LEAST_MX_SCALE)
