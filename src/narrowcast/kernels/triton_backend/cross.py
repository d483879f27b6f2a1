"""Compile for a chip that is not here. This takes over Triton's driver, so it runs in a process of its own."""

import os
import re
import sys
import tempfile
from pathlib import Path

import triton

from narrowcast.compat.triton_internals import compile_for_absent_chip, triton_key
from narrowcast.kernels.contract.entry import MachineCode
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.triton_backend import reading
from narrowcast.targets import Target

triton_key()  # hashes the compiler: once here, not in every process forked from this one


def compile_for(target: Target, launches: list[Launch], cache: Path | None) -> MachineCode:
    """With `cache`, binaries go to that folder in place of Triton's own, without their assembly."""
    compile_for_absent_chip(target.name, target.warp_size)
    if cache is not None:
        triton.knobs.cache.dir = str(cache)
        triton.knobs.compilation.store_binary_only = True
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
            return MachineCode(error=cause[1] if cause else str(error).strip().splitlines()[-1])
    assemblies = [binary.asm.get("ptx") or binary.asm.get("amdgcn") or "" for binary in binaries]
    return MachineCode(
        instructions=frozenset(name for text in assemblies for name in reading.instructions(text)),
        shared_bytes=max(binary.metadata.shared for binary in binaries),
        tensor_memory=max(getattr(binary.metadata, "tmem_size", None) or 0 for binary in binaries),
        reduces_scattered_lanes=any(reading.reduces_scattered_lanes(each.asm.get("ttgir", "")) for each in binaries),
        releases_early=any(map(reading.releases_early, assemblies)),
        spilled_registers=max(map(reading.spilled_registers, assemblies)),
        loop_instructions=max(map(reading.loop_instructions, assemblies)),
    )
