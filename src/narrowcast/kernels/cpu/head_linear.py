"""`head_linear`. A task is one head: it widens a few of its rows at a time to float32, and takes all tokens through."""

import collections

from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.head_linear import HeadCall
from narrowcast.kernels.cpu.blocks import MOST_ROWS, Block
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.norm import address, type_code
from narrowcast.kernels.cpu.operands import (
    CHUNK,
    NO_OPERANDS,
    Coding,
    Operands,
    matrix_operands,
    read_words,
    scratch_of,
    share,
)
from narrowcast.kernels.cpu.plain import read_row, size_of, write_row

# The weight's own come first. A plain one is at `codes`. A thread's scratch has rows of `row_bytes`: a block of the
# weight, then each token's inputs, and then its sums.
_MORE = ("row_bytes", "heads", "token_step", "head_step", "inputs", "outputs", "is_keys")
_Operands = collections.namedtuple("_Operands", Operands._fields + _MORE)  # type: ignore[misc]


@routine
def head_linear(f: Function, coding: Coding | None) -> None:
    begin, end, arguments = f.parameters(3)
    given = read_words(_Operands, arguments)
    is_keys, row_bytes = given.is_keys.differs(0), given.row_bytes
    block = Block(scratch_of(given, begin), row_bytes)
    inputs, rank, head_rows = block.row(MOST_ROWS), given.k, given.n // given.heads
    sums, count = inputs + row_bytes * given.m, is_keys.choose(given.inputs, given.outputs)
    for head in f.range(*share(begin, end, given.threads, given.heads)):
        for token in f.range(0, given.m):
            source = given.x + token * given.token_step + head * given.head_step
            f.call(read_row(f.isa), inputs + token * row_bytes, source, given.x_type, given.inputs, given.inputs)
            f.call(read_row(f.isa), sums + token * row_bytes, source, given.x_type, 0, given.outputs)
        top = head * head_rows + is_keys.choose(0, head_rows - count)
        for first in f.range(0, count, f.isa.lanes):
            used, step = (count - first).min(f.isa.lanes), rank * size_of(given.x_type)
            if coding is None:
                block.read(given.codes + (top + first) * step, step, given.x_type, used, rank)
            else:
                block.widen(coding, arguments, top + first, used, rank)
            for token in f.range(0, given.m):
                x, out = inputs + token * row_bytes, sums + token * row_bytes
                for adds_rows in f.branches(is_keys):
                    if adds_rows:
                        block.add_to(out, 1, x + first * 4, rank)
                    else:
                        (out + first * 4).store(block.products(x, rank))
        for token in f.range(0, given.m):
            target = given.out + (token * given.heads + head) * given.outputs * size_of(given.x_type)
            f.call(write_row(f.isa), target, given.x_type, sums + token * row_bytes, given.outputs)


def kernels(call: HeadCall, isa: InstructionSet) -> list[Function]:
    return [head_linear(isa, Coding.of(call.weight.format) if isinstance(call.weight, Parts) else None)]


def run(call: HeadCall, isa: InstructionSet, tile: Tile | None) -> None:
    x, weight, (tokens, heads, outputs) = call.x, call.weight, call.out.shape
    if isinstance(weight, Parts):
        matrix = matrix_operands(weight := weight.map(Tensor.contiguous))
    else:
        matrix = NO_OPERANDS._replace(codes=address(weight), n=len(weight), k=weight.shape[1])
    row_bytes = 4 * CHUNK * ceil_div(max(x.shape[2], outputs), CHUNK)
    matrix = matrix._replace(x=address(x), out=address(call.out), m=tokens, x_type=type_code(x))
    matrix = matrix._replace(scratch_bytes=row_bytes * (MOST_ROWS + 2 * tokens))
    steps = (stride * x.itemsize for stride in x.stride()[:2])
    words = (*matrix, row_bytes, heads, *steps, x.shape[2], outputs, call.role == "keys")
    launch(kernels(call, isa), _Operands._make(words), heads)
