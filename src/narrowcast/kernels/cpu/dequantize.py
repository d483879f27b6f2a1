"""`QTensor.dequantize`."""

from torch import Tensor

from narrowcast.formats.catalog import Format
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.kernels.cpu import widen
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.operands import VALUES_A_THREAD, Coding, matrix_operands
from narrowcast.kernels.cpu.plain import TYPE_CODES


def kernel_for(format: Format, isa: InstructionSet) -> Function:
    return widen.dequantize(isa, Coding.of(format))


def kernels(call: DequantizeCall, isa: InstructionSet) -> list[Function]:
    return [kernel_for(call.source.format, isa)]


def run(call: DequantizeCall, isa: InstructionSet, tile: Tile | None) -> None:
    dequantize_into(call.out, call.source, isa)


def dequantize_into(out: Tensor, parts: Parts, isa: InstructionSet) -> Tensor:
    """`out` is contiguous."""
    matrix = parts.as_matrix().map(Tensor.contiguous)
    operands = matrix_operands(matrix)._replace(out=out.data_ptr(), out_type=TYPE_CODES[out.dtype])
    launch([kernel_for(matrix.format, isa)], operands, out.numel() // VALUES_A_THREAD)
    return out
