"""A share of the proof that is quick enough for every change."""

import random
from collections.abc import Hashable

from narrowcast.aot.jobs import Job
from narrowcast.kernels.contract.specs import COVERING
from narrowcast.proof.main_loop import counted_jobs
from narrowcast.proof.prove import defect_of, proof_jobs
from narrowcast.runtime.selection import INSTALLED, Assumed
from narrowcast.targets import TARGETS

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
