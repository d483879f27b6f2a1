"""out = x @ weight.T for a few rows of x, where reading the weight is most of the time.

Each thread copies x into the order in which codes are cheapest to decode, then takes its share of the weight's rows.
A vector's lanes run along K. Codes go from memory through registers into the sums, and are never stored widened.
"""

import operator
from collections.abc import Iterator, Sequence

from narrowcast.formats.elements import E2M1, E4M3
from narrowcast.kernels.cpu import decode
from narrowcast.kernels.cpu.codegen.function import Function, Variable, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I32, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import (
    deal,
    load_within,
    multiply_add,
    pair,
    power_of_two,
    prefetch,
    reduce_each,
)
from narrowcast.kernels.cpu.finish import HALF_BYTES, SPAN, TERMS_BYTES, finish_row, halves_of, read_terms
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.operands import CHUNK, Coding, Operands, read_operands, row_addresses, scratch_of, share
from narrowcast.kernels.cpu.plain import exponent_shift, read_row, size_of

PASS_ROWS = 16  # of x, for each pass over the weight
_K_MULTIPLE = 128  # every step along K divides it
_LINE = 64
# Rows of x to rows of the weight in a tile, by the number of registers.
_TILES = {32: {1: 4, 2: 4, 4: 4, 8: 2}, 16: {1: 2, 2: 2, 4: 2}}


def most_rows(isa: InstructionSet) -> int:
    return max(_TILES[isa.registers])


def scratch_bytes(m: int, k: int) -> int:
    """For one thread's copy of x, with rows of zeros up to a whole tile."""
    return min(1 << (m - 1).bit_length(), PASS_ROWS) * (4 * (k + -k % _K_MULTIPLE) + _LINE)


def _row_stride(k: Value) -> Value:
    return k.round_up(_K_MULTIPLE) * 4 + _LINE  # the odd line keeps rows out of each other's cache sets


