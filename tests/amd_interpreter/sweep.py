"""Run kernels against the reference, in processes that each serve one chip."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import every_code
import torch
from helpers import linear_call

from amd_interpreter.backend import fault_of, interpreted, take_over_triton
from narrowcast.formats.layouts import LAYOUTS
from narrowcast.kernels.contract.specs import COVERING
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.proof.prove import defect_of, proof_jobs
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS

CHIPS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


def processes(count=None):
    """Each task gets a new one, since it takes over Triton's driver."""
    multiprocessing.set_forkserver_preload([__name__, "narrowcast.kernels.triton_backend.cross"])
    return ProcessPoolExecutor(count, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)


def jobs_of(chip, variant):
    """Triton's kernels, with those for which the table says that it picks a wrong instruction."""
    jobs = [job for job in proof_jobs(variant, TARGETS[chip]) if job.entry.backend is TRITON]
    return [job for job in jobs if not defect_of(job) or defect_of(job).symptom == "picks a wrong instruction"]


def check_variant(chip, index, tiles=slice(None)):
    """For each tile of a covering variant: its name, and what was wrong or None."""
    torch.set_num_threads(1)
    target, results = take_over_triton(chip), {}
    for job in jobs_of(chip, COVERING[index])[tiles]:
        fault = fault_of(job.entry, job.variant, target, job.tile)
        if defect_of(job):
            is_wrong = re.search("is off by|values wrong", fault or "")
            fault = None if is_wrong else f"should give wrong values, but {fault or 'is right'}"
        results[f"{job}, {job.entry.layout}"] = fault
    return results


def check_codes(chip, format):
    torch.set_num_threads(1)
    target, results = take_over_triton(chip), {}
    entries = [each for each in entries_for("linear", ("bf16", format), target) if each.name == "widened_dot"]
    for entry in map(interpreted, entries):
        for x, weight in every_code.operands(format, entry.layout):
            call = linear_call(x, weight, None, torch.float32).reordered(LAYOUTS[entry.layout].pack)
            entry.backend.run(entry, call, target, entry.tiles[0])
            name = f"{chip} every code of {format}, {entry.layout}, in {x.dtype}"
            results[name] = every_code.difference(call.out, weight)
    return results
