"""Vector idioms. What differs between instruction sets is here, or in the decoders."""

from collections.abc import Callable, Sequence

from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.codegen.values import BF16, BOOL, F32, I8, I32, I64, Type, Value, concatenate


def unzip(first: Value, second: Value) -> tuple[Value, Value]:
    """The even lanes of two vectors, and the odd ones."""
    both = 2 * first.type.lanes
    return first.shuffle(range(0, both, 2), second), first.shuffle(range(1, both, 2), second)


def deal(vectors: Sequence[Value]) -> list[Value]:
    """Deal the lanes of n vectors out to n vectors like cards. With n lanes, that transposes."""
    for _ in range(len(vectors).bit_length() - 1):
        evens, odds = zip(*map(unzip, vectors[::2], vectors[1::2]), strict=True)
        vectors = evens + odds
    return list(vectors)


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i combines the lanes of vector i, always in the same order. There are 1, 2, 4, ... vectors."""
    for _ in range(vectors[0].type.lanes.bit_length() - 1):
        vectors = list(map(combine, *zip(*map(unzip, vectors[::2], vectors[1::2] or vectors), strict=True)))
    return vectors[0]


def sum_of(vector: Value) -> Value:
    """Of its float32 lanes, always in the same order."""
    return vector.function.emit(F32, f"extractelement {reduce_each([vector], Value.__add__)}, i32 0")


def pair(low: Value, high: Value) -> Value:
    """Two float32 vectors whose values bf16 holds exactly, as one with both in each lane."""
    return (low.view(I32) >> 16 | high.view(I32) & 0xFFFF0000).view(F32)


def multiply_add(first: Value, second: Value, sums: Value, are_pairs: bool) -> Value:
    if not are_pairs:
        return first.fma(second, sums)
    return sums.function.intrinsic("x86.avx512bf16.dpbf16ps.512", sums.type, sums, first.view(BF16), second.view(BF16))


def power_of_two(exponent: Value) -> Value:
    """For exponents from -126 to 127."""
    return ((exponent + 127).to(I32) << 23).view(F32)


def prefetch(address: Value, level: int = 2) -> None:
    """The second-level cache can wait for more lines at once than the first. Any address will do."""
    f = address.function
    f.intrinsic("prefetch", None, address.pointer(), *(f.constant(I32, number) for number in (0, 4 - level, 1)))


def load_within(addresses: Sequence[Value], type: Type, left: Value) -> list[Value]:
    """From each address, a vector with zeros after `left` bytes. Memory past those is never touched."""
    f = left.function
    results = [f.variable(f.constant(type, 0)) for _ in addresses]
    for whole in f.branches(left >= type.nbytes):
        for result, address in zip(results, addresses, strict=True):
            result.value = address.load(type) if whole else _load_part(f, address, type, left)
    return [result.value for result in results]


def load_up_to(address: Value, type: Type, left: Value) -> Value:
    return load_within([address], type, left)[0]


def store_up_to(address: Value, vector: Value, left: Value) -> None:
    f, nbytes = address.function, vector.type.nbytes
    for whole in f.branches(left >= nbytes):
        if whole:
            address.store(vector)
        elif f.isa.has_avx512:
            f.intrinsic(f"masked.store.v{nbytes}i8.p0", None, vector.view(I8), *_first_bytes(address, left, nbytes))
        else:
            copy = f.buffer(nbytes)
            copy.store(vector)
            _copy_bytes(address, copy, left)


def _load_part(f: Function, address: Value, type: Type, left: Value) -> Value:
    zeros = f.constant(I8[type.nbytes], 0)
    if f.isa.has_avx512 and type.nbytes > 64:
        lines = [_load_part(f, address + at, I8[64], left - at) for at in range(0, type.nbytes, 64)]
        return concatenate(lines).view(type)
    if f.isa.has_avx512:
        masked = _first_bytes(address, left, type.nbytes)
        return f.intrinsic(f"masked.load.v{type.nbytes}i8.p0", zeros.type, *masked, zeros).view(type)
    copy = f.buffer(type.nbytes)
    copy.store(zeros)
    _copy_bytes(copy, address, left)
    return copy.load(type)


def _first_bytes(address: Value, count: Value, nbytes: int) -> tuple[Value, Value, Value]:
    """The pointer, alignment and mask for at most 64 bytes. LLVM 20 wants all three, and later versions take them."""
    f, bits = count.function, Type(f"i{nbytes}", nbytes)
    mask = (count >= 64).choose(-1, (f.constant(I64, 1) << count.max(0)) - 1).to(bits)
    return address.pointer(), f.constant(I32, 1), f.emit(BOOL[nbytes], f"bitcast {mask} to {BOOL[nbytes]}")


def _copy_bytes(target: Value, source: Value, count: Value) -> None:
    for at in target.function.range(0, count):  # a call of memcpy would make the loop around it save its registers
        (target + at).store((source + at).load(I8))
