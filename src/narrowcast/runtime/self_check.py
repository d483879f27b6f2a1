"""Hold a kernel's values against the reference's, on the device at hand."""

import re

import torch

from narrowcast.errors import NarrowcastError
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.specs import SPEC_OF, sample_call, shrunk
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import entries_for
from narrowcast.runtime.trace import tracing
from narrowcast.targets import TARGETS, Target

_LEAST_ROWS = 16
_ERROR_CHARACTERS = 300  # a compiler's message ends with its cause
_NO_MEMORY = re.compile("out of memory|STATUS_ALLOC_FAILED|can't allocate memory")


def find_fault(entry: Entry, variant: Variant, device: torch.device, target: Target) -> str | None:
    """Run every tile on a small problem. Returns what was wrong, if anything."""
    try:
        with tracing(torch_ops=False):  # hidden from a trace of the call that waits for it
            return _first_difference(entry, variant, device, target)
    except (NarrowcastError, Warning, MemoryError, torch.OutOfMemoryError):  # these say nothing about the kernel
        raise
    except Exception as error:  # on a chip that nobody has tried, the compiler or the vendor's library may refuse
        if _NO_MEMORY.search(str(error)):  # nor does this, from the driver or a library that allocates by itself
            raise
        return f"{type(error).__name__}: {' '.join(str(error).split())[-_ERROR_CHARACTERS:]}"


def _first_difference(entry: Entry, variant: Variant, device: torch.device, target: Target) -> str | None:
    small, tiles = shrunk(variant), entry.tiles_for(variant, target)
    rows = max(tile.m for tile in tiles) + 3 if tiles else max(entry.min_rows, _LEAST_ROWS)
    rows += -rows % entry.row_multiple
    expected, cpu = sample_call(small, rows, torch.device("cpu")), TARGETS["cpu"]
    run_entry(entries_for(entry.op, variant.formats, cpu)[-1], expected, cpu)
    for tile in tiles or [None]:
        call = sample_call(small, rows, device, entry.layout)
        run_entry(entry, call, target, tile)
        if fault := SPEC_OF[entry.op].difference(call, expected):
            return fault if tile is None else f"tile {tile} {fault}"
    return None
