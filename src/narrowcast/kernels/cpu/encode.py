"""The kernels that quantize rows. They repeat formats/codec.py's arithmetic step by step, and so give its bytes."""

from typing import NamedTuple

from narrowcast.formats import scale_rules
from narrowcast.formats.elements import E2M1, E4M3, E8M0_NAN, Element
from narrowcast.kernels.cpu import decode
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I16, I32, Value, concatenate
from narrowcast.kernels.cpu.codegen.vectors import deal, store_up_to
from narrowcast.kernels.cpu.operands import CHUNK, Coding, read_operands, row_addresses, row_scale, share
from narrowcast.kernels.cpu.plain import INFINITY_BITS, magnitude_bits, read_row, size_of

SEGMENT = 1024  # of a row, in one task: whole vectors of blocks


class Rule(NamedTuple):
    """How a one-byte scale is chosen."""

    carry: int = 0  # for MX, as `scale_rules.mx_carry`
    searches: bool = False

    def __str__(self) -> str:
        return f"{self.carry:x}{'/mse' * self.searches}"


@routine
def largest_magnitudes(f: Function, width: int, skips_specials: bool) -> None:
    """out[row, i] is the largest magnitude in the i-th `width` values of x's row; perhaps but for NaN and infinity."""
    begin, end, arguments = f.parameters(3)
    given, values = read_operands(arguments), f.buffer(4 * width)
    segments = given.k.ceil_div(width)
    for task in f.range(*share(begin, end, given.threads, given.n * segments)):
        row, left = task // segments, task % segments * width
        count, source = (given.k - left).min(width), given.x + (row * given.k + left) * size_of(given.x_type)
        largest = f.variable(f.call(read_row(f.isa), values, source, given.x_type, count, count).to(I32))
        if skips_specials:
            with f.when(largest.value >= INFINITY_BITS):
                largest.value = f.constant(I32, 0)
                for at in f.range(0, count):
                    bits = magnitude_bits((values + at * 4).load(F32))
                    largest.value = largest.value.max((bits < INFINITY_BITS).choose(bits, 0))
        (given.out + task * 4).store(largest.value)


