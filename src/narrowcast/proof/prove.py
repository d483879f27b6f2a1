"""Hold the kernel table's claims against the machine code."""

import random
import re
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from narrowcast.aot.jobs import Job, compile_jobs, dispatched_jobs, misfit, picked, require_compiler
from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Defect, MachineCode
from narrowcast.kernels.contract.specs import COVERING, SPEC_OF
from narrowcast.proof import main_loop
from narrowcast.proof.main_loop import counted_jobs
from narrowcast.runtime.selection import INSTALLED, Assumed, entries_for, version_of
from narrowcast.targets import TARGETS, Target

# Any matrix instruction on narrow operands. Emulated matmuls may hold FP8 converts, which do not count.
_NARROW_MATRIX = re.compile(r"(wgmma|tcgen05|mma|v_mfma|v_wmma)\S*(e4m3|e5m2|e2m1|f8|mxf)")
_NARROW_CONVERT = re.compile(r"(cvt|v_cvt)\S*(e4m3|e5m2|e2m1|e2m3|e3m2|fp8|bf8|fp4)")
_TWO_ROUNDINGS = "cvt.rz.f16.f32"  # how Triton begins its own FP8 cast on sm_89
_AMD_TYPES = {"e4m3": "fp8", "e5m2": "bf8"}


class Proof(NamedTuple):
    jobs: list[Job]
    failures: list[str]


def prove(
    targets: Iterable[str] = TARGETS,
    variants: Iterable[Variant] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Proof:
    """Cross-compile, with the installed compilers, every tile that the dispatcher picks for these requests.

    By default they are the covering variants, and those whose main loops are counted.
    """
    chips, asked = [TARGETS[name] for name in targets], COVERING if variants is None else list(variants)
    require_compiler(chips)
    jobs = [job for chip in chips for variant in asked for job in proof_jobs(variant, chip)]
    counted = [job for job in main_loop.counted_jobs() if job.target in chips and variants is None]
    return check(jobs + counted, progress)


def check(jobs: list[Job], progress: Callable[[int, int], None] | None = None) -> Proof:
    outcomes = compile_jobs(jobs, progress=progress)
    faults = {job: _fault(job, outcomes[job], defect_of(job)) for job in jobs}
    return Proof(jobs, [f"{job}: {fault}" for job, fault in faults.items() if fault])


def proof_jobs(variant: Variant, target: Target, assumed: Assumed = INSTALLED) -> list[Job]:
    """What is dispatched, and also the best entry if the table says that this compiler cannot serve it."""
    best = picked(entries_for(variant.op, variant.formats, target), variant)
    firsts = [Job(target, entry, variant, tile) for entry in best for tile in entry.tiles_for(variant, target)[:1]]
    return [job for job in firsts if defect_of(job, assumed)] + dispatched_jobs(variant, target, assumed)


def defect_of(job: Job, assumed: Assumed = INSTALLED) -> Defect | None:
    version = version_of(job.entry, assumed)
    return None if version is None else job.entry.defect(job.variant.formats, job.target.name, version)


def _fault(job: Job, outcome: MachineCode, defect: Defect | None) -> str | None:
    pattern = _NARROW_CONVERT if SPEC_OF[job.entry.op].narrow_work == "convert" else _NARROW_MATRIX
    narrow = sorted(filter(pattern.match, outcome.instructions))
    wanted = _wanted_instruction(job)
    is_native = wanted is not None and any(re.match(wanted, name) for name in outcome.instructions)
    if defect is not None:
        seen = "picks a wrong instruction" if narrow else "widens the operands"
        seen = "fails to compile it" if outcome.error else "builds it natively" if is_native else seen
        claim = f"the table says that {job.entry.backend.name} {defect.symptom}"
        return None if seen == defect.symptom else f"{claim}, but it {seen}"
    if outcome.error:
        return f"does not compile: {outcome.error}"
    if wanted and not is_native:
        return f"is listed as native, but has no {wanted}"
    if job.entry.uses and not any(re.match(job.entry.uses, name) for name in outcome.instructions):
        return f"is said to use {job.entry.uses}, but does not"
    # An exact widening to a wider narrow type is still emulation.
    unlisted = [name for name in narrow if not job.entry.widens_to or f".f32.{job.entry.widens_to}." not in name]
    if not wanted and unlisted:
        return f"is listed as emulated, but has {unlisted[0]}"
    if _TWO_ROUNDINGS in outcome.instructions:
        return f"rounds twice, through {_TWO_ROUNDINGS}"
    if outcome.reduces_scattered_lanes:
        return "reduces over lanes that are not adjacent, which Triton before 3.8 shuffles wrongly"
    if outcome.releases_early:
        return "releases a slot of shared memory with no barrier, while other warps may still read it"
    return misfit(job, outcome) or main_loop.excess(job, outcome)


def _wanted_instruction(job: Job) -> str | None:
    if job.entry.instruction is None:
        return None
    names = [FORMATS[name].element.name if name in FORMATS else name for name in job.variant.formats]
    if job.target.has("hip"):
        names = [_AMD_TYPES.get(name.removesuffix("fnuz"), name) for name in names]
    return job.entry.instruction.format(x=names[0], w=names[-1])


_ON_EVERY_TARGET = ("linear", "quantize")


def sampled_jobs(assumed: Assumed = INSTALLED) -> list[Job]:
    """Few jobs that reach every entry, every defect of these compilers, and a matmul and a cast on every target."""
    jobs = [job for target in TARGETS.values() for variant in COVERING for job in proof_jobs(variant, target, assumed)]
    random.Random(0).shuffle(jobs)  # so that tiles and formats vary
    reached: set[Hashable] = set()
    sample = []
    for least_gain in (2, 1):
        for job in jobs:
            if len(gain := _claims(job, assumed) - reached) >= least_gain:
                reached |= gain
                sample.append(job)
    return sample + counted_jobs()[::10]


def _claims(job: Job, assumed: Assumed) -> set[Hashable]:
    if defect := defect_of(job, assumed):
        return {defect}
    on_target = [(job.target, job.entry.op)] if job.entry.op in _ON_EVERY_TARGET else []
    return {job.entry, *on_target}
