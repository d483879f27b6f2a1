"""Instructions that move values between the lanes of a wave."""

import re

import numpy as np

from amd_interpreter.assembly import decodes
from amd_interpreter.registers import U32, U64, destination, place, source

# For each pattern of a DPP instruction, the place in its row of 16 that each place reads.
_IN_ROW = {
    "row_shl": lambda at, by: at + by,
    "row_shr": lambda at, by: at - by,
    "row_ror": lambda at, by: (at - by) % 16,
    "row_xmask": lambda at, by: at ^ by,
    "row_share": lambda at, by: 0 * at + by,
    "row_newbcast": lambda at, by: 0 * at + by,
    "row_mirror": lambda at, by: at ^ 15,
    "row_half_mirror": lambda at, by: at ^ 7,
}


def _neighbours(instruction, lane):
    """The lane that each one reads, or a negative number."""
    if "quad_perm" in instruction.modifiers:
        return lane & ~3 | np.array(instruction.bits("quad_perm"))[lane & 3]
    if "row_bcast" in instruction.modifiers:
        return {15: (lane & ~15) - 1, 31: (lane & 32) - 1}[instruction.number("row_bcast")]
    (name,) = instruction.modifiers.keys() & _IN_ROW.keys()
    at = _IN_ROW[name](lane & 15, int(instruction.modifiers.pop(name) or "0", 0))
    return np.where((at >= 0) & (at < 16), lane & ~15 | at, -1)


def with_neighbours(instruction, read, write, kind):
    """The reader of the first source and the writer of the result, as they become if it is a DPP instruction."""
    if "row_mask" not in instruction.modifiers:
        return read, write
    read_old = source(instruction.operands[0], kind)
    lane = np.arange(64 if instruction.chip.startswith("gfx9") else 32)
    origin, reads_zero = _neighbours(instruction, lane), instruction.flag("bound_ctrl")
    rows, banks = instruction.number("row_mask"), instruction.number("bank_mask")
    enabled = (rows >> lane // 16) & (banks >> lane % 16 // 4) & 1 == 1

    def is_there(waves):
        return (origin >= 0) & waves.active[:, origin]

    def read_neighbour(waves):
        return np.where(is_there(waves), read(waves)[:, origin], 0)

    def write_enabled(waves, values):
        old = read_old(waves)
        write(waves, np.where(enabled & (is_there(waves) | reads_zero), values.astype(old.dtype), old))

    return read_neighbour, write_enabled


def _gather(out, text, origin, reads_inactive=False):
    write, read = destination(out, "b32"), source(text, "b32")

    def step(waves):
        values = read(waves) if reads_inactive else np.where(waves.active, read(waves), 0)
        write(waves, np.take_along_axis(values, np.broadcast_to(origin(waves), waves.shape), 1))

    return step


@decodes(r"ds_bpermute_b32")
def permute(instruction):
    out, address, text = instruction.operands
    read, offset = source(address, "u32"), instruction.number("offset")
    return _gather(out, text, lambda waves: (read(waves) + offset) // 4 % waves.shape[1])


@decodes(r"ds_swizzle_b32")
def swizzle(instruction):
    name, *numbers = re.findall(r"\w+", instruction.modifiers.pop("offset"))[1:]
    if name == "BITMASK_PERM":  # a letter for each bit of the lane: 0, 1, preserved or inverted
        keep, flip = (int("".join("01"[bit in ones] for bit in numbers[0]), 2) for ones in ("pi", "1i"))
    else:
        size, last = int(numbers[0]), int(numbers[-1])
        keep, flip = {"SWAP": (31, size), "REVERSE": (31, size - 1), "BROADCAST": (32 - size, last)}[name]
    return _gather(*instruction.operands, lambda waves: waves.lane & (32 | keep) ^ flip)


@decodes(r"v_permlane(x?)16_b32")
def permute_rows(instruction, crosses):
    out, text, *selectors = instruction.operands
    (low, high), reads_inactive = (source(each, "u32") for each in selectors), instruction.bits("op_sel")[0]

    def origin(waves):
        chosen = (high(waves).astype(U64) << 32 | low(waves)) >> (waves.lane % 16 * 4).astype(U64) & 15
        return (waves.lane & ~15 ^ 16 * bool(crosses)) + chosen.astype(int)

    return _gather(out, text, origin, reads_inactive)


@decodes(r"v_permlane(16|32)_swap_b32")
def swap_rows(instruction, size):
    """The odd rows of the first operand change places with the even rows of the second."""
    first, second = (place(text)[1] for text in instruction.operands)

    def step(waves):
        a, b, is_odd, other = waves.v[first], waves.v[second], waves.lane & int(size) != 0, waves.lane ^ int(size)
        waves.set("v", first, np.where(is_odd, b[:, other], a))
        waves.set("v", second, np.where(is_odd, b, a[:, other]))

    return step


@decodes(r"v_read(?:first)?lane_b32")
def read_lane(instruction):
    out, text, *chosen = instruction.operands
    write, read = destination(out, "b32"), source(text, "b32")
    lane = source(chosen[0], "u32") if chosen else lambda waves: waves.active.argmax(1)[:, None]
    return lambda waves: write(waves, np.take_along_axis(read(waves), lane(waves) % waves.shape[1], 1))


@decodes(r"v_writelane_b32")
def write_lane(instruction):
    """It ignores the mask of active lanes."""
    out, *texts = instruction.operands
    at, (value, lane) = place(out)[1], (source(text, "u32") for text in texts)

    def step(waves):
        waves.v[at] = np.where((waves.lane == lane(waves)) & waves.running, value(waves), waves.v[at])

    return step


@decodes(r"v_mbcnt_(lo|hi)_u32_b32")
def count_lower_lanes(instruction, half):
    out, *texts = instruction.operands
    write, (mask, start) = destination(out, "u32"), (source(text, "u32") for text in texts)

    def step(waves):
        lower = ((1 << np.clip(waves.lane - 32 * (half == "hi"), 0, 32)) - 1).astype(U32)
        write(waves, np.bitwise_count(mask(waves) & lower) + start(waves))

    return step
