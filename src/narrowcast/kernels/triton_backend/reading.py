"""Facts that the proof reads from a compiled kernel: its PTX or AMD assembly, and its IR with layouts (TTGIR)."""

import itertools
import json
import re

_INSTRUCTION = re.compile(
    r"(?<![\w.])(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|cp\.async|cvt\.|v_mfma|v_wmma|v_cvt)[\w.:]*"
)
_AMD_MATRIX = re.compile(r"\bv_(?:mfma|wmma)")
_AMD_VECTOR = re.compile(r"(?:^\s*|:: )v_(?!mfma|wmma)", re.M)  # a dual issue counts as two
_AMD_BRANCH = re.compile(r"s_c?branch\w* (\.LBB\w+)")
_AMD_BLOCK_START = re.compile(r"^(?=\.LBB\w+:|; %bb\.)", re.M)
_AMD_NO_RETURN = re.compile(r"\bs_(?:branch|endpgm)\b")
_RELEASE = "mbarrier.arrive.shared"
_AROUND_A_RELEASE = re.compile(rf"^\$L__BB\w+:|(?<![\w.])(?:bar\.sync|wgmma\.|ld\.shared|ldmatrix|{_RELEASE})", re.M)
_LINEAR_LAYOUT = re.compile(r"^(#\w+) = #ttg\.linear<.*lane = (\[.*?\]), warp", re.M)
_REDUCTION = re.compile(r'"tt\.reduce"\(.*?axis = (\d+).*?\}\) : \(tensor<(.*?)\) ->', re.S)


def instructions(assembly: str) -> list[str]:
    """The mnemonics that multiply, convert or copy."""
    return _INSTRUCTION.findall(assembly)


def spilled_registers(assembly: str) -> int:
    return sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", assembly)))


def main_loop(assembly: str) -> str:
    """The blocks of AMD's code that lie on a cycle with a matrix instruction."""
    blocks = _AMD_BLOCK_START.split(assembly)
    by_label = {block.partition(":")[0]: at for at, block in enumerate(blocks)}

    def reached_from(start: int) -> set[int]:
        reached, waiting = set[int](), [start]
        while waiting:
            at = waiting.pop()
            following = {by_label[label] for label in _AMD_BRANCH.findall(blocks[at])}
            if at + 1 < len(blocks) and not _AMD_NO_RETURN.search(blocks[at]):
                following.add(at + 1)
            waiting += following - reached
            reached |= following
        return reached

    looping = {at for at, block in enumerate(blocks) if _AMD_MATRIX.search(block) and at in reached_from(at)}
    after = set[int]().union(*map(reached_from, looping))
    return "".join(blocks[at] for at in sorted(after) if looping & reached_from(at))


def loop_instructions(assembly: str) -> int:
    """The main loop's vector instructions, but for the matrix ones."""
    return len(_AMD_VECTOR.findall(main_loop(assembly)))


def releases_early(ptx: str) -> bool:
    """In a kernel with wgmma, each release must follow a barrier, with no read and no branch's target between."""
    pairs = itertools.pairwise(_AROUND_A_RELEASE.findall(ptx))
    return "wgmma." in ptx and any(second == _RELEASE and first != "bar.sync" for first, second in pairs)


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
