"""Global, shared and private memory, and the instructions that reach them."""

import numpy as np

from amd_interpreter.assembly import decodes
from amd_interpreter.registers import TYPES, U32, destination, lane_bytes, set_words, source, words

SWIZZLED = 1 << 31  # in a buffer's second word: each lane has bytes of its own
_SIZES = {
    **dict.fromkeys(("byte", "ubyte", "sbyte", "b8", "u8", "i8"), 1),
    **dict.fromkeys(("short", "ushort", "sshort", "b16", "u16", "i16"), 2),
    **{"dword": 4, **{f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)}},
    **{f"b{bits}": bits // 8 for bits in (32, 64, 96, 128, 256, 512)},
}
_SIGNED = ("sbyte", "sshort", "i8", "i16")
_ATOMICS = {"add": np.add, "smax": np.maximum, "umax": np.maximum, "max": np.maximum, "swap": lambda old, new: new}


class StrayAccess(Exception):
    pass


class Memory:
    """Regions of bytes, at the addresses `starts`. Every access must lie inside one of them."""

    def __init__(self, starts, sizes):
        self.starts, self.ends = np.asarray(starts), np.add(starts, sizes)
        self.bytes = np.full(self.ends[-1] - self.starts[0] + 64, 255, np.uint8)

    def region(self, index):
        return self.bytes[self.starts[index] - self.starts[0] : self.ends[index] - self.starts[0]]

    def _cells(self, addresses, size):
        region = np.searchsorted(self.starts, addresses, "right") - 1
        if (stray := (region < 0) | (addresses + size > self.ends[region])).any():
            raise StrayAccess(f"{size} bytes at {addresses[stray][0]:#x}")
        cells = np.ndarray(len(self.bytes) - size + 1, f"V{size}", self.bytes, strides=1)
        return cells, addresses - self.starts[0]

    def load(self, addresses, mask, size):
        """Bytes along a new last axis. They are 0 outside the mask."""
        cells, at = self._cells(np.broadcast_to(addresses, mask.shape)[mask], size)
        data = np.zeros(mask.shape, cells.dtype)
        data[mask] = cells[at]
        return data.view(np.uint8).reshape(*mask.shape, size)

    def store(self, addresses, mask, data):
        cells, at = self._cells(np.broadcast_to(addresses, mask.shape)[mask], data.shape[-1])
        cells[at] = np.ascontiguousarray(data).view(cells.dtype)[..., 0][mask]


def _integer(text, kind="u32"):
    read = source(text, kind)
    return lambda waves: read(waves).astype(np.int64)


# Each of these makes a function that gives the memory, the addresses and the lanes that take part.


def _in_global(instruction, vector, base):
    offset = instruction.number("offset")
    start, more = (
        (_integer(vector, "u64"), _integer("0")) if base == "off" else (_integer(base, "u64"), _integer(vector))
    )
    return lambda waves: (waves.memory, start(waves) + more(waves) + offset, waves.active)


def _in_buffer(instruction, vector, resource, scalar):
    """An offset past the buffer's size is how Triton masks a lane."""
    offset, read_resource = instruction.number("offset"), words(resource)
    vector, scalar = _integer(vector if instruction.flag("offen") else "0"), _integer(scalar)

    def locate(waves):
        low, high, size, _ = (word.astype(np.int64) for word in read_resource(waves))
        at = vector(waves) + offset
        if (high & SWIZZLED)[waves.running].any():
            return waves.private, waves.private_start + at + scalar(waves) // waves.shape[1], waves.active
        return waves.memory, (low | (high & 0xFFFF) << 32) + scalar(waves) + at, waves.active & (at < size)

    return locate


def _in_private(instruction, vector, scalar):
    offset, vector, scalar = instruction.number("offset"), _integer(vector), _integer(scalar)
    return lambda waves: (waves.private, waves.private_start + vector(waves) + scalar(waves) + offset, waves.active)


def _in_shared(vector, offset):
    read = source(vector, "u32")
    return lambda waves: (waves.shared, waves.shared_start + (read(waves) + offset), waves.active)


def _load(locate, waves, size):
    memory, addresses, mask = locate(waves)
    return memory.load(addresses, mask, size)


def _store(locate, waves, data):
    memory, addresses, mask = locate(waves)
    memory.store(addresses, mask, data)


def _transfer(locate, direction, register, width):
    """`width` is the end of the name, such as "dwordx4" or "d16_hi_u8"."""
    parts = width.split("_")
    (kind,) = set(parts) - {"d16", "hi"}
    size, start = _SIZES[kind], 2 * ("hi" in parts or register.endswith(".h"))
    if direction in ("store", "write"):
        read = lane_bytes(register)
        return lambda waves: _store(locate, waves, read(waves)[..., start : start + size])
    if size >= 4:
        return lambda waves: set_words(waves, register, _load(locate, waves, size).view(U32))
    field = f"WORD_{start // 2}" if "d16" in parts else "DWORD"
    write, dtype = destination(register, "u32", field, keeps_rest=True), f"{'i' if kind in _SIGNED else 'u'}{size}"
    return lambda waves: write(waves, _load(locate, waves, size).view(dtype)[..., 0])


