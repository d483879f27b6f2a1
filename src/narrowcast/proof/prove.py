"""Hold the kernel table's claims against the machine code."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from narrowcast.aot.jobs import Job, Outcome, compile_jobs, compiler_version, dispatched_jobs, misfit
from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Defect, Version
from narrowcast.proof.coverage import COVERING
from narrowcast.runtime.selection import entries_for, first_fitting
from narrowcast.targets import GPU_TARGETS, Target, get_target

# Any matrix instruction on narrow operands. Emulated matmuls may hold FP8 converts, which do not count.
_NARROW_MATRIX = re.compile(r"(wgmma|tcgen05|mma|v_mfma|v_wmma)\S*(e4m3|e5m2|e2m1|f8|mxf)")
_NARROW_CONVERT = re.compile(r"(cvt|v_cvt)\S*(e4m3|e5m2|e2m1|e2m3|e3m2|fp8|bf8|fp4)")
_TWO_ROUNDINGS = "cvt.rz.f16.f32"  # how Triton begins its own FP8 cast on sm_89
_AMD_TYPES = {"e4m3": "fp8", "e5m2": "bf8"}


class Proof(NamedTuple):
    jobs: list[Job]
    failures: list[str]


def prove(
    targets: Iterable[str] = GPU_TARGETS,
    variants: Iterable[Variant] = COVERING,
    progress: Callable[[int, int], None] | None = None,
) -> Proof:
    """Cross-compile, with the installed Triton, every tile that the dispatcher picks for these requests."""
    triton, variants = compiler_version(), list(variants)
    jobs = [job for name in targets for variant in variants for job in proof_jobs(variant, get_target(name), triton)]
    outcomes = compile_jobs(jobs, progress=progress)
    faults = {job: _fault(job, outcomes[job], _defect(job, triton)) for job in jobs}
    return Proof(jobs, [f"{job}: {fault}" for job, fault in faults.items() if fault])


def proof_jobs(variant: Variant, target: Target, triton: Version) -> list[Job]:
    """What is dispatched, and also the entry that the gate says this Triton cannot serve."""
    best = first_fitting(entries_for(variant.op, variant.formats, target.name), variant, rows=0)
    is_blamed = best.defect(variant.formats, target.name, triton)
    blamed = [Job(target, best, variant, best.tiles_for(variant)[0])] if is_blamed else []
    return blamed + dispatched_jobs(variant, target, triton)


def _defect(job: Job, triton: Version) -> Defect | None:
    return job.entry.defect(job.variant.formats, job.target.name, triton)


def _fault(job: Job, outcome: Outcome, defect: Defect | None) -> str | None:
    narrow = sorted(
        filter((_NARROW_CONVERT if "quantize" in job.entry.op else _NARROW_MATRIX).match, outcome.instructions)
    )
    wanted = _wanted_instruction(job)
    is_native = wanted is not None and any(re.match(wanted, name) for name in outcome.instructions)
    if defect is not None:
        seen = "picks a wrong instruction" if narrow else "widens the operands"
        seen = "fails to compile it" if outcome.error else "builds it natively" if is_native else seen
        return None if seen == defect.symptom else f"the table says that Triton {defect.symptom}, but it {seen}"
    if outcome.error:
        return f"does not compile: {outcome.error}"
    if wanted and not is_native:
        return f"is listed as native, but has no {wanted}"
    # An exact widening to a wider narrow type is still emulation.
    unlisted = [name for name in narrow if not job.entry.widens_to or f".f32.{job.entry.widens_to}." not in name]
    if not wanted and unlisted:
        return f"is listed as emulated, but has {unlisted[0]}"
    if _TWO_ROUNDINGS in outcome.instructions:
        return f"rounds twice, through {_TWO_ROUNDINGS}"
    return misfit(job, outcome)


def _wanted_instruction(job: Job) -> str | None:
    if job.entry.instruction is None:
        return None
    names = [FORMATS[name].element.name if name in FORMATS else name for name in job.variant.formats]
    if job.target.backend == "hip":
        names = [_AMD_TYPES.get(name.removesuffix("fnuz"), name) for name in names]
    return job.entry.instruction.format(x=names[0], w=names[1])