@routine
def few_rows(f: Function, coding: Coding, as_pairs: bool) -> None:
    """`as_pairs` is for FP4 weights and bf16 x."""
    begin, end, arguments = f.parameters(3)
    given, tiles = read_operands(arguments), _TILES[f.isa.registers]
    halves, stride, staged = halves_of(given), _row_stride(given.k), scratch_of(given, begin)
    width, span = given.n // halves, halves.like(SPAN) // halves
    start, stop = share(begin, end, given.threads, width, 16)
    sums, terms, shifts = f.buffer(PASS_ROWS * SPAN * 4), f.buffer(TERMS_BYTES), f.buffer(PASS_ROWS * 8)

    def tile_height(rows: Value) -> Value:
        height = rows.like(1)
        for each in list(tiles)[1:]:
            height = (rows.min(given.most_rows) > each // 2).choose(each, height)
        return height

    for top in f.range(0, given.m, PASS_ROWS):
        rows = (given.m - top).min(PASS_ROWS)
        whole = rows - rows % given.most_rows
        for row in f.range(0, whole + (rows > whole).choose(tile_height(rows - whole), 0)):
            source = given.x + (top + row) * given.k * size_of(given.x_type)
            count, padded = (row < rows).choose(given.k, 0), given.k.round_up(_K_MULTIPLE)
            shift = exponent_shift(f.call(read_row(f.isa), staged + row * stride, source, given.x_type, count, padded))
            (shifts + row * 8).store(shift)
            _reorder(staged + row * stride, padded, shift, coding, as_pairs)
        for first in f.range(start, stop, span):
            count = (stop - first).min(span)
            for half in f.range(0, halves):
                for row in f.range(0, rows, given.most_rows):
                    height, tile_sums = tile_height(rows - row), sums + row * (SPAN * 4) + half * HALF_BYTES
                    for each in tiles:
                        with f.when(height.equals(each)):
                            multiply = multiply_rows(f.isa, coding, as_pairs, each)
                            f.call(multiply, tile_sums, arguments, staged + row * stride, first + half * width, count)
            f.call(read_terms(f.isa), terms, arguments, first, count)
            for row in f.range(0, rows):
                out_index, shift = (top + row) * width + first, (shifts + row * 8).load(I64)
                f.call(finish_row(f.isa), sums + row * (SPAN * 4), terms, arguments, out_index, count, shift)


def _reorder(row: Value, count: Value, shift: Value, coding: Coding, as_pairs: bool) -> None:
    """In place. x also takes on the power of two that decoded codes and scales lack."""
    f, vector = row.function, F32[row.function.isa.lanes]
    steps, missing = 1, decode.missing_exponent(coding.element)
    if coding.element == E2M1:
        steps, missing = 8, decode.missing_exponent(E4M3) if coding.scale_type == "e4m3" else 0
    factor = power_of_two(shift + missing).broadcast(vector.lanes)
    for at in f.range(0, count, steps * vector.lanes):
        values = deal([(row + at * 4 + step * vector.nbytes).load(vector) * factor for step in range(steps)])
        for step, each in enumerate(map(pair, values[:4], values[4:]) if as_pairs else values):
            (row + at * (2 if as_pairs else 4) + step * vector.nbytes).store(each)


@routine
def multiply_rows(f: Function, coding: Coding, as_pairs: bool, height: int) -> None:
    """The sums of `height` staged rows of x with `count` rows of the weight."""
    out, arguments, staged, first, count = f.parameters(5)
    given, vector = read_operands(arguments), F32[f.isa.lanes]
    width, is_fp4 = _TILES[f.isa.registers][height], coding.element == E2M1
    x_rows = [staged + _row_stride(given.k) * row for row in range(height)]
    step = 8 * vector.lanes if is_fp4 else CHUNK
    for row in f.range(0, count, width):
        rows = [row_addresses(given, coding, first + row + at) for at in range(width)]
        sums = [[f.variable(f.constant(vector, 0)) for _ in range(height)] for _ in range(width)]
        for index in f.range(0, given.k.ceil_div(step)):
            _prefetch_next_rows(given, coding, rows[0][0], width, index, step * coding.element.bits // 8)
            if is_fp4:
                _add_fp4(given, coding, as_pairs, rows, x_rows, index, sums)
            else:
                _add_chunk(given, coding, rows, x_rows, index, sums)
        by_x_row = [each.value for column in zip(*sums, strict=True) for each in column]
        for start in range(0, len(by_x_row), vector.lanes):
            some = by_x_row[start : start + vector.lanes]
            for at, totals in enumerate(reduce_each(some, operator.add).split(width)[: len(some) // width]):
                (out + row * 4 + (start // width + at) * SPAN * 4).store(totals)


def _prefetch_next_rows(
    given: Operands[Value], coding: Coding, codes: Value, width: int, index: Value, step_bytes: int
) -> None:
    """The next tile's codes, in the order of their addresses. Rows are too short for the processor to see ahead."""
    ahead = codes + coding.code_bytes(given.k) * width + index * (width * step_bytes)
    for offset in range(0, width * step_bytes, _LINE):
        prefetch(ahead + offset)


def _add_fp4(
    given: Operands[Value],
    coding: Coding,
    as_pairs: bool,
    rows: Sequence[tuple[Value, Value]],
    x_rows: Sequence[Value],
    index: Value,
    sums: list[list[Variable]],
) -> None:
    """One vector of codes from each row. A lane's eight codes lie in one block, so its scale is the lane's."""
    lanes = index.function.isa.lanes
    blocks, vector = 8 * lanes // coding.block, F32[lanes]
    code_at, scale_at = index * vector.nbytes, index * blocks
    codes_left, scales_left = coding.code_bytes(given.k) - code_at, given.k.ceil_div(coding.block) - scale_at
    loads = [(codes + code_at, I32[lanes], codes_left) for codes, _ in rows]
    loads += [(scales + scale_at, I8[blocks], scales_left) for _, scales in rows]
    loaded = load_within(codes_left >= vector.nbytes, loads)
    weights = [decode.decode_fp4_lanes(words, as_pairs) for words in loaded[: len(rows)]]
    spread = [lane * 8 // coding.block for lane in range(lanes)]
    scales = [decode.decode_scales(data.shuffle(spread), coding) for data in loaded[len(rows) :]]
    steps = 4 if as_pairs else 8
    _add_products(weights, scales, [x + code_at * steps for x in x_rows], steps, sums, as_pairs)


def _add_chunk(
    given: Operands[Value],
    coding: Coding,
    rows: Sequence[tuple[Value, Value]],
    x_rows: Sequence[Value],
    index: Value,
    sums: list[list[Variable]],
) -> None:
    """CHUNK codes from each row, which share a scale."""
    lanes, type = index.function.isa.lanes, decode.chunk_type(coding.element)
    at = index * type.nbytes
    left = coding.code_bytes(given.k) - at
    loaded = load_within(left >= type.nbytes, [(codes + at, type, left) for codes, _ in rows])
    weights = [iter(decode.decode(data, coding.element).split(lanes)) for data in loaded]
    scales = None
    if coding.scale_type is not None:
        scale_at = index // (coding.block // CHUNK) * coding.scale_bytes
        scales = [decode.load_scale(row + scale_at, coding).broadcast(lanes) for _, row in rows]
    _add_products(weights, scales, [x + index * (CHUNK * 4) for x in x_rows], CHUNK // lanes, sums, False)


def _add_products(
    weights: list[Iterator[Value]],
    scales: list[Value] | None,
    x_rows: list[Value],
    steps: int,
    sums: list[list[Variable]],
    as_pairs: bool,
) -> None:
    """Scales multiply whichever are fewer: the decoded vectors, or the sums of these steps."""
    vector = F32[x_rows[0].function.isa.lanes]
    if scales is not None and (as_pairs or len(x_rows) <= min(2, steps - 1)):
        decoded = weights if len(x_rows) == 1 else list(map(list, weights))
        for at, x_row in enumerate(x_rows):
            partials = [scale.like(0) for scale in scales]
            for step, values in enumerate(zip(*decoded, strict=True)):
                x = (x_row + step * vector.nbytes).load(vector)
                partials = [
                    multiply_add(value, x, each, as_pairs) for value, each in zip(values, partials, strict=True)
                ]
            for partial, scale, row_sums in zip(partials, scales, sums, strict=True):
                row_sums[at].value = partial.fma(scale, row_sums[at].value)
        return
    for step, values in enumerate(zip(*weights, strict=True)):
        scaled = values if scales is None else tuple(map(operator.mul, values, scales))
        for at, x_row in enumerate(x_rows):
            x = (x_row + step * vector.nbytes).load(vector)
            for value, row_sums in zip(scaled, sums, strict=True):
                row_sums[at].value = value.fma(x, row_sums[at].value)
