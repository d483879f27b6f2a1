"""The back end for kernels in Triton and Gluon.

An entry's module has `choose_tile(call, entry, target)`, and `plan(call, entry, target, tile)`, which lists launches.
One that calls torch between its launches also has `run(call, entry, target, tile, start)`, and gives each to `start`.
"""

import functools
import importlib
import importlib.util
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Backend, Entry, MachineCode, Tile, Version, dotted, parse_version
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.observation import note_step
from narrowcast.kernels.triton_backend import direct, prebuilt
from narrowcast.targets import Target

TRITON_VERSIONS: tuple[Version, ...] = ((3, 6), (3, 7), (3, 8), (3, 9))
# What each torch release's GPU builds bring. A later one is judged by the newest Triton.
TRITON_OF_TORCH = {(2, 11): (3, 6), (2, 12): (3, 7), (2, 13): (3, 7), (2, 14): (3, 8)}

_compiling = threading.Lock()


@functools.cache
def _installed() -> Version | None:
    if importlib.util.find_spec("triton") is None:
        return None
    return parse_version(importlib.import_module("triton").__version__)


def compile_together(launches: Iterable[Launch]) -> None:
    """Compile in threads: Triton releases the GIL in its passes and in the assembler."""
    import triton

    from narrowcast.compat.triton_internals import start_driver, triton_key

    with _compiling, ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        hashing = pool.submit(triton_key)  # both take half a second, once a process
        start_driver()
        hashing.result()
        for launch in launches:
            launch.compile()


def run_launches(entry: Entry, call: Call, target: Target, tile: Tile | None, start: Callable[[Launch], None]) -> None:
    module = entry.load()
    tile = tile or module.choose_tile(call, entry, target)
    if hasattr(module, "run"):
        module.run(call, entry, target, tile, start)
    else:
        for launch in module.plan(call, entry, target, tile):
            start(launch)


def _start(launch: Launch) -> None:
    note_step(functools.partial(direct.launcher, launch, launch.run()))


class _Triton:
    name = "Triton"

    def version(self) -> Version | None:
        return _installed()

    def why_unavailable(self, version: Version | None) -> str | None:
        if version in TRITON_VERSIONS:
            return None
        found = "it is not installed" if version is None else f"this is {dotted(version)}"
        return f"GPU kernels need Triton {dotted(TRITON_VERSIONS[0])} to {dotted(TRITON_VERSIONS[-1])} and {found}"

    def compile(self, entry: Entry, call: Call, target: Target) -> None:
        """Every tile at once."""
        with torch.cuda.device(call.device):
            prebuilt.link_into_cache()
            tiles = entry.tiles_for(call.variant, target)  # the last takes longest, so it starts first
            plans = (entry.load().plan(call, entry, target, tile) for tile in reversed(tiles))
            compile_together(launch for plan in plans for launch in plan)

    def run(self, entry: Entry, call: Call, target: Target, tile: Tile | None) -> None:
        with torch.cuda.device(call.device):  # Triton launches on the current device and its current stream
            run_launches(entry, call, target, tile, _start)

    def cross_compile(self, entry: Entry, call: Call, target: Target, tile: Tile, cache: Path | None) -> MachineCode:
        from narrowcast.kernels.triton_backend.cross import compile_for

        return compile_for(target, entry.load().plan(call, entry, target, tile), cache)


TRITON: Backend = _Triton()
