"""out = x @ weight.T for a few rows of x, where reading the weight is most of the time.

Each thread copies x into the order in which codes are cheapest to decode, then takes its share of the weight's rows.
A vector's lanes run along K. Codes go from memory through registers into the sums, and are never stored widened.
"""

import itertools
import operator
from collections.abc import Sequence

from narrowcast.formats.elements import E4M3
from narrowcast.kernels.cpu import decode
from narrowcast.kernels.cpu.codegen.function import Function, Variable, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import (
    load_within,
    multiply_add,
    pair,
    power_of_two,
    prefetch,
    reduce_each,
)
from narrowcast.kernels.cpu.finish import HALF_BYTES, SPAN, TERMS_BYTES, finish_row, halves_of, read_terms
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.operands import Coding, Operands, read_operands, row_addresses, scratch_of, share
from narrowcast.kernels.cpu.plain import exponent_shift, read_row, size_of
from narrowcast.kernels.cpu.streams import Stream, stream_of

PASS_ROWS = 16  # of x, for each pass over the weight
_K_MULTIPLE = 256  # every step along K divides it
_LINE = 64
# How far ahead codes are fetched into the second-level cache, and from there into the first. On Zen 4, fetching
# straight into the first is a fifth slower, and leaving out the second step up to a tenth.
_FAR_BYTES, _NEAR_BYTES = 4096, 512
# Rows of x to rows of the weight in a tile, by the number of registers.
_TILES = {32: {1: 4, 2: 4, 4: 4, 8: 2}, 16: {1: 2, 2: 2, 4: 2}}


def most_rows(isa: InstructionSet) -> int:
    return max(_TILES[isa.registers])


def scratch_bytes(m: int, k: int) -> int:
    """For one thread's decoded scales, which take at most a row and a few lines, and its copy of x in whole tiles."""
    rows = 1 + min(1 << (m - 1).bit_length(), PASS_ROWS)
    return rows * (4 * (k + -k % _K_MULTIPLE) + _LINE) + 8 * _LINE


def _row_stride(k: Value) -> Value:
    return k.round_up(_K_MULTIPLE) * 4 + _LINE  # the odd line keeps rows out of each other's cache sets


@routine
def few_rows(f: Function, coding: Coding, is_wide: bool) -> None:
    """`is_wide` asks for the wide stream, and `most_rows` must then be 1."""
    begin, end, arguments = f.parameters(3)
    given, tiles = read_operands(arguments), [1] if is_wide else list(_TILES[f.isa.registers])
    stream = stream_of(coding.element, f.isa, is_wide)
    halves, stride, room = halves_of(given), _row_stride(given.k), scratch_of(given, begin)
    staged = room + stride + 8 * _LINE
    width, span = given.n // halves, halves.like(SPAN) // halves
    start, stop = share(begin, end, given.threads, width, 16)
    sums, terms, shifts = f.buffer(PASS_ROWS * SPAN * 4), f.buffer(TERMS_BYTES), f.buffer(PASS_ROWS * 8)

    def tile_height(rows: Value) -> Value:
        height = rows.like(1)
        for each in tiles[1:]:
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
            _reorder(staged + row * stride, given.k.round_up(stream.step), shift, coding, stream)
        for first in f.range(start, stop, span):
            count = (stop - first).min(span)
            for half in f.range(0, halves):
                for row in f.range(0, rows, given.most_rows):
                    height, tile_sums = tile_height(rows - row), sums + row * (SPAN * 4) + half * HALF_BYTES
                    x_rows = staged + row * stride
                    for each in tiles:
                        with f.when(height.equals(each)):
                            multiply = multiply_rows(f.isa, coding, each, is_wide)
                            f.call(multiply, tile_sums, arguments, x_rows, room, first + half * width, count)
            f.call(read_terms(f.isa), terms, arguments, first, count)
            for row in f.range(0, rows):
                out_index, shift = (top + row) * width + first, (shifts + row * 8).load(I64)
                f.call(finish_row(f.isa), sums + row * (SPAN * 4), terms, arguments, out_index, count, shift)


def _reorder(row: Value, count: Value, shift: Value, coding: Coding, stream: Stream) -> None:
    """In place. x also takes on the power of two that decoded codes and scales lack."""
    f = row.function
    missing = stream.missing_exponent + (decode.missing_exponent(E4M3) if coding.scale_type == "e4m3" else 0)
    factor = power_of_two(shift + missing)
    for at in f.range(0, count, stream.step):
        values = (row + at * 4).load(F32[stream.step]) * factor
        if stream.are_pairs:
            (row + at * 2).store(pair(values.shuffle(stream.order[::2]), values.shuffle(stream.order[1::2])))
        else:
            (row + at * 4).store(values.shuffle(stream.order))