@routine
def quantize(f: Function, coding: Coding, rule: Rule) -> None:
    """Fill the codes from x. Float32 scales are given; one-byte scales are chosen here."""
    begin, end, arguments = f.parameters(3)
    given, lanes, element = read_operands(arguments), f.isa.lanes, coding.element
    values, multipliers = f.buffer(4 * SEGMENT), f.buffer(4 * SEGMENT // 16)
    segments, has_byte_scales = given.k.ceil_div(SEGMENT), coding.scale_type in ("e4m3", "e8m0")
    for task in f.range(*share(begin, end, given.threads, given.n * segments)):
        row, left = task // segments, task % segments * SEGMENT
        count, source = (given.k - left).min(SEGMENT), given.x + (row * given.k + left) * size_of(given.x_type)
        padded = count.round_up(lanes * coding.block if has_byte_scales else CHUNK)
        f.call(read_row(f.isa), values, source, given.x_type, count, padded)
        (codes, scales), outer = row_addresses(given, coding, row), row_scale(given, row)
        scales += left // coding.block * coding.scale_bytes
        if has_byte_scales:
            blocks = count.ceil_div(coding.block)
            for block in f.range(0, blocks, lanes):
                chosen = _choose_scales(values + block * (4 * coding.block), outer.broadcast(lanes), coding, rule)
                store_up_to(scales + block, chosen.to(I8), blocks - block)
                (multipliers + block * 4).store(_multipliers(_factors(chosen, coding), outer.broadcast(lanes), coding))
        for col in f.range(0, count, CHUNK):
            chunk = (values + col * 4).load(F32[CHUNK])
            if has_byte_scales:
                places = [multipliers + (col + at) // coding.block * 4 for at in range(0, CHUNK, coding.block)]
                chunk *= concatenate([place.load(F32).broadcast(coding.block) for place in places])
            elif coding.scale_type is None:
                chunk = _inf_to_nan(chunk) / outer
            else:
                chunk /= (scales + col // coding.block * 4).load(F32)
            at = (left + col) // CHUNK * (CHUNK * element.bits // 8)
            store_up_to(codes + at, _pack(_encode(chunk, element), element.bits), coding.code_bytes(given.k) - at)


def _inf_to_nan(values: Value) -> Value:
    """Or rounding would saturate it to an ordinary number."""
    return values.fma(0, values)


def _choose_scales(values: Value, global_scale: Value, coding: Coding, rule: Rule) -> Value:
    """For one block a lane."""
    f, vector = values.function, global_scale.type
    columns, largest = f.buffer(coding.block * vector.nbytes), f.variable(f.constant(I32[vector.lanes], 0))
    for col in f.range(0, coding.block, vector.lanes):
        rows = [(values + (col + block * coding.block) * 4).load(vector) for block in range(vector.lanes)]
        for at, column in enumerate(deal(rows)):
            largest.value = largest.value.max(magnitude_bits(column))
            if rule.searches:
                (columns + (col + at) * vector.nbytes).store(column.abs())
    if coding.scale_type == "e8m0":
        exponent = (((largest.value + rule.carry) >> 23) - coding.element.max_exponent).max(0)
        default = (largest.value >= INFINITY_BITS).choose(E8M0_NAN, exponent)
    else:
        wanted = _inf_to_nan(largest.value.view(F32)) / E2M1.max / global_scale
        default = _encode(wanted.max(scale_rules.MIN_NVFP4_BLOCK_SCALE), E4M3)
    return _search(columns, default, global_scale, coding) if rule.searches else default


def _search(columns: Value, default: Value, global_scale: Value, coding: Coding) -> Value:
    """The scales near the default that give the least squared error."""
    f, element, most = columns.function, coding.element, scale_rules.MAX_SQUARED_ERROR

    def error_of(scales: Value) -> Value:
        factors, total = _factors(scales, coding), f.variable(default.like(0))
        unit = factors / _factors(default, coding) * 2.0 ** (scale_rules.ERROR_UNIT_BITS - element.max_exponent)
        multipliers = _multipliers(factors, global_scale, coding)
        for at in f.range(0, coding.block):
            scaled = (columns + at * unit.type.nbytes).load(unit.type) * multipliers
            magnitude, magic = _rounding(scaled, element)
            error = (magnitude + magic - magic - scaled.abs()) * unit
            total.value += (error * error < most).choose(error * error, most).to(I32)
        return total.value

    best, least = f.variable(default), f.variable(error_of(default))
    first, last = scale_rules.SEARCH_STEPS[str(coding.scale_type)]
    low, high = scale_rules.SEARCH_CODES[str(coding.scale_type)]
    for step in f.range(first, last + 1):
        with f.when(step.differs(0)):
            scales = (default + step.to(I32)).max(low).min(high)
            error = error_of(scales)
            best.value = (error < least.value).choose(scales, best.value)
            least.value = least.value.min(error)
    return best.value


def _factors(scales: Value, coding: Coding) -> Value:
    decoded = decode.decode_scales(scales.to(I8), coding)
    return decoded * 2.0 ** decode.missing_exponent(E4M3) if coding.scale_type == "e4m3" else decoded


def _multipliers(factors: Value, global_scale: Value, coding: Coding) -> Value:
    """An MX scale's reciprocal is exact, so multiplying by it is dividing."""
    return (factors.like(1) / global_scale if coding.scale_type == "e4m3" else factors.like(1)) / factors


def _rounding(values: Value, element: Element) -> tuple[Value, Value]:
    """The saturated magnitudes, and numbers whose last place is one step of the element there."""
    magnitude = magnitude_bits(values).min(values.like(element.max).view(I32))
    exponent = (magnitude & INFINITY_BITS).max(128 - element.bias << 23)
    return magnitude.view(F32), (exponent + (23 - element.mantissa_bits << 23)).view(F32)


def _encode(values: Value, element: Element) -> Value:
    """One code a 32-bit lane."""
    magnitude, magic = _rounding(values, element)
    steps, places = (magnitude + magic).view(I32) - magic.view(I32), element.mantissa_bits
    codes = steps + (magic.view(I32) >> 23 - places) - (128 - element.bias + 23 - places << places)
    signs = values.view(I32) >> 32 - element.bits & element.sign_bit
    if element.specials == "fnuz":
        signs = codes.equals(0).choose(0, signs)
    return values.is_nan().choose(element.nan_code, codes | signs)


def _pack(codes: Value, bits: int) -> Value:
    data = codes.to(I8)
    if bits == 4:
        return (data.view(I16) | data.view(I16) >> 4).to(I8)
    if bits == 6:
        pairs = (data.view(I16) & 0x3F | data.view(I16) >> 8 << 6).view(I32)
        return (pairs & 0xFFF | pairs >> 16 << 12).view(I8).shuffle(at for at in range(CHUNK) if at % 4 < 3)
    return data
