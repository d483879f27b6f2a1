"""Run a call on one given entry of the table."""

import torch

from narrowcast.formats.layouts import to_canonical
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels import prebuilt
from narrowcast.kernels.calls import Call
from narrowcast.kernels.entry import Entry, Tile
from narrowcast.kernels.launch import compile_together
from narrowcast.targets import Target

_compiled: set[tuple[object, ...]] = set()


def run_entry(entry: Entry, call: Call, target: Target, tile: Tile | None = None) -> None:
    """Without `tile`, the entry chooses one."""
    module = entry.load()
    if entry.layout == CANONICAL:
        call = call.reordered(to_canonical)
    if not entry.targets:
        module.run(call)
        return
    # Triton launches on the current device and its current stream.
    with torch.cuda.device(call.device):
        key = (entry, call.device, call.variant)
        if key not in _compiled:  # every tile at once, so that no later M waits for a compiler
            prebuilt.adopt()
            tiles = entry.tiles_for(call.variant.role)
            compile_together(launch for each in tiles for launch in module.plan(call, entry, target, each))
            _compiled.add(key)
        for launch in module.plan(call, entry, target, tile or module.choose_tile(call, entry, target)):
            launch.run()
