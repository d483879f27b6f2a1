"""Cross-compile many kernels in parallel."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from narrowcast.errors import UnsupportedError
from narrowcast.formats.layouts.fragments import WOVEN
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import TRITON_VERSIONS, Entry, Tile, Version, any_formats, any_variant
from narrowcast.runtime.selection import candidates, first_fitting, installed_triton
from narrowcast.targets import Target

_BATCH = 6
_TENSOR_MEMORY_COLUMNS = 512


class Job(NamedTuple):
    target: Target
    entry: Entry
    variant: Variant
    tile: Tile

    def __str__(self) -> str:
        return f"{self.target.name} {self.variant} on {self.entry.name}, tile {self.tile}"


class Outcome(NamedTuple):
    error: str | None = None
    instructions: frozenset[str] = frozenset()  # matrix and convert mnemonics
    shared_bytes: int = 0
    tensor_memory: int = 0  # columns


def misfit(job: Job, outcome: Outcome) -> str | None:
    """The compiler does not check these limits; the launch would."""
    if outcome.shared_bytes > job.target.shared_kib << 10:
        return f"needs {outcome.shared_bytes} bytes of shared memory, but the chip has {job.target.shared_kib} KiB"
    if outcome.tensor_memory > _TENSOR_MEMORY_COLUMNS:
        return f"needs {outcome.tensor_memory} columns of tensor memory, but the chip has {_TENSOR_MEMORY_COLUMNS}"
    return None


def compiler_version() -> Version:
    version = installed_triton()
    if version not in TRITON_VERSIONS:
        raise UnsupportedError("compiling kernels needs Triton 3.6, 3.7 or 3.8: pip install 'triton>=3.6,<3.9'")
    return version


def dispatched_jobs(variant: Variant, target: Target, triton: Version) -> list[Job]:
    """Every configuration that the dispatcher can pick, whether or not the weight is prepared."""
    by_layout = (candidates(variant.op, variant.formats, target.name, triton, layout) for layout in (*WOVEN, CANONICAL))
    picked = (first_fitting(entries, variant, rows=0) for entries in by_layout)
    return [Job(target, entry, variant, tile) for entry in dict.fromkeys(picked) for tile in entry.tiles_for(variant)]


def compile_jobs(
    jobs: Sequence[Job],
    cache: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    processes: int | None = None,
) -> dict[Job, Outcome]:
    """With `cache`, binaries go to that folder in place of Triton's own, without their assembly."""
    by_target = [[job for job in jobs if job.target == target] for target in dict.fromkeys(job.target for job in jobs)]
    batches = [group[start : start + _BATCH] for group in by_target for start in range(0, len(group), _BATCH)]
    multiprocessing.get_context("forkserver").set_forkserver_preload(["narrowcast.aot.worker"])
    outcomes: dict[Job, Outcome] = {}
    pool = ThreadPoolExecutor(processes or len(os.sched_getaffinity(0)))
    try:
        for done in as_completed(pool.submit(_in_own_process, batch, cache) for batch in batches):
            outcomes |= done.result()
            if progress is not None:
                progress(len(outcomes), len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    return {job: outcomes[job] for job in jobs}


def _in_own_process(batch: list[Job], cache: Path | None) -> dict[Job, Outcome]:
    """A process serves one target: Triton 3.6's LLVM can abort when it goes from one AMD chip to the next."""
    from narrowcast.aot.worker import compile_batch

    # An entry's predicates cannot be pickled, and compiling does not need them.
    portable = [
        job._replace(entry=replace(job.entry, accepts=any_formats, fits=any_variant, defects=())) for job in batch
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        try:
            return dict(zip(batch, process.submit(compile_batch, portable, cache).result(), strict=True))
        except BrokenProcessPool:
            if len(batch) == 1:
                return {batch[0]: Outcome(error="the compiler crashed or ran out of time")}
    return {job: _in_own_process([job], cache)[job] for job in batch}
