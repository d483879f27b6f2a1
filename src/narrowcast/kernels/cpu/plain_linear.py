"""`plain_linear`: the kernel for few rows, with each bf16 value as a code that has no scale."""

from collections.abc import Iterator

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.plain_linear import PlainCall
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.entries import FEW_ROWS
from narrowcast.kernels.cpu.few_rows import few_rows
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.linear import launch_few_rows
from narrowcast.kernels.cpu.operands import BF16_CODING, NO_OPERANDS
from narrowcast.kernels.cpu.plain import TYPE_CODES


def kernels(call: PlainCall, isa: InstructionSet) -> Iterator[Function]:
    yield few_rows(isa, BF16_CODING, False)


def run(call: PlainCall, isa: InstructionSet, tile: Tile | None) -> None:
    (n, k), type = call.weight.shape, TYPE_CODES[call.x.dtype]
    operands = NO_OPERANDS._replace(
        x=call.x.data_ptr(),
        out=call.out.data_ptr(),
        codes=call.weight.data_ptr(),
        bias=0 if call.bias is None else call.bias.data_ptr(),
        m=call.rows,
        n=n,
        k=k,
        x_type=type,
        out_type=type,
        bias_type=type,
    )
    launch_few_rows(operands, BF16_CODING, isa, FEW_ROWS)
