"""out = x @ weight.T, or x @ weight, for up to PASS_ROWS rows of x, where multiplying is most of the time.

First x is transposed, so that a vector's lanes are rows of x. Each thread then takes its share of the outputs. It
widens a slab of the weight that fits the first-level cache, and multiplies each of the slab's values by vectors of x.
Since those values are read one by one, the weight needs no order of its own.

A "word" is 32 bits along the summed dimension: one float32 value, or two bf16 values where the kernel works in pairs.
"""

from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I32, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import deal, load_up_to, pair, power_of_two
from narrowcast.kernels.cpu.finish import HALF_BYTES, SPAN, TERMS_BYTES, finish_row, halves_of, read_terms
from narrowcast.kernels.cpu.operands import (
    CHUNK,
    Coding,
    Operands,
    read_operands,
    row_addresses,
    row_scale,
    scratch_of,
    share,
)
from narrowcast.kernels.cpu.plain import exponent_shift, read_row, size_of
from narrowcast.kernels.cpu.tiles import PANEL_VECTORS, multiply_tile, tile_outputs, tile_registers
from narrowcast.kernels.cpu.widen import widen

PASS_ROWS = 512  # each pass widens the weight again, and 256 is 9% slower on Zen 4
DEPTH = 256  # words in a slab's row
_LINE = 64  # an odd line in each stride keeps rows out of each other's cache sets
SUMS_STRIDE = 4 * PASS_ROWS + _LINE
SLAB_STRIDE = 4 * DEPTH + _LINE
_TRANSPOSED_COLS = SPAN // 2  # of the weight, in a slab for x @ weight
_SHIFTS_BYTES = 8 * PASS_ROWS  # staged x starts with each row's `exponent_shift`

# bf16 instructions take subnormals for zeros. A row whose MX scales are all under 2^-40 is widened 2^64 times larger.
LEAST_MX_SCALE, _LIFT = 127 - 40, 2.0**64


