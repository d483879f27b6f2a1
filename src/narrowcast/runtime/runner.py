"""Run a call on one given entry of the table."""

import torch

from narrowcast.formats.layouts import to_canonical
from narrowcast.formats.layouts.fragments import WOVEN
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import compile_together
from narrowcast.runtime import prebuilt
from narrowcast.targets import Target

_compiled: set[tuple[object, ...]] = set()


def run_entry(entry: Entry, call: Call, target: Target, tile: Tile | None = None) -> None:
    """Without `tile`, the entry chooses one."""
    module = entry.load()
    if entry.layout == CANONICAL and call.layout != CANONICAL:
        call = call.reordered(canonical_weight)
    if not entry.tiles:
        module.run(call)
        return
    compile_tiles(entry, call, target)
    with torch.cuda.device(call.device):  # Triton launches on the current device and its current stream
        for launch in module.plan(call, entry, target, tile or module.choose_tile(call, entry, target)):
            launch.run()


def compile_tiles(entry: Entry, call: Call, target: Target) -> None:
    """Every tile at once, so that no later M waits for a compiler."""
    key = (entry, call.device, call.variant)
    if key in _compiled or not entry.tiles:
        return
    with torch.cuda.device(call.device):
        prebuilt.adopt()
        tiles = entry.tiles_for(call.variant)  # the last takes longest, so it starts first
        plans = (entry.load().plan(call, entry, target, tile) for tile in reversed(tiles))
        compile_together(launch for plan in plans for launch in plan)
    _compiled.add(key)


def canonical_weight(parts: Parts) -> Parts:
    """A packed copy for one call."""
    if parts.layout not in WOVEN or not parts.codes.is_cuda:
        return to_canonical(parts)
    from narrowcast.kernels.hopper import unweave  # it needs Triton, which the package does not

    canonical, launch = unweave.plan(parts)
    with torch.cuda.device(parts.codes.device):
        launch.run()
    return canonical
