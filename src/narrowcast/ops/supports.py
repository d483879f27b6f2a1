"""narrowcast.supports"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS, get_format
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Entry, Level, parse_version
from narrowcast.kernels.contract.specs import SPEC_OF
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.runs import RUNS, has_run, was_interpreted
from narrowcast.kernels.triton_backend import TRITON, TRITON_OF_TORCH, TRITON_VERSIONS
from narrowcast.ops.compute import checked_compute, choose, least_rows
from narrowcast.runtime.selection import INSTALLED, Assumed, cause, first_fitting, usable_entries, version_of
from narrowcast.targets import Target, get_target, target_of, usable_device
from narrowcast.targets.architectures import matches

SIGNATURES = {op: spec.signature for op, spec in SPEC_OF.items() if spec.signature}


@dataclass(frozen=True)
class Support:
    """How an op runs on a chip. Falsy only if the request is meaningless."""

    level: Level
    reason: str
    kernel: str | None = None
    evidence: Literal["run", "interpreted", "compiled"] | None = None

    def __bool__(self) -> bool:
        return self.level != "unsupported"


def supports(
    op: str,
    *formats: str,
    target: str | torch.device | None = None,
    rows: int | None = None,
    triton: str | None = None,
    compute: str | None = None,
) -> Support:
    """Say how `op` runs for these formats, with no GPU needed and nothing compiled.

    `target` is a name such as "gfx942" or a device; by default the current GPU, or else the CPU.
    `triton` is a version; by default the installed one. `rows`, the M of a matmul, can change
    the kernel, since large products may go to torch's. With `compute`, the answer is for the product
    of the rounded operands, and by default for rows enough to round them.
    """
    names = resolve_formats(op, formats)
    chip = resolve_target(target)
    if rows is not None and rows < 0:
        raise ArgumentError(f"rows must not be negative, but is {rows}")
    for (kind, _), name in zip(SIGNATURES[op], names, strict=True):
        if kind == ("plain" if name in FORMATS else "narrow"):
            return Support("unsupported", f"{op} takes a {kind} format where {name} stands")
    assumed = _assumed_triton(triton, chip)
    if (compute := checked_compute(compute)) is None:
        return answer(op, names, chip, assumed, rows or 0)
    exact = SPEC_OF[op].typical(op, names)
    if not isinstance(exact, LinearVariant):
        return Support("unsupported", f"`compute` is for matmuls, not for {op}")
    rows = least_rows(chip, compute) * max(1, exact.experts) if rows is None else rows
    product, why_exact = choose(compute, exact, rows, chip, assumed=assumed)
    if product is None or product.formats == names:
        found = answer(op, names, chip, assumed, rows)
        return replace(
            found, reason=f"the product stays exact, as {why_exact or 'it is in FP8 already'}: {found.reason}"
        )
    found = _answer(product, chip, assumed, rows)
    return replace(found, reason=f"the operands are rounded to {' x '.join(product.formats)}: {found.reason}")


def answer(op: str, formats: tuple[str, ...], chip: Target, assumed: Assumed = INSTALLED, rows: int = 0) -> Support:
    return _answer(SPEC_OF[op].typical(op, formats), chip, assumed, rows)


def _answer(variant: Variant, chip: Target, assumed: Assumed, rows: int) -> Support:
    entry = first_fitting(usable_entries(variant.op, variant.formats, chip, assumed=assumed), variant, rows)
    why = cause(entry, variant, rows, chip, assumed)
    reason = f"{why}, so {entry.how}" if why else f"on {chip.name} {entry.how}"
    if chip.borrows_from:
        reason += f" ({chip.name} is not a listed target, and takes {chip.borrows_from}'s kernels)"
    if chip.runs_on:
        reason += f" (this {chip.runs_on} stands in for {chip.name})"
    return Support(entry.level, reason, entry.name, _evidence(entry, chip, assumed))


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
    if isinstance(target, str) and target.partition(":")[0] not in ("cuda", "meta") and ":" not in target:
        return get_target(target)
    return target_of(usable_device(target))


def _assumed_triton(asked: str | None, chip: Target) -> Assumed:
    if asked is not None:
        return {TRITON: parse_version(asked)}
    if chip.is_gpu and not chip.is_present and TRITON.version() is None:
        return {TRITON: TRITON_OF_TORCH.get(parse_version(torch.__version__), TRITON_VERSIONS[-1])}
    return INSTALLED


def _evidence(entry: Entry, chip: Target, assumed: Assumed) -> Literal["run", "interpreted", "compiled"] | None:
    if entry.is_reference:
        return "run" if chip.name in ("cpu", *(name for name, _, _ in RUNS)) else None
    if has_run(entry, chip, version_of(entry, assumed)):
        return "run"
    if was_interpreted(entry, chip, version_of(entry, assumed)):
        return "interpreted"
    return "compiled" if entry.tiles and not chip.borrows_from else None


def is_arch(*specs: str, target: str | torch.device | None = None) -> bool:
    """Whether the chip is one of these: exact ("sm_90", "gfx942", "Hopper") or a range (">=sm_89,<sm_120").

    For what depends on the chip alone. A newer chip can lack what an older one has, so ask `supports` where you can.
    """
    if not specs:
        raise ArgumentError("name at least one architecture or range")
    name = resolve_target(target).name
    verdicts = [matches(name, spec) for spec in specs]  # all of them, so that a typo shows on every chip
    return any(verdicts)
