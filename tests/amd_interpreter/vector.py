"""Vector arithmetic: whole registers, their parts, and packed pairs."""

import numpy as np

from amd_interpreter.assembly import decodes
from amd_interpreter.lanes import with_neighbours
from amd_interpreter.operations import OF_ONE_TYPE, fma, is_in_class, pair, relation, signature
from amd_interpreter.registers import TYPES, U32, destination, is_register, place, set_words, source, words


def sources(instruction, texts, kinds, halves=(0, 0, 0)):
    return [
        source(text, kind, instruction.modifiers.pop(f"src{at}_sel", "WORD_1" if halves[at] else "DWORD"))
        for at, (text, kind) in enumerate(zip(texts, kinds, strict=True))
    ]


def _result(instruction, kind, is_high=False):
    text, modifiers = instruction.operands[0], instruction.modifiers
    if "dst_sel" in modifiers:
        keeps_rest = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[modifiers.pop("dst_unused")]
        return destination(text, kind, modifiers.pop("dst_sel"), keeps_rest)
    if TYPES[kind].itemsize > 2:
        return destination(text, kind)
    # Before RDNA, 16-bit instructions with fewer than three sources clear the upper half.
    keeps_rest = not instruction.chip.startswith("gfx9") or len(instruction.operands) > 3
    return destination(text, kind, "WORD_1" if is_high or text.endswith(".h") else "WORD_0", keeps_rest)


def _clamped(function, kind):
    if kind[0] == "f":
        return lambda *values: np.clip(np.nan_to_num(function(*values)), 0, 1)
    limits = np.iinfo(TYPES[kind])
    return lambda *values: np.clip(function(*(each.astype(np.int64) for each in values)), limits.min, limits.max)


def _step(instruction, kinds, function):
    texts = instruction.operands[1:] + instruction.operands[:1] * ("fmac" in instruction.name)
    halves = instruction.bits("op_sel")
    reads, write = sources(instruction, texts, kinds[1:], halves), _result(instruction, kinds[0], halves[len(texts)])
    if instruction.flag("clamp"):
        function = _clamped(function, kinds[0])
    reads[0], write = with_neighbours(instruction, reads[0], write, kinds[0])
    return lambda waves: write(waves, function(*[read(waves) for read in reads]))


@decodes(r"v_cmp(x?)_([a-z]+)_(\w+)")
def compare(instruction, sets_exec, name, kind):
    *out, first, second = instruction.operands
    holds, kinds = (is_in_class, [kind, "u32"]) if name == "class" else (relation(name), [kind, kind])
    a, b = sources(instruction, [first, second], kinds, instruction.bits("op_sel"))
    masks = [place(text)[1] for text in out + ["exec"] * bool(sets_exec)]

    def step(waves):
        bits = holds(a(waves), b(waves))
        for at in masks:
            waves.set_mask(at, bits)

    return step


@decodes(r"v_cndmask_(b32|b16)")
def select(instruction, kind):
    _, first, second, mask = [*instruction.operands, "vcc"][:4]  # a dual issue leaves the mask out
    halves = instruction.bits("op_sel")
    (a, b), at = sources(instruction, [first, second], [kind, kind], halves), place(mask)[1]
    write = _result(instruction, kind, halves[3])
    return lambda waves: write(waves, np.where(waves.mask(at), b(waves), a(waves)))


@decodes(r"v_(add|sub|subrev|addc|subb|subbrev)_co(?:_ci)?_u32")
def add_with_carry(instruction, stem):
    _, carry_out, first, second, *carry_in = instruction.operands
    reads = sources(instruction, [first, second], ["u32", "u32"])
    reads[0], write = with_neighbours(instruction, reads[0], _result(instruction, "u32"), "u32")
    (a, b), sign = reads[:: -1 if "rev" in stem else 1], 1 if "add" in stem else -1

    def step(waves):
        carry = waves.mask(place(carry_in[0])[1]) if carry_in else 0
        exact = a(waves).astype(np.int64) + sign * (b(waves).astype(np.int64) + carry)
        write(waves, exact)
        waves.set_mask(place(carry_out)[1], exact >> 32 != 0)

    return step


@decodes(r"v_mad_(?:co_)?([iu])64_[iu]32")
def wide_multiply_add(instruction, letter):
    """The compiler never reads its carry."""
    out, _, *texts = instruction.operands
    kinds = [letter + bits for bits in ("64", "32", "32", "64")]
    return _step(instruction._replace(operands=[out, *texts]), kinds, lambda a, b, c: a.astype(c.dtype) * b + c)


@decodes(r"v_div_scale_f32")
def start_division(instruction):
    """It scales nothing here: see div_fixup."""
    out, scaled, first, _, _ = instruction.operands
    write, read, at = destination(out, "f32"), source(first, "f32"), place(scaled)[1]

    def step(waves):
        write(waves, read(waves))
        waves.set_mask(at, False)

    return step


@decodes(r"v_bitop3_(b32|b16)")
def truth_table(instruction, kind):
    table = instruction.number("bitop3")

    def function(a, b, c):
        result = a & 0
        for row in (row for row in range(8) if table >> row & 1):
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return _step(instruction, [kind] * 4, function)


@decodes(r"v_fma_mix(_f32|lo_f16|hi_f16)")
def mixed_fma(instruction, result):
    out, *texts = instruction.operands
    kinds = ["f16" if is_short else "f32" for is_short in instruction.bits("op_sel_hi")[:3]]
    a, b, c = sources(instruction, texts, kinds, instruction.bits("op_sel"))
    field = {"_f32": "DWORD", "lo_f16": "WORD_0", "hi_f16": "WORD_1"}[result]
    write = destination(out, result[-3:], field, keeps_rest=True)
    return lambda waves: write(waves, fma(a(waves), b(waves), c(waves)).astype(np.float32))


def _half_of_pair(text, kind, is_high, negates):
    if TYPES[kind].itemsize == 2:
        read = source(text, kind, "WORD_1" if is_high else "WORD_0")
    else:
        both = words(text, kind) if is_register(text) or not is_high else words("0")

        def read(waves):
            return both(waves)[is_high].view(TYPES[kind])

    return (lambda waves: -read(waves)) if negates else read


@decodes(r"v_pk_(\w+)_(f32|b32|[fuib]16)")
def packed(instruction, stem, kind):
    out, *texts = instruction.operands
    low, high = (
        [_half_of_pair(text, kind, *bits) for text, *bits in zip(texts, chosen, negated, strict=False)]
        for chosen, negated in [
            (instruction.bits("op_sel"), instruction.bits("neg_lo")),
            (instruction.bits("op_sel_hi", default=1), instruction.bits("neg_hi")),
        ]
    )
    halves, function = [low[:1], low[1:]] if stem == "mov" else [low, high], OF_ONE_TYPE[stem]
    if instruction.flag("clamp"):
        function = _clamped(function, kind)

    def step(waves):
        results = [function(*[read(waves) for read in half]).astype(TYPES[kind]) for half in halves]
        results = [pair(*results)] if TYPES[kind].itemsize == 2 else [each.view(U32) for each in results]
        set_words(waves, out, np.stack(np.broadcast_arrays(*results), -1))

    return step


@decodes(r"v_(\w+)")
def arithmetic(instruction, name):
    found = signature(name, len(instruction.operands) - 1 + ("fmac" in name))
    return found and _step(instruction, *found)
