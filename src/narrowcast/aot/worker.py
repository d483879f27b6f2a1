"""Compile for a chip that is not here. This takes over Triton's driver, so it runs in a process of its own."""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from narrowcast.aot.jobs import Job, Outcome
from narrowcast.formats.layouts.fragments import WOVEN
from narrowcast.kernels.contract.calls import LinearCall
from narrowcast.kernels.contract.samples import sample_call
from narrowcast.kernels.hopper import unweave
from narrowcast.targets import Target

_SECONDS_A_JOB = 300
_ROWS = 2048  # it matters only to casts down columns, whose results have rows this long
_INSTRUCTION = re.compile(r"(?<![\w.])(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|cvt\.|v_mfma|v_wmma|v_cvt)[\w.:]*")

triton_key()  # hashes the compiler: once here, not in every process forked from this one


class _StandInDriver:
    """Enough of a driver for Triton's JIT, so that binaries get the cache keys a real launch would ask for."""

    def __init__(self, target: Target) -> None:
        arch = int(target.name.removeprefix("sm_")) if target.backend == "cuda" else target.name
        self.target = GPUTarget(target.backend, arch, target.warp_size)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_batch(jobs: list[Job], cache: Path | None) -> list[Outcome]:
    """All jobs must be for one target."""
    triton.runtime.driver.set_active(_StandInDriver(jobs[0].target))
    if cache is not None:
        triton.knobs.cache.dir = str(cache)
        triton.knobs.compilation.store_binary_only = True
    return [_compile(job) for job in jobs]


def _compile(job: Job) -> Outcome:
    signal.alarm(_SECONDS_A_JOB)
    call = sample_call(job.variant, _ROWS, torch.device("meta"), job.entry.layout)
    launches = job.entry.load().plan(call, job.entry, job.target, job.tile)
    if isinstance(call, LinearCall) and call.layout in WOVEN:  # a backward pass unweaves it
        launches.append(unweave.plan(call.weight)[1])
    # A failing compiler writes its cause, amid pages of IR, straight to the file descriptors.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            binaries = [launch.compile() for launch in launches]
        except Exception as error:
            sys.stdout.flush()
            log.seek(0)
            cause = re.search(r"(?:error|fatal)\s*: (.*)", log.read())
            return Outcome(error=cause[1] if cause else str(error).strip().splitlines()[-1])
    return Outcome(
        instructions=frozenset(name for binary in binaries for name in _INSTRUCTION.findall(_assembly(binary))),
        shared_bytes=max(binary.metadata.shared for binary in binaries),
        tensor_memory=max(getattr(binary.metadata, "tmem_size", None) or 0 for binary in binaries),
    )


def _assembly(binary: Any) -> str:
    return str(binary.asm.get("ptx") or binary.asm.get("amdgcn") or "")
