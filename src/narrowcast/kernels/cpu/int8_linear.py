"""The product of two INT8 operands, arranged as in many_rows.py with four codes in a word.

VNNI multiplies unsigned bytes by signed ones. So the weight's codes are raised by 128 as they are copied into the slab,
and each sum starts from -128 times the sum of x's row.
"""

from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.int8_linear import Int8Call
from narrowcast.kernels.cpu import many_rows
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I32, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import deal, load_up_to, prefetch
from narrowcast.kernels.cpu.finish import SPAN, TERMS_BYTES, halves_of, read_terms
from narrowcast.kernels.cpu.groups import group_operands
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.linear import most_threads
from narrowcast.kernels.cpu.many_rows import DEPTH, PASS_ROWS, SLAB_STRIDE, SUMS_STRIDE
from narrowcast.kernels.cpu.operands import EPILOGUE_CODES, Operands, read_operands, scratch_of, share
from narrowcast.kernels.cpu.plain import TYPE_CODES
from narrowcast.kernels.cpu.tiles import add_byte_products, tile_outputs, tile_registers

_STARTS_BYTES = 4 * PASS_ROWS
_LINE = 64


def _starts(given: Operands[Value]) -> Value:
    """Of each row's sums. They follow staged x."""
    return given.workspace + given.shared_bytes - _STARTS_BYTES


@routine
def stage_codes(f: Function) -> None:
    begin, end, arguments = f.parameters(3)
    given, lanes = read_operands(arguments), f.isa.lanes
    start, stop = share(begin, end, given.threads, given.m, lanes)
    for top in f.range(start, stop, lanes):
        (given.workspace + top * 8).store(f.constant(I64[lanes], 0))  # no row is shifted
        rows = [given.x + (top + lane).min(given.m - 1) * given.k for lane in range(lanes)]
        total = f.variable(f.constant(I32[lanes], 0))
        for col in f.range(0, given.k, 4 * lanes):
            place = many_rows.panel_at(given, col // 4, top)
            for at, word in enumerate(deal([(row + col).load(I32[lanes]) for row in rows])):
                (place + many_rows.panel_rows(given, top) * (at * 4)).store(word)
                total.value = add_byte_products(word.like(0x01010101), word, total.value)
        (_starts(given) + top * 4).store(total.value * -128)


@routine
def multiply_codes(f: Function) -> None:
    begin, end, arguments = f.parameters(3)
    given, outputs, lanes = read_operands(arguments), tile_outputs(f.isa, True), f.isa.lanes
    halves, sums, terms = halves_of(given), scratch_of(given, begin), f.buffer(TERMS_BYTES)
    slab, width, span = sums + SPAN * SUMS_STRIDE, given.n // halves, halves.like(SPAN) // halves
    start, stop = share(begin, end, given.threads, width, outputs)
    for first in f.range(start, stop, span):
        count = (stop - first).min(span)
        f.call(read_terms(f.isa), terms, arguments, first, count)
        for output in f.range(sums, slab, SUMS_STRIDE):
            for row in f.range(0, given.m, lanes):
                (output + row * 4).store((_starts(given) + row * 4).load(I32[lanes]))
        with tile_registers(f, True):
            for left in f.range(0, given.k, 4 * DEPTH):
                cols = (given.k - left).min(4 * DEPTH)
                for half in f.range(0, halves):
                    for at in f.range(0, count, outputs):
                        _copy_unsigned(slab, given, first + half * width + at, outputs, left, cols)
                        tile = sums + (half * (SPAN // 2) + at) * SUMS_STRIDE
                        many_rows.multiply_panels(given, tile, slab, left // 4, cols // 4, True)
        for row in f.range(0, given.m, lanes):
            scales = load_up_to(given.int8_scales + row * 4, F32[lanes], (given.m - row) * 4)
            for place in f.range(sums + row * 4, slab, SUMS_STRIDE):
                place.store(place.load(I32[lanes]).to(F32) * scales)
        f.call(many_rows.finish_span(f.isa), sums, terms, arguments, first, count, width)


def _copy_unsigned(slab: Value, given: Operands[Value], top: Value, rows: int, left: Value, cols: Value) -> None:
    f = slab.function
    for row in f.range(0, rows):
        source = given.codes + (top + row).min(given.n - 1) * given.k + left
        for col in f.range(0, cols, _LINE):
            prefetch(source + col + given.k * rows)
            (slab + row * SLAB_STRIDE + col).store((source + col).load(I8[_LINE]) ^ -128)


def kernels(call: Int8Call, isa: InstructionSet) -> list[Function]:
    return [stage_codes(isa), multiply_codes(isa)]


def run(call: Int8Call, isa: InstructionSet, tile: Tile | None) -> None:
    x, out, bias = call.x, call.out, call.bias
    assert isinstance(x, Parts)
    assert isinstance(out, Tensor)
    for expert, group in group_operands(x.codes, call.weight, call.offsets, out):
        group = group._replace(epilogue=EPILOGUE_CODES[call.epilogue], scratch_bytes=many_rows.scratch_bytes(0))
        if bias is not None:
            address = bias.data_ptr() + expert * group.n * bias.element_size()
            group = group._replace(bias=address, bias_type=TYPE_CODES[bias.dtype])
        first = (group.x - x.codes.data_ptr()) // group.k
        for top in range(0, group.m, PASS_ROWS):
            rows = min(group.m - top, PASS_ROWS)
            one_pass = group._replace(
                x=group.x + top * group.k,
                int8_scales=x.scales.data_ptr() + (first + top) * 4,
                out=group.out + top * out.shape[1] * out.element_size(),
                m=rows,
                shared_bytes=many_rows.staged_bytes(rows, group.k // 4, False) + _STARTS_BYTES,
            )
            launch(kernels(call, isa), one_pass, most_threads(one_pass))
