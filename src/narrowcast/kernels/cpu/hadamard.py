"""The block Hadamard transform. It adds as formats/hadamard.py does, and so gives its bits."""

from torch import Tensor

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.hadamard import HadamardCall
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, Value
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.operands import NO_OPERANDS, VALUES_A_THREAD, read_operands, share
from narrowcast.kernels.cpu.plain import TYPE_CODES, read_row, size_of, write_row

IN_REGISTERS = 64  # values
_SEGMENT = 2048


def butterflies(values: Value, size: int) -> Value:
    """Of the blocks in one vector."""
    lanes = range(values.type.lanes)
    for stride in (1 << stage for stage in range(size.bit_length() - 1)):
        signs = values.function.constant(F32, [-1.0 if lane & stride else 1.0 for lane in lanes])
        values = values.fma(signs, values.shuffle(lane ^ stride for lane in lanes))
    return values


@routine
def rotate(f: Function, size: int) -> None:
    """x and out are `k` values each."""
    begin, end, arguments = f.parameters(3)
    given, span, vector = read_operands(arguments), max(size, _SEGMENT), F32[IN_REGISTERS]
    values = f.buffer(4 * span)
    for task in f.range(*share(begin, end, given.threads, given.k.ceil_div(span))):
        count, offset = (given.k - task * span).min(span), task * span * size_of(given.x_type)
        f.call(read_row(f.isa), values, given.x + offset, given.x_type, count, count.round_up(IN_REGISTERS))
        for at in f.range(values, values + count * 4, vector.nbytes):
            at.store(butterflies(at.load(vector), min(size, IN_REGISTERS)))
        for stride in (vector.nbytes << stage for stage in range((size // IN_REGISTERS).bit_length() - 1)):
            for first in f.range(values, values + count * 4, 2 * stride):
                for at in f.range(first, first + stride, vector.nbytes):
                    low, high = at.load(vector), (at + stride).load(vector)
                    at.store(low + high)
                    (at + stride).store(low - high)
        for at in f.range(values, values + count * 4, vector.nbytes):
            at.store(at.load(vector) * size**-0.5)
        f.call(write_row(f.isa), given.out + offset, given.x_type, values, count)


def kernels(call: HadamardCall, isa: InstructionSet) -> list[Function]:
    return [rotate(isa, call.x.shape[1])]


def run(call: HadamardCall, isa: InstructionSet, tile: Tile | None) -> None:
    rotate_into(call.out, call.x, call.x.shape[1], isa)


def rotate_into(out: Tensor, x: Tensor, size: int, isa: InstructionSet) -> Tensor:
    """Both are contiguous."""
    operands = NO_OPERANDS._replace(x=x.data_ptr(), out=out.data_ptr(), x_type=TYPE_CODES[x.dtype], k=x.numel())
    launch([rotate(isa, size)], operands, x.numel() // VALUES_A_THREAD)
    return out
