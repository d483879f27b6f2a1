"""The innermost loop for many rows: a tile of sums stays in registers while a slab and a panel of x go by."""

import contextlib
from collections.abc import Iterator

from llvmlite.binding import llvm_version_info

from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I8, I32, I64, Value
from narrowcast.kernels.cpu.codegen.vectors import multiply_add, prefetch
from narrowcast.kernels.cpu.instruction_sets import InstructionSet

PANEL_VECTORS = 2  # a panel is this many vectors of x's rows
_PREFETCH_BYTES = 1024  # of the panel, from the second-level cache: 8% on Zen 4
_AMX_ROWS, _AMX_ROW_BYTES = 16, 64
_STREAMING_LOAD = "tileloaddt164"  # for the panel, which is not to push the slab out of the first-level cache
# Palette 1, then the bytes in a row and the rows of each of the eight tile registers.
_AMX_CONFIGURATION = [1] + [0] * 15 + [_AMX_ROW_BYTES, 0] * 8 + [0] * 16 + [_AMX_ROWS] * 8 + [0] * 8


def tile_outputs(isa: InstructionSet, as_pairs: bool) -> int:
    """The sums take three quarters of the vector registers, or half of the tile registers."""
    return 2 * _AMX_ROWS if as_pairs and isa.has_tiles else isa.registers * 3 // 4 // PANEL_VECTORS


@routine
def multiply_tile(f: Function, as_pairs: bool, vectors: int, sums_stride: int, slab_stride: int) -> None:
    """sums[output, row] += slab[output, word] * panel[word, row]."""
    sums, slab, panel, words = f.parameters(4)
    if as_pairs and f.isa.has_tiles:
        _multiply_with_amx(sums, slab, panel, words, vectors, sums_stride, slab_stride)
        return
    if as_pairs and vectors == 1 and not f.isa.multiplies_bytes:
        _multiply_two_words_at_once(sums, slab, panel, words, sums_stride, slab_stride)
        return
    vector, outputs = F32[f.isa.lanes], range(tile_outputs(f.isa, as_pairs))
    places = [[sums + (output * sums_stride + at * vector.nbytes) for at in range(vectors)] for output in outputs]
    totals = [[f.variable(place.load(vector)) for place in row] for row in places]
    for word in f.range(0, words):
        xs = _load_ahead(panel + word * (vectors * vector.nbytes), vectors)
        for output in outputs:
            value = (slab + word * 4 + output * slab_stride).load(F32).broadcast(vector.lanes)
            for total, x in zip(totals[output], xs, strict=True):
                total.value = _multiply_add(value, x, total.value, as_pairs)
    for output in outputs:
        for place, total in zip(places[output], totals[output], strict=True):
            place.store(total.value)


def add_byte_products(unsigned: Value, signed: Value, sums: Value) -> Value:
    """Four to each 32-bit lane."""
    lanes = I8 if llvm_version_info >= (22,) else I32  # as the intrinsic takes its factors
    factors = (unsigned.view(lanes), signed.view(lanes))
    return sums.function.intrinsic("x86.avx512.vpdpbusd.512", I32[sums.type.lanes], sums.view(I32), *factors)


def _multiply_add(value: Value, x: Value, sums: Value, as_pairs: bool) -> Value:
    if sums.function.isa.multiplies_bytes:
        return add_byte_products(value, x, sums).view(F32)
    return multiply_add(value, x, sums, as_pairs)


def _load_ahead(address: Value, vectors: int) -> list[Value]:
    vector = F32[address.function.isa.lanes]
    for line in range(0, vectors * vector.nbytes, 64):
        prefetch(address + _PREFETCH_BYTES + line, level=1)
    return [(address + at * vector.nbytes).load(vector) for at in range(vectors)]


def _multiply_two_words_at_once(
    sums: Value, slab: Value, panel: Value, words: Value, sums_stride: int, slab_stride: int
) -> None:
    """For one vector of rows, where a load for each product is a third slower. Each row gets two adjacent lanes."""
    f = sums.function
    vector, lanes = F32[f.isa.lanes], f.isa.lanes
    fours = range(0, lanes, 4)  # shuffles that stay within four lanes are the cheapest
    totals = [[f.variable(f.constant(vector, 0)) for _ in range(2)] for _ in range(tile_outputs(f.isa, True))]
    for word in f.range(0, words, 2):
        first, second = _load_ahead(panel + word * vector.nbytes, 2)
        picks = ([four + half + at for four in fours for at in (0, lanes, 1, lanes + 1)] for half in (0, 2))
        xs = [first.shuffle(each, second) for each in picks]
        for output, halves in enumerate(totals):
            value = (slab + word * 4 + output * slab_stride).load(I64).broadcast(lanes // 2)
            for total, x in zip(halves, xs, strict=True):
                total.value = multiply_add(value, x, total.value, True)
    for output, (low, high) in enumerate(totals):
        picks = ([four + odd + at for four in fours for at in (0, 2, lanes, lanes + 2)] for odd in (0, 1))
        even, odd = (low.value.shuffle(each, high.value) for each in picks)
        place = sums + output * sums_stride
        place.store(place.load(vector) + (even + odd))


def _multiply_with_amx(
    sums: Value, slab: Value, panel: Value, words: Value, vectors: int, sums_stride: int, slab_stride: int
) -> None:
    """Tile registers 0 to 3 hold sums, 4 and 5 the slab, and 6 and 7 the panel."""
    f, panel_stride = sums.function, vectors * _AMX_ROW_BYTES
    product = "x86.tdpbusd" if f.isa.multiplies_bytes else "x86.tdpbf16ps"

    def move(name: str, register: int, address: Value, stride: int) -> None:
        f.intrinsic(f"x86.{name}", None, f.constant(I8, register), address.pointer(), stride)

    corners = {
        2 * half + at: sums + (half * _AMX_ROWS * sums_stride + at * _AMX_ROW_BYTES)
        for half in range(2)
        for at in range(vectors)
    }
    for register, corner in corners.items():
        move("tileloadd64", register, corner, sums_stride)
    for word in f.range(0, words, _AMX_ROW_BYTES // 4):
        for half in range(2):
            move("tileloadd64", 4 + half, slab + word * 4 + half * _AMX_ROWS * slab_stride, slab_stride)
            for at in range(vectors):
                if half == 0:
                    move(_STREAMING_LOAD, 6 + at, panel + word * panel_stride + at * _AMX_ROW_BYTES, panel_stride)
                f.intrinsic(product, None, *(f.constant(I8, each) for each in (2 * half + at, 4 + half, 6 + at)))
    for register, corner in corners.items():
        move("tilestored64", register, corner, sums_stride)


@contextlib.contextmanager
def tile_registers(f: Function, as_pairs: bool) -> Iterator[None]:
    """Around a thread's calls of `multiply_tile`."""
    uses_amx = as_pairs and f.isa.has_tiles
    if uses_amx:
        f.intrinsic("x86.ldtilecfg", None, f.table("tile_configuration", I8, _AMX_CONFIGURATION).pointer())
    yield
    if uses_amx:
        f.intrinsic("x86.tilerelease", None)