def _drop_cache_policy(instruction):
    for name in ("glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"):
        instruction.modifiers.pop(name, None)


def _copy_to_shared(instruction, locator, width):
    """The lanes' data land side by side, from the address in m0 on."""
    size, start, offset = _SIZES[width], _integer("m0"), int(instruction.modifiers.get("offset", "0"), 0)
    locate = locator(instruction, *instruction.operands)

    def step(waves):
        addresses = waves.shared_start + start(waves) + offset + size * waves.lane
        waves.shared.store(addresses, waves.active, _load(locate, waves, size))

    return step


@decodes(r"buffer_(load|store)_(\w+)")
def buffer(instruction, direction, width):
    _drop_cache_policy(instruction)
    if instruction.flag("lds"):
        return _copy_to_shared(instruction, _in_buffer, width)
    register, *address = instruction.operands
    return _transfer(_in_buffer(instruction, *address), direction, register, width)


@decodes(r"(global|scratch)_(load|store)_(lds_)?(\w+)")
def flat(instruction, space, direction, to_shared, width):
    _drop_cache_policy(instruction)
    if to_shared:
        return _copy_to_shared(instruction, _in_global, width)
    first, second, base = instruction.operands
    register, vector = (first, second) if direction == "load" else (second, first)
    locate = (_in_global if space == "global" else _in_private)(instruction, vector, base)
    return _transfer(locate, direction, register, width)


@decodes(r"s_load_(\w+)")
def scalar_load(instruction, width):
    out, base, offset = instruction.operands
    start, more, last, size = (
        _integer(base, "u64"),
        _integer(offset, "i32"),
        instruction.number("offset"),
        _SIZES[width],
    )
    dtype = U32 if size >= 4 else f"{'i' if width in _SIGNED else 'u'}{size}"

    def step(waves):
        data = waves.memory.load(start(waves) + more(waves) + last, waves.running, size)
        set_words(waves, out, data.view(dtype).astype(U32))

    return step


@decodes(r"ds_(read|load|write|store)(?:2|_2addr)(st64|_stride64)?_(b32|b64)")
def shared_pair(instruction, direction, is_strided, width):
    size = _SIZES[width]
    offsets = [instruction.number(name) * size * (64 if is_strided else 1) for name in ("offset0", "offset1")]
    if direction in ("read", "load"):
        out, vector = instruction.operands
        both = [_in_shared(vector, offset) for offset in offsets]
        return lambda waves: set_words(
            waves, out, np.concatenate([_load(at, waves, size) for at in both], -1).view(U32)
        )
    vector, *registers = instruction.operands
    steps = [
        _transfer(_in_shared(vector, at), "store", each, width) for at, each in zip(offsets, registers, strict=True)
    ]
    return lambda waves: [step(waves) for step in steps]


@decodes(r"ds_read_b64_tr_b(8|16)")
def shared_transposed(instruction, bits):
    """What 16 lanes read forms rows of 16 elements, and each lane gets a column."""
    out, vector = instruction.operands
    locate, dtype = _in_shared(vector, instruction.number("offset")), f"u{int(bits) // 8}"

    def step(waves):
        rows = _load(locate, waves, 8).view(dtype).reshape(-1, 64 // int(bits), 16)
        set_words(waves, out, np.ascontiguousarray(rows.swapaxes(1, 2)).view(U32).reshape(*waves.shape, 2))

    return step


@decodes(r"ds_(read|load|write|store)_([biu]\d+(?:_d16)?(?:_hi)?)")
def shared(instruction, direction, width):
    register, vector = instruction.operands[:: 1 if direction in ("read", "load") else -1]
    return _transfer(_in_shared(vector, instruction.number("offset")), direction, register, width)


@decodes(r"(global|buffer)_atomic_([a-z]+)(?:_(x2|[biuf]\d+))?")
def atomic(instruction, space, name, suffix):
    returns = any(instruction.flag(each) for each in ("glc", "sc0")) or "RETURN" in instruction.modifiers.get("th", "")
    _drop_cache_policy(instruction)
    if space == "global":
        out, (vector, register, base) = instruction.operands[0], instruction.operands[-3:]
        locate = _in_global(instruction, vector, base)
    else:
        register, *address = instruction.operands
        out, locate = register, _in_buffer(instruction, *address)
    kind = suffix if suffix in TYPES else ("i" if name == "smax" else "u") + ("64" if suffix else "32")
    dtype, read, combine = TYPES[kind], lane_bytes(register), None if name == "cmpswap" else _ATOMICS[name]
    write, one = destination(out, kind) if returns else None, np.ones(1, bool)

    def step(waves):
        memory, addresses, mask = locate(waves)
        addresses, data, found = (
            np.broadcast_to(addresses, mask.shape),
            read(waves).view(dtype),
            np.zeros(mask.shape, dtype),
        )
        for lane in zip(*np.nonzero(mask), strict=True):
            old = found[lane] = memory.load(addresses[lane], one, dtype.itemsize).view(dtype)[0, 0]
            new = combine(old, data[lane][0]) if combine else data[lane][0] if old == data[lane][1] else old
            memory.store(addresses[lane], one, np.array([[new]], dtype).view(np.uint8))
        if write:
            write(waves, found)

    return step
