"""Read assembly text, and turn each line into a step: a function that advances `Waves`."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_MODIFIER = re.compile(r"(\w+):(.+)|(offen|lds|clamp|glc|slc|dlc|sc0|sc1|nt|row_mirror|row_half_mirror)")
# They say where an instruction is encoded or how it is issued, or are later names for the same thing.
_SPELLINGS = re.compile(r"_e32|_e64|_sdwa|_dpp|(?<=^v)_dual|_nc(?=_)|_num(?=_)")
_DECODERS = []


class UnknownInstruction(Exception):
    pass


class Instruction(NamedTuple):
    chip: str
    name: str
    operands: list
    modifiers: dict  # a decoder removes those that it has understood

    def number(self, modifier):
        return int(self.modifiers.pop(modifier, "0"), 0)

    def flag(self, modifier):
        return self.modifiers.pop(modifier, None) is not None

    def bits(self, modifier, default=0):
        """Such as op_sel:[0,1], with one for each source and then one for the result."""
        return [*map(int, re.findall(r"\d", self.modifiers.pop(modifier, ""))), *[default] * 4]


def decodes(pattern):
    """Registers `decoder(instruction, *groups)`, which returns a step, or None if the name is not its own after all."""

    def register(decoder):
        _DECODERS.append((re.compile(pattern), decoder))
        return decoder

    return register


def parse(line, chip):
    name, *tokens = _TOKEN.findall(line)
    operands, modifiers = [], {}
    for token in tokens:
        if match := _MODIFIER.fullmatch(token):
            modifiers[match[1] or match[3]] = match[2] or ""
        else:
            operands.append(token)
    return Instruction(chip, _SPELLINGS.sub("", name), operands, modifiers)


def decode(line, chip):
    if "::" in line:
        return _together(*(decode(half, chip) for half in line.split("::")))
    instruction = parse(line, chip)
    for pattern, decoder in _DECODERS:
        if match := pattern.fullmatch(instruction.name):
            try:
                step = decoder(instruction, *match.groups())
            except (KeyError, ValueError, TypeError) as error:
                raise UnknownInstruction(f"{line} ({error!r})") from error
            if step is not None and not instruction.modifiers:
                return step
    raise UnknownInstruction(line)


def _together(first, second):
    """Both halves of a dual issue read their sources before either writes."""

    def step(waves):
        before = waves.v.copy()
        first(waves)
        written = {at: new for at, new in enumerate(waves.v) if new is not before[at]}
        waves.v = before
        second(waves)
        for at, new in written.items():
            waves.v[at] = new

    return step
