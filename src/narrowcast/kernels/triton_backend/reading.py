"""Facts that the proof reads from a compiled kernel: its PTX or AMD assembly, and its IR with layouts (TTGIR)."""

import json
import re

_INSTRUCTION = re.compile(
    r"(?<![\w.])(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|cp\.async|cvt\.|v_mfma|v_wmma|v_cvt)[\w.:]*"
)
_AMD_MATRIX = re.compile(r"\bv_(?:mfma|wmma)")
_AMD_VECTOR = re.compile(r"(?:^\s*|:: )v_(?!mfma|wmma)", re.M)  # a dual issue counts as two
_AMD_BRANCH = re.compile(r"s_c?branch\w* (\.LBB\w+)")
_LINEAR_LAYOUT = re.compile(r"^(#\w+) = #ttg\.linear<.*lane = (\[.*?\]), warp", re.M)
_REDUCTION = re.compile(r'"tt\.reduce"\(.*?axis = (\d+).*?\}\) : \(tensor<(.*?)\) ->', re.S)


def instructions(assembly: str) -> list[str]:
    """The mnemonics that multiply, convert or copy."""
    return _INSTRUCTION.findall(assembly)


def spilled_registers(assembly: str) -> int:
    return sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", assembly)))


def loop_instructions(assembly: str) -> int:
    """Of the shortest loop that holds a matrix instruction, the other vector instructions."""
    loops = [assembly[assembly.index(f"\n{jump[1]}:") : jump.start()] for jump in _AMD_BRANCH.finditer(assembly)]
    return len(_AMD_VECTOR.findall(min(filter(_AMD_MATRIX.search, loops), key=len, default="")))


def reduces_scattered_lanes(ttgir: str) -> bool:
    """Only a linear layout can scatter them. In all others, a dimension's lanes differ in adjacent bits."""
    lane_steps = {name: json.loads(steps) for name, steps in _LINEAR_LAYOUT.findall(ttgir)}
    for axis_text, operands in _REDUCTION.findall(ttgir):
        layout = re.match(r"(.*?)(#(?!ttg\.)\w+)", operands)
        if layout is None or layout[2] not in lane_steps:
            continue
        axis = int(axis_text)
        for removed in re.findall(r"dim = (\d+)", layout[1]):  # a slice numbers the dimensions that it keeps
            axis += int(removed) <= axis
        if re.search("10+1", "".join("1" if step[axis] else "0" for step in lane_steps[layout[2]])):
            return True
    return False
