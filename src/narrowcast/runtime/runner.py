"""Run a call on one given entry of the table."""

from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.runtime import tuned
from narrowcast.stores import store
from narrowcast.targets import Target

_compiled: set[tuple[object, ...]] = store(set())


def run_entry(entry: Entry, call: Call, target: Target, tile: Tile | None = None) -> None:
    """The call's weight must be in the entry's layout. Without `tile`, it gets a tuned one or its own."""
    compile_entry(entry, call, target)
    entry.backend.run(entry, call, target, tile or tuned.tile_for(entry, call, target))


def compile_entry(entry: Entry, call: Call, target: Target) -> None:
    key = (entry, call.device, call.variant)
    if key not in _compiled:
        entry.backend.compile(entry, call, target)
        _compiled.add(key)