def staged_bytes(m: int, depth: int, as_pairs: bool) -> int:
    words = -(-depth // 2) if as_pairs else depth
    return _SHIFTS_BYTES + 4 * (words + -words % DEPTH) * (m + -m % 32)


def scratch_bytes(depth: int) -> int:
    """For one thread: a vector's worth of x's rows as float32, and later its sums and slab."""
    return max(16 * (4 * (depth + -depth % CHUNK) + _LINE), SPAN * SUMS_STRIDE + SLAB_STRIDE * _TRANSPOSED_COLS)


def panel_at(given: Operands[Value], word: Value, row: Value) -> Value:
    """Staged x is [words / DEPTH, panels, DEPTH, rows of a panel], so that each slab meets one run of memory."""
    height = PANEL_VECTORS * row.function.isa.lanes
    panel = word // DEPTH * given.m.ceil_div(height) + row // height
    place = panel * DEPTH * height + word % DEPTH * panel_rows(given, row) + row % height
    return given.workspace + _SHIFTS_BYTES + place * 4


def panel_rows(given: Operands[Value], row: Value) -> Value:
    """Of the panel that holds a row. The last may be one vector: with gaps, it would crowd half of the cache's sets."""
    lanes = row.function.isa.lanes
    return (given.m - (row - row % (PANEL_VECTORS * lanes)) > lanes).choose(PANEL_VECTORS * lanes, lanes)


@routine
def stage_x(f: Function, as_pairs: bool, is_transposed: bool) -> None:
    begin, end, arguments = f.parameters(3)
    given, lanes = read_operands(arguments), f.isa.lanes
    depth = given.n if is_transposed else given.k
    padded, copy = depth.round_up(CHUNK), scratch_of(given, begin)
    stride, factors = padded * 4 + _LINE, f.buffer(4 * lanes)
    start, stop = share(begin, end, given.threads, given.m, lanes)
    for top in f.range(start, stop, lanes):
        for lane in f.range(0, lanes):
            row = top + lane
            source, count = given.x + row * depth * size_of(given.x_type), (row < given.m).choose(depth, 0)
            shift = exponent_shift(f.call(read_row(f.isa), copy + lane * stride, source, given.x_type, count, padded))
            (given.workspace + row * 8).store(shift)
            (factors + lane * 4).store(power_of_two(shift))
        factor = factors.load(F32[lanes])
        for col in f.range(0, padded, lanes):
            words = [each * factor for each in _transposed(copy + col * 4, stride)]
            place = panel_at(given, col >> int(as_pairs), top)
            for at, word in enumerate(map(pair, words[::2], words[1::2]) if as_pairs else words):
                (place + panel_rows(given, top) * (at * 4)).store(word)


def _transposed(corner: Value, stride: Value | int) -> list[Value]:
    lanes = corner.function.isa.lanes
    return deal([(corner + stride * row).load(F32[lanes]) for row in range(lanes)])


@routine
def many_rows(f: Function, coding: Coding, as_pairs: bool) -> None:
    """x @ weight.T. The weight's row scales apply to the sums, so that a slab is exact in bf16."""
    begin, end, arguments = f.parameters(3)
    given, outputs, per_word = read_operands(arguments), tile_outputs(f.isa, as_pairs), 2 if as_pairs else 1
    halves, sums = halves_of(given), scratch_of(given, begin)
    slab, terms, lifts = sums + SPAN * SUMS_STRIDE, f.buffer(TERMS_BYTES), f.buffer(4 * SPAN)
    width, span = given.n // halves, halves.like(SPAN) // halves
    start, stop = share(begin, end, given.threads, width, outputs)
    for first in f.range(start, stop, span):
        count = (stop - first).min(span)
        f.call(read_terms(f.isa), terms, arguments, first, count)
        for half in f.range(0, halves):
            for at in f.range(0, count.round_up(outputs)):
                lift, place = f.constant(F32, 1), half * HALF_BYTES + at * 4
                if as_pairs and coding.scale_type == "e8m0":
                    lift = _lift(given, coding, first + half * width + at)
                    (terms + place).store((terms + place).load(F32) / lift)
                (lifts + place).store(lift)
        _clear(sums, given.m)
        with tile_registers(f, as_pairs):
            for left in f.range(0, given.k, DEPTH * per_word):
                cols = (given.k - left).min(DEPTH * per_word).round_up(CHUNK)
                for half in f.range(0, halves):
                    for at in f.range(0, count, outputs):
                        place, top = half * (SPAN // 2) + at, first + half * width + at
                        piece = (top, outputs, left, cols, lifts + place * 4)
                        f.call(widen(f.isa, coding, as_pairs), slab, SLAB_STRIDE, arguments, *piece)
                        multiply_panels(
                            given, sums + place * SUMS_STRIDE, slab, left // per_word, cols // per_word, as_pairs
                        )
        f.call(finish_span(f.isa), sums, terms, arguments, first, count, width)


@routine
def many_rows_transposed(f: Function, coding: Coding, as_pairs: bool) -> None:
    """x @ weight, where x is [m, n]. Pairs are for weights whose rows share their scale, which applies to the sums."""
    begin, end, arguments = f.parameters(3)
    given, outputs, per_word = read_operands(arguments), tile_outputs(f.isa, as_pairs), 2 if as_pairs else 1
    sums, terms = scratch_of(given, begin), f.buffer(TERMS_BYTES)
    slab = sums + SPAN * SUMS_STRIDE
    terms.store((row_scale(given, given.n.like(0)) if as_pairs else f.constant(F32, 1)).broadcast(SPAN))
    (terms + 4 * SPAN).store(f.constant(F32[SPAN], 0))
    start, stop = share(begin, end, given.threads, given.k, CHUNK)
    for first in f.range(start, stop, SPAN):
        count = (stop - first).min(SPAN)
        _clear(sums, given.m)
        with tile_registers(f, as_pairs):
            for top in f.range(0, given.n, DEPTH * per_word):
                rows = (given.n - top).min(DEPTH * per_word).round_up(CHUNK)
                for left in f.range(0, count, _TRANSPOSED_COLS):
                    cols = (count - left).min(_TRANSPOSED_COLS)
                    f.call(widen_transposed(f.isa, coding, as_pairs), slab, arguments, top, rows, first + left, cols)
                    for at in f.range(0, cols, outputs):
                        tile = (sums + (left + at) * SUMS_STRIDE, slab + at * SLAB_STRIDE)
                        multiply_panels(given, *tile, top // per_word, rows // per_word, as_pairs)
        f.call(finish_span(f.isa), sums, terms, arguments, first, count, given.k)


@routine
def widen_transposed(f: Function, coding: Coding, as_pairs: bool) -> None:
    """A slab whose rows are the weight's columns, with zeros past the weight's last row."""
    slab, arguments, top, rows, left, cols = f.parameters(6)
    given, vector, per_word = read_operands(arguments), F32[f.isa.lanes], 2 if as_pairs else 1
    height, stride = vector.lanes * per_word, 4 * _TRANSPOSED_COLS
    values, factors = f.buffer(height * stride), f.buffer(4 * height)
    for row in f.range(0, rows, height):
        used = (given.n - top - row).min(height).max(0)
        for at in f.range(0, used):
            (factors + at * 4).store(f.constant(F32, 1) if as_pairs else row_scale(given, top + row + at))
        f.call(widen(f.isa, coding, False), values, stride, arguments, top + row, used, left, cols, factors)
        for at in f.range(used * stride, height * stride, vector.nbytes):
            (values + at).store(f.constant(vector, 0))
        for col in f.range(0, cols, vector.lanes):
            words = [(values + col * 4 + at * stride).load(vector) for at in range(height)]
            for lane, column in enumerate(deal(list(map(pair, words[::2], words[1::2])) if as_pairs else words)):
                (slab + (col + lane) * SLAB_STRIDE + row * (4 // per_word)).store(column)


def _lift(given: Operands[Value], coding: Coding, row: Value) -> Value:
    f, scales, count = row.function, row_addresses(given, coding, row)[1], given.k.ceil_div(coding.block)
    largest = f.variable(f.constant(I32[16], 0))
    for at in f.range(0, count, 16):
        largest.value = largest.value.max(load_up_to(scales + at, I8[16], count - at).to(I32))
    return (f.intrinsic("vector.reduce.smax", I32, largest.value) < LEAST_MX_SCALE).choose(f.constant(F32, _LIFT), 1)


def _clear(sums: Value, rows: Value) -> None:
    f = sums.function
    for output in f.range(0, SPAN):
        for row in f.range(0, rows, f.isa.lanes):
            (sums + output * SUMS_STRIDE + row * 4).store(f.constant(F32[f.isa.lanes], 0))


def multiply_panels(
    given: Operands[Value], sums: Value, slab: Value, word: Value, words: Value, as_pairs: bool
) -> None:
    """Add one tile of the slab times every panel of x."""
    f = sums.function
    for row in f.range(0, given.m, PANEL_VECTORS * f.isa.lanes):
        for is_whole in f.branches(given.m - row > f.isa.lanes):
            tile = multiply_tile(f.isa, as_pairs, PANEL_VECTORS if is_whole else 1, SUMS_STRIDE, SLAB_STRIDE)
            f.call(tile, sums + row * 4, slab, panel_at(given, word, row), words)


@routine
def finish_span(f: Function) -> None:
    """Transpose the sums back, and finish each row of `count` outputs. `width` is the output's."""
    sums, terms, arguments, first, count, width = f.parameters(6)
    given, lanes = read_operands(arguments), f.isa.lanes
    rows = f.buffer(lanes * SPAN * 4)
    for top in f.range(0, given.m, lanes):
        for half in f.range(0, halves_of(given)):
            for at in f.range(half * (SPAN // 2), half * (SPAN // 2) + count, lanes):
                for lane, values in enumerate(_transposed(sums + at * SUMS_STRIDE + top * 4, SUMS_STRIDE)):
                    (rows + at * 4 + lane * SPAN * 4).store(values)
        for row in f.range(top, (top + lanes).min(given.m)):
            row_sums, shift = rows + (row - top) * (SPAN * 4), (given.workspace + row * 8).load(I64)
            f.call(finish_row(f.isa), row_sums, terms, arguments, row * width + first, count, shift)
