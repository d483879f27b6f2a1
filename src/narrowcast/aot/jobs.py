"""Cross-compile many kernels in parallel."""

import faulthandler
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from narrowcast.errors import UnsupportedError
from narrowcast.formats.layouts import LAYOUTS
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Entry, MachineCode, Tile, any_formats, any_variant, as_listed
from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.runtime.selection import INSTALLED, Assumed, reachable, usable_entries
from narrowcast.targets import Target, having

_START_METHOD = "spawn" if sys.platform == "win32" else "forkserver"
_BATCH = 6
_SECONDS_A_JOB = 300
_ROWS = 2048  # it matters only to casts down columns, whose results have rows this long
_TENSOR_MEMORY_COLUMNS = 512


class Job(NamedTuple):
    target: Target
    entry: Entry
    variant: Variant
    tile: Tile

    def __str__(self) -> str:
        return f"{self.target.name} {self.variant} on {self.entry.name}, tile {self.tile}"


def misfit(job: Job, outcome: MachineCode) -> str | None:
    """The compiler does not check these limits; the launch would."""
    if outcome.shared_bytes > job.target.shared_kib << 10:
        return f"needs {outcome.shared_bytes} bytes of shared memory, but the chip has {job.target.shared_kib} KiB"
    if outcome.tensor_memory > _TENSOR_MEMORY_COLUMNS:
        return f"needs {outcome.tensor_memory} columns of tensor memory, but the chip has {_TENSOR_MEMORY_COLUMNS}"
    return None


def require_compiler(targets: Iterable[Target]) -> None:
    if any(target.is_gpu for target in targets) and (why := TRITON.why_unavailable(TRITON.version())):
        raise UnsupportedError(f"{why}: install one of those with pip")


def picked(entries: list[Entry], variant: Variant) -> list[Entry]:
    """Those that the dispatcher can pick, for any number of rows and whether or not the weight is prepared."""
    by_layout = ([each for each in entries if each.layout in (layout, CANONICAL)] for layout in reversed(LAYOUTS))
    return list(dict.fromkeys(entry for fitting in by_layout for entry in reachable(fitting, variant)))


def dispatched_jobs(variant: Variant, target: Target, assumed: Assumed = INSTALLED) -> list[Job]:
    entries = picked(usable_entries(variant.op, variant.formats, target, assumed=assumed), variant)
    return [Job(target, entry, variant, tile) for entry in entries for tile in entry.tiles_for(variant, target)]


def compile_jobs(
    jobs: Sequence[Job],
    cache: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    processes: int | None = None,
) -> dict[Job, MachineCode]:
    """With `cache`, binaries go to that folder in place of Triton's own, without their assembly."""
    by_target = [[job for job in jobs if job.target == target] for target in dict.fromkeys(job.target for job in jobs)]
    batches = [group[start : start + _BATCH] for group in by_target for start in range(0, len(group), _BATCH)]
    if sys.platform != "win32":
        multiprocessing.set_forkserver_preload([__name__, "narrowcast.kernels.triton_backend.cross"])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    outcomes: dict[Job, MachineCode] = {}
    pool = ThreadPoolExecutor(processes or cores)
    try:
        for done in as_completed(pool.submit(_in_own_process, batch, cache) for batch in batches):
            outcomes |= done.result()
            if progress is not None:
                progress(len(outcomes), len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    return {job: outcomes[job] for job in jobs}


def _in_own_process(batch: list[Job], cache: Path | None) -> dict[Job, MachineCode]:
    """A process serves one target: Triton 3.6's LLVM can abort when it goes from one AMD chip to the next."""
    # An entry's predicates cannot be pickled, and compiling does not need them.
    stripped = partial(replace, chips=having(), accepts=any_formats, fits=any_variant, fit_tile=as_listed, defects=())
    portable = [job._replace(entry=stripped(job.entry)) for job in batch]
    with ProcessPoolExecutor(1, multiprocessing.get_context(_START_METHOD)) as process:
        try:
            return dict(zip(batch, process.submit(_compile_batch, portable, cache).result(), strict=True))
        except BrokenProcessPool:
            if len(batch) == 1:
                return {batch[0]: MachineCode(error="the compiler crashed or ran out of time")}
    return {job: _in_own_process([job], cache)[job] for job in batch}


def _compile_batch(jobs: list[Job], cache: Path | None) -> list[MachineCode]:
    outcomes = []
    for target, entry, variant, tile in jobs:
        faulthandler.dump_traceback_later(_SECONDS_A_JOB, exit=True)  # even from inside the compiler's C++
        call = sample_call(variant, _ROWS, torch.device("meta"), entry.layout)
        outcomes.append(entry.backend.cross_compile(entry, call, target, tile, cache))
    return outcomes
