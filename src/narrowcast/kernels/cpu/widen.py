"""A piece of a quantized matrix as float32 or bf16, and the dequantize kernel that is made of it."""

from narrowcast.formats.elements import E2M1, Element
from narrowcast.kernels.cpu import decode
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I16, I32, Value, concatenate
from narrowcast.kernels.cpu.codegen.vectors import load_up_to, pair, prefetch
from narrowcast.kernels.cpu.operands import CHUNK, Coding, read_operands, row_addresses, row_scale, share
from narrowcast.kernels.cpu.plain import size_of, write_row
from narrowcast.kernels.cpu.streams import look_up_fp4

SEGMENT = 2048  # of a row, in one task of `dequantize`


@routine
def widen(f: Function, coding: Coding, as_pairs: bool) -> None:
    """Write `rows` rows of whole chunks, each value times its block's scale and its row's entry in `factors`.

    `as_pairs` keeps the top 16 bits, for values that bf16 holds exactly. Past the matrix's last column are zeros.
    """
    target, stride, arguments, top, rows, left, cols, factors = f.parameters(8)
    given, element = read_operands(arguments), coding.element
    type, row_bytes = decode.chunk_type(element), coding.code_bytes(given.k)
    for row in f.range(0, rows):
        codes, scales = row_addresses(given, coding, top + row)
        next_codes, next_scales = row_addresses(given, coding, top + row + rows)
        factor = (factors + row * 4).load(F32)
        prefetch(next_scales + left // coding.block * coding.scale_bytes)
        for chunk in f.range(left // CHUNK, (left + cols).ceil_div(CHUNK)):
            at = chunk * type.nbytes
            prefetch(next_codes + at)
            data = load_up_to(codes + at, type, row_bytes - at)
            factors_of_blocks = _block_factors(scales, chunk, given.k, factor, coding)
            place = target + row * stride + (chunk * CHUNK - left) * (2 if as_pairs else 4)
            place.store(_widened(data, factors_of_blocks, element, as_pairs))


def _block_factors(scales: Value, chunk: Value, k: Value, factor: Value, coding: Coding) -> list[Value]:
    if coding.scale_type is None:
        return [factor]
    blocks = [chunk * CHUNK // coding.block]
    if coding.block < CHUNK:  # the row may end before the chunk's second block
        blocks = [chunk * 2, (chunk * 2 + 1).min(k.ceil_div(coding.block) - 1)]
    return [decode.load_scale(scales + block * coding.scale_bytes, coding) * factor for block in blocks]


def _widened(data: Value, factors: list[Value], element: Element, as_pairs: bool) -> Value:
    def spread(lanes: int) -> Value:
        return concatenate([factor.broadcast(lanes // len(factors)) for factor in factors])

    if element == E2M1 and data.function.isa.has_avx512:
        even, odd = (look_up_fp4(data.to(I32) >> shift) * spread(CHUNK // 2) for shift in (0, 4))
        return pair(even, odd) if as_pairs else even.shuffle([at // 2 + at % 2 * 16 for at in range(CHUNK)], odd)
    values = decode.decode(data, element) * 2.0 ** decode.missing_exponent(element) * spread(CHUNK)
    return values.view(I16).shuffle(range(1, 2 * CHUNK, 2)) if as_pairs else values


@routine
def dequantize(f: Function, coding: Coding) -> None:
    begin, end, arguments = f.parameters(3)
    given, values, factor = read_operands(arguments), f.buffer(4 * SEGMENT), f.buffer(4)
    segments = given.k.ceil_div(SEGMENT)
    for task in f.range(*share(begin, end, given.threads, given.n * segments)):
        row, left = task // segments, task % segments * SEGMENT
        cols = (given.k - left).min(SEGMENT)
        factor.store(row_scale(given, row))
        f.call(widen(f.isa, coding, False), values, 0, arguments, row, 1, left, cols, factor)
        out = given.out + (row * given.k + left) * size_of(given.out_type)
        f.call(write_row(f.isa), out, given.out_type, values, cols)
