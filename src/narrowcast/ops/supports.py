"""narrowcast.supports"""

from dataclasses import dataclass
from typing import Literal

import torch

from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS, get_format
from narrowcast.kernels.contract.calls import CAST_OPS, LINEAR_OPS, Variant
from narrowcast.kernels.contract.entry import TRITON_VERSIONS, Entry, Level, Version, dotted
from narrowcast.kernels.table import RUN_ON, why_not_native
from narrowcast.runtime.selection import (
    entries_for,
    first_fitting,
    installed_triton,
    parse_version,
    set_aside,
    usable_entries,
)
from narrowcast.targets import TARGETS, Target, get_target, target_of, usable_device
from narrowcast.targets.architectures import matches

# The formats each op takes, in order. A default may be left out.
SIGNATURES: dict[str, tuple[tuple[str, str | None], ...]] = {
    **dict.fromkeys(LINEAR_OPS, (("either", "bf16"), ("narrow", None))),
    **dict.fromkeys(CAST_OPS, (("plain", "bf16"), ("narrow", None))),
    "dequantize": (("narrow", None), ("plain", "bf16")),
}
# What each torch release's GPU builds bring.
_TRITON_OF_TORCH = {(2, 11): (3, 6), (2, 12): (3, 7), (2, 13): (3, 7), (2, 14): (3, 8)}


@dataclass(frozen=True)
class Support:
    """How an op runs on a chip. Falsy only if the request is meaningless."""

    level: Level
    reason: str
    kernel: str | None = None
    evidence: Literal["run", "compiled"] | None = None

    def __bool__(self) -> bool:
        return self.level != "unsupported"


def supports(
    op: str,
    *formats: str,
    target: str | torch.device | None = None,
    rows: int | None = None,
    triton: str | None = None,
) -> Support:
    """Say how `op` runs for these formats, with no GPU needed and nothing compiled.

    `target` is a name such as "gfx942" or a device; by default the current GPU, or else the CPU.
    `triton` is a version; by default the installed one. `rows`, the M of a matmul, can change
    the kernel but never the level, since every shipped tile reaches its entry's instruction.
    """
    names = resolve_formats(op, formats)
    chip = resolve_target(target)
    if rows is not None and rows < 0:
        raise ArgumentError(f"rows must not be negative, but is {rows}")
    for (kind, _), name in zip(SIGNATURES[op], names, strict=True):
        if kind == ("plain" if name in FORMATS else "narrow"):
            return Support("unsupported", f"{op} takes a {kind} format where {name} stands")
    return answer(op, names, chip, _triton_version(triton, chip), rows or 0)


def answer(op: str, formats: tuple[str, ...], chip: Target, triton: Version | None, rows: int = 0) -> Support:
    typical = Variant(op, formats, has_bias=False)
    best = first_fitting(entries_for(op, formats, chip.name), typical, rows)
    entry = first_fitting(usable_entries(op, formats, chip.name, triton), typical, rows)
    return Support(entry.level, _reason(entry, best, formats, chip, triton), entry.name, _evidence(entry, chip))


def resolve_formats(op: str, formats: tuple[str, ...]) -> tuple[str, ...]:
    if op not in SIGNATURES:
        raise ArgumentError(f"unknown op {op!r}; the ops are {', '.join(SIGNATURES)}")
    if len(formats) == 1:
        formats = tuple(default or formats[0] for _, default in SIGNATURES[op])
    if len(formats) != len(SIGNATURES[op]):
        raise ArgumentError(f"{op} takes one or {len(SIGNATURES[op])} formats, not {len(formats)}")
    plain = PLAIN_FORMATS.values()
    return tuple(
        str(name).lower() if str(name).lower() in plain else get_format(name, also=plain).name for name in formats
    )


def resolve_target(target: str | torch.device | None) -> Target:
    if isinstance(target, str) and target.partition(":")[0] not in ("cuda", "mps", "meta"):
        return get_target(target)
    return target_of(usable_device(target))


def _triton_version(asked: str | None, chip: Target) -> Version | None:
    if asked is not None:
        return parse_version(asked)
    if installed_triton() is None and not chip.is_present:
        return _TRITON_OF_TORCH.get(parse_version(torch.__version__))
    return installed_triton()


def _evidence(entry: Entry, chip: Target) -> Literal["run", "compiled"] | None:
    if chip.name == "cpu" or chip.name in RUN_ON:
        return "run"
    return "compiled" if entry.targets else None


def _reason(entry: Entry, best: Entry, formats: tuple[str, ...], chip: Target, triton: Version | None) -> str:
    if best is entry:
        if entry.level == "native":
            return f"on {chip.name} {entry.how}"
        if entry.level == "emulated":
            return f"{why_not_native(entry.op, formats, chip.name)}, so {entry.how}"
        known = (
            f"{entry.op} has no GPU kernel for {chip.name}"
            if chip.name in TARGETS
            else f"{chip.name} is not a listed target"
        )
        return f"{known}, so {entry.how}"
    if fault := set_aside.get((best, formats, chip.name)):
        return f"{best.name} failed its self-check on {chip.name} ({fault}), so {entry.how}"
    if triton not in TRITON_VERSIONS:
        found = "it is not installed" if triton is None else f"this is {dotted(triton)}"
        oldest, newest = dotted(TRITON_VERSIONS[0]), dotted(TRITON_VERSIONS[-1])
        return f"GPU kernels need Triton {oldest} to {newest} and {found}, so {entry.how}"
    defect = best.defect(formats, chip.name, triton)
    assert defect is not None
    needed = f"Triton {dotted(defect.fixed_in)}" if defect.fixed_in else f"a Triton after {dotted(TRITON_VERSIONS[-1])}"
    return f"{best.name} on {chip.name} needs {needed} ({dotted(triton)} {defect.symptom}), so {entry.how}"


def is_arch(*specs: str, target: str | torch.device | None = None) -> bool:
    """Whether the chip is one of these: exact ("sm_90", "gfx942", "Hopper") or a range (">=sm_89,<sm_120").

    For what depends on the chip alone. A newer chip can lack what an older one has, so ask `supports` where you can.
    """
    if not specs:
        raise ArgumentError("name at least one architecture or range")
    name = resolve_target(target).name
    verdicts = [matches(name, spec) for spec in specs]  # all of them, so that a typo shows on every chip
    return any(verdicts)
