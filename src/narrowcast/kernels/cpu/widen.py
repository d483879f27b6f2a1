"""A piece of a quantized matrix as float32 or bf16, and the dequantize kernel that is made of it."""

from narrowcast.formats.elements import E2M1, Element
from narrowcast.kernels.cpu import decode
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I16, I32, Value, concatenate
from narrowcast.kernels.cpu.codegen.vectors import load_up_to, prefetch
from narrowcast.kernels.cpu.operands import CHUNK, Coding, read_operands, row_addresses, row_scale, share
from narrowcast.kernels.cpu.plain import size_of, write_row
from narrowcast.kernels.cpu.streams import look_up_fp4

SEGMENT = 2048  # of a row, in one task of `dequantize`
_UNROLLED = 4  # chunks: a cache line of FP4


@routine
def widen(f: Function, coding: Coding, as_pairs: bool) -> None:
    """Write `rows` rows of whole chunks, each value times its block's scale and its row's entry in `factors`.

    `as_pairs` keeps the top 16 bits, for values that bf16 holds exactly. Past the matrix's last column are zeros.
    """
    target, stride, arguments, top, rows, left, cols, factors = f.parameters(8)
    given, type = read_operands(arguments), decode.chunk_type(coding.element)
    row_bytes, last_block = coding.code_bytes(given.k), given.k.ceil_div(coding.block) - 1
    first, end, chunk_bytes = left // CHUNK, (left + cols).ceil_div(CHUNK), CHUNK * (2 if as_pairs else 4)
    # Chunks up to here lie wholly inside the matrix, so nothing is checked.
    checked = first + ((given.k // CHUNK).min(end) - first) // _UNROLLED * _UNROLLED
    for row in f.range(0, rows):
        codes, scales = row_addresses(given, coding, top + row)
        next_codes, next_scales = row_addresses(given, coding, top + row + rows)
        factor, place = (factors + row * 4).load(F32), target + row * stride - first * chunk_bytes
        prefetch(next_scales + left // coding.block * coding.scale_bytes)
        for start in f.range(first, checked, _UNROLLED):
            for line in range(0, _UNROLLED * type.nbytes, 64):
                prefetch(next_codes + start * type.nbytes + line)
            for chunk in (start + at for at in range(_UNROLLED)):
                own = [decode.load_scale(scales, block, coding) for block in _blocks(chunk, coding)]
                data = (codes + chunk * type.nbytes).load(type)
                (place + chunk * chunk_bytes).store(_widened(data, own, factor, coding.element, as_pairs))
        for chunk in f.range(checked, end):
            own = [decode.load_scale(scales, block.min(last_block), coding) for block in _blocks(chunk, coding)]
            data = load_up_to(codes + chunk * type.nbytes, type, row_bytes - chunk * type.nbytes)
            (place + chunk * chunk_bytes).store(_widened(data, own, factor, coding.element, as_pairs))


def _blocks(chunk: Value, coding: Coding) -> list[Value]:
    if coding.scale_type is None:
        return []
    if coding.block >= CHUNK:
        return [chunk // (coding.block // CHUNK)]
    return [chunk * 2, chunk * 2 + 1]


def _widened(data: Value, scales: list[Value], factor: Value, element: Element, as_pairs: bool) -> Value:
    if element == E2M1 and as_pairs:
        return _fp4_pairs(data, scales, factor)
    factors = [scale * factor for scale in scales] or [factor]

    def spread(lanes: int) -> Value:
        return concatenate([each.broadcast(lanes // len(factors)) for each in factors])

    if element == E2M1 and data.function.isa.has_avx512:
        even, odd = (look_up_fp4(data.to(I32) >> shift) * spread(CHUNK // 2) for shift in (0, 4))
        return even.shuffle([at // 2 + at % 2 * 16 for at in range(CHUNK)], odd)
    values = decode.decode(data, element) * 2.0 ** decode.missing_exponent(element) * spread(CHUNK)
    return values.view(I16).shuffle(range(1, 2 * CHUNK, 2)) if as_pairs else values


def _fp4_pairs(data: Value, scales: list[Value], factor: Value) -> Value:
    """For each block, scale the 16 values that a code can have. One lookup then picks their top halves."""
    f = data.function
    values = f.constant(F32, decode.values_of(E2M1).tolist()) * factor
    first, second = ((values * scale).view(I16) for scale in (scales[0], scales[-1]))
    doubled = (data.to(I32) * (1 << 1 | 1 << 13)).view(I16) & 0x1E  # twice each code, in 16 bits of its own
    places = doubled | f.constant(I16, [1] * 16 + [33] * 16)
    return f.intrinsic("x86.avx512.vpermi2var.hi.512", first.type, first, places, second)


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