@routine
def multiply_rows(f: Function, coding: Coding, height: int, is_wide: bool) -> None:
    """The sums of `height` staged rows of x with `count` rows of the weight. `room` is for their decoded scales."""
    out, arguments, staged, room, first, count = f.parameters(6)
    given, vector, stream = read_operands(arguments), F32[f.isa.lanes], stream_of(coding.element, f.isa, is_wide)
    width, row_bytes = _TILES[f.isa.registers][height], coding.code_bytes(given.k)
    step_bytes = stream.step * coding.element.bits // 8
    x_rows = [staged + _row_stride(given.k) * row for row in range(height)]
    # A tile's rows lie a run apart, so that memory is read as a few long streams, which it serves fastest.
    run = count.ceil_div(width)
    distance = count.like(_FAR_BYTES).ceil_div(row_bytes).min(run)
    for row in f.range(0, run):
        codes, stored_scales = zip(
            *(row_addresses(given, coding, first + row + run * at) for at in range(width)), strict=True
        )
        # Near its end, a run prefetches for the same run of the next call.
        rows_ahead = distance + (row + distance < run).choose(0, count - run)
        scale_rows = [] if is_wide else _float_scales(given, coding, stored_scales, rows_ahead, room)
        sums = [[f.variable(f.constant(vector, 0)) for _ in range(height)] for _ in range(width)]
        for index in f.range(0, given.k.ceil_div(stream.step)):
            at = index * step_bytes
            for each, line in itertools.product(codes, range(0, step_bytes, _LINE)):
                prefetch(each + (rows_ahead * row_bytes + at) + line)
                prefetch(each + at + (_NEAR_BYTES + line), level=1)
            loaded = load_within([each + at for each in codes], I8[step_bytes], row_bytes - at)
            if is_wide:
                scales = _scales_of_step(given, coding, stored_scales, rows_ahead, index, stream.step)
            else:
                scales = [_scales_of_lanes(each, index, stream.step, coding) for each in scale_rows]
            xs = [each + index * (stream.step * (2 if stream.are_pairs else 4)) for each in x_rows]
            _add_products(stream, loaded, scales, xs, sums)
        by_x_row = [each.value for column in zip(*sums, strict=True) for each in column]
        for start in range(0, len(by_x_row), vector.lanes):
            some = by_x_row[start : start + vector.lanes]
            for place, total in enumerate(reduce_each(some, operator.add).split(1)[: len(some)], start):
                (out + (row + run * (place % width) + place // width * SPAN) * 4).store(total)


def _float_scales(
    given: Operands[Value], coding: Coding, rows: Sequence[Value], rows_ahead: Value, room: Value
) -> Sequence[Value]:
    """The addresses of these rows' block scales as float32. Decoding them ahead fills every lane with another."""
    if coding.scale_type is None:
        return []
    if coding.scale_type == "float32":
        return rows
    f, count = room.function, given.k.ceil_div(coding.block)
    type = I8[2 * f.isa.lanes]
    targets = [room + count.round_up(type.lanes) * (4 * at) for at in range(len(rows))]
    for at in f.range(0, count, type.lanes):
        for row in rows:
            prefetch(row + (rows_ahead * count + at))
        for target, data in zip(targets, load_within([row + at for row in rows], type, count - at), strict=True):
            (target + at * 4).store(decode.decode_scales(data, coding))
    return targets


def _scales_of_step(
    given: Operands[Value], coding: Coding, rows: Sequence[Value], rows_ahead: Value, index: Value, step: int
) -> list[Value]:
    """Each row's one-byte scales, decoded into their lanes."""
    lanes, count, blocks = index.function.isa.lanes, given.k.ceil_div(coding.block), step // coding.block
    at = index * blocks
    for row in rows:
        prefetch(row + (rows_ahead * count + at), level=1)
    loaded = load_within([row + at for row in rows], I8[blocks], count - at)
    return [decode.decode_scales(each.shuffle(_blocks_of_lanes(blocks, lanes)), coding) for each in loaded]


def _blocks_of_lanes(blocks: int, lanes: int) -> list[int]:
    return [lane * blocks // lanes for lane in range(lanes)]


def _scales_of_lanes(row: Value, index: Value, step: int, coding: Coding) -> Value:
    lanes = row.function.isa.lanes
    if step <= coding.block:
        return (row + index // (coding.block // step) * 4).load(F32).broadcast(lanes)
    blocks = step // coding.block
    return (row + index * (4 * blocks)).load(F32[blocks]).shuffle(_blocks_of_lanes(blocks, lanes))


def _add_products(
    stream: Stream, loaded: list[Value], scales: list[Value], x_rows: list[Value], sums: list[list[Variable]]
) -> None:
    """One step. Scales multiply whichever are fewer: the decoded vectors, or the step's own sums."""
    vector = F32[x_rows[0].function.isa.lanes]
    vectors = zip(*map(stream.vectors, loaded), strict=True)
    if scales and (stream.are_pairs or len(x_rows) <= min(2, stream.step // vector.lanes - 1)):
        decoded = vectors if len(x_rows) == 1 else list(vectors)
        for at, x_row in enumerate(x_rows):
            parts = [scale.like(0) for scale in scales]
            for place, values in enumerate(decoded):
                x = (x_row + place * vector.nbytes).load(vector)
                parts = [multiply_add(w, x, part, stream.are_pairs) for w, part in zip(values, parts, strict=True)]
            for part, scale, row_sums in zip(parts, scales, sums, strict=True):
                row_sums[at].value = part.fma(scale, row_sums[at].value)
        return
    for place, values in enumerate(vectors):
        scaled = tuple(map(operator.mul, values, scales)) if scales else values
        for at, x_row in enumerate(x_rows):
            x = (x_row + place * vector.nbytes).load(vector)
            for w, row_sums in zip(scaled, sums, strict=True):
                row_sums[at].value = multiply_add(w, x, row_sums[at].value, stream.are_pairs)
