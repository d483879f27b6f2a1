"""Scalar arithmetic, which also sets the condition code."""

import numpy as np

from amd_interpreter.assembly import decodes
from amd_interpreter.operations import OF_ONE_TYPE, field, relation, shift_left, shift_right, signature
from amd_interpreter.registers import U32, destination, source


def _is_not_zero(result, *sources):
    return result != 0


# How an operation on integers sets the condition code. Others leave it.
_CONDITIONS = {
    **dict.fromkeys(("and", "or", "xor", "not", "nor", "nand", "xnor", "abs"), _is_not_zero),
    **dict.fromkeys(("andn2", "and_not1", "orn2", "or_not1"), _is_not_zero),
    "min": lambda result, a, b: a < b,
    "max": lambda result, a, b: a > b,
}


def _step(instruction, kinds, function, condition=None):
    write = destination(instruction.operands[0], kinds[0])
    texts = instruction.operands[1:] + instruction.operands[:1] * ("fmac" in instruction.name)
    reads = [source(text, kind) for text, kind in zip(texts, kinds[1:], strict=True)]

    def step(waves):
        values = [read(waves) for read in reads]
        result = function(*values)
        write(waves, result)
        if condition:
            waves.set_scc(condition(result, *values))

    return step


@decodes(r"s_(mov|add|mul|cmp)k_(\w*?)([iu]32)")
def with_short_constant(instruction, stem, middle, kind):
    register, text = instruction.operands
    constant = str(np.array(int(text, 0)).astype(np.int16 if kind == "i32" else np.uint16))
    if stem == "cmp":
        return compare(instruction._replace(operands=[register, constant]), middle[:-1], kind)
    longer = instruction._replace(operands=[register, *[register] * (stem != "mov"), constant])
    return add(longer, stem, None, kind) if stem == "add" else arithmetic(longer, f"{stem}_{kind}")


@decodes(r"s_(add|sub)(?:_co)?(c|b|_ci)?_([iu]32)")
def add(instruction, stem, takes_carry, kind):
    """The condition is a carry, or for signed numbers an overflow."""
    out, *texts = instruction.operands
    write, (a, b), sign = destination(out, kind), (source(text, kind) for text in texts), 1 if stem == "add" else -1
    limits = np.iinfo(np.int32 if kind == "i32" else U32)

    def step(waves):
        exact = a(waves).astype(np.int64) + sign * (b(waves).astype(np.int64) + (waves.scc if takes_carry else 0))
        write(waves, exact)
        waves.set_scc((exact < limits.min) | (exact > limits.max))

    return step


@decodes(r"s_lshl(\d)_add_u32")
def shift_and_add(instruction, by):
    return _step(instruction, ["u32"] * 3, lambda a, b: (a.astype(np.int64) << int(by)) + b, lambda x, *_: x >> 32 > 0)


@decodes(r"s_(lshl|lshr|ashr)_(\w+)")
def shift(instruction, stem, kind):
    return _step(instruction, [kind, kind, "u32"], shift_left if stem == "lshl" else shift_right, _is_not_zero)


@decodes(r"s_bfe_([iu](?:32|64))")
def extract(instruction, kind):
    return _step(instruction, [kind, kind, "u32"], lambda x, at: field(x, at, at >> 16 & 127), _is_not_zero)


@decodes(r"s_bcnt1_i32_(\w+)")
def count_ones(instruction, kind):
    return _step(instruction, ["u32", kind], np.bitwise_count, _is_not_zero)


@decodes(r"s_bitset([01])_b32")
def set_bit(instruction, value):
    def function(x, at):
        bit = shift_left(np.ones_like(x), at)
        return x | bit if value == "1" else x & ~bit

    return _step(instruction._replace(operands=instruction.operands[:1] + instruction.operands), ["u32"] * 3, function)


@decodes(r"s_cmp_(\w+)_(\w+)")
def compare(instruction, name, kind):
    holds, (a, b) = relation(name), (source(text, kind) for text in instruction.operands)
    return lambda waves: waves.set_scc(holds(a(waves), b(waves)))


@decodes(r"s_bitcmp([01])_b32")
def compare_bit(instruction, value):
    x, at = (source(text, "u32") for text in instruction.operands)
    return lambda waves: waves.set_scc(shift_right(x(waves), at(waves)) & 1 == int(value))


@decodes(r"s_cselect_(\w+)")
def select(instruction, kind):
    out, *texts = instruction.operands
    write, (a, b) = destination(out, kind), (source(text, kind) for text in texts)
    return lambda waves: write(waves, np.where(waves.scc, a(waves), b(waves)))


@decodes(r"s_(\w+)_saveexec_(\w+)")
def save_exec(instruction, stem, kind):
    out, text = instruction.operands
    save, read, function = destination(out, kind), source(text, kind), OF_ONE_TYPE[stem]
    read_exec, write_exec = source("exec", kind), destination("exec", kind)

    def step(waves):
        old = read_exec(waves)
        new = function(read(waves), old)
        save(waves, old)
        write_exec(waves, new)
        waves.set_scc(new != 0)

    return step


@decodes(r"s_setreg_imm32_b32")
def set_mode(instruction):
    register, value = instruction.operands
    if register == "hwreg(HW_REG_MODE, 23, 1)":
        return lambda waves: setattr(waves, "saturates", value == "1")
    return None


@decodes(r"(?:s|v_s)_(\w+)")
def arithmetic(instruction, name):
    if found := signature(name, len(instruction.operands) - 1 + ("fmac" in name)):
        stem, _, kind = name.rpartition("_")
        return _step(instruction, *found, None if kind[0] == "f" else _CONDITIONS.get(stem))
    return None


@decodes(r"s_(?:wait\w+|nop|delay_alu|clause|setprio|sendmsg|set_inst_prefetch_distance|barrier_signal)")
@decodes(r"buffer_(?:gl[01]_inv|inv|invl2|wbl2|wbinvl1_vol)|global_(?:inv|wb)")
def about_time_or_caches(instruction):
    instruction.modifiers.clear()
    return lambda waves: None
