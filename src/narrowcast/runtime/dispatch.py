"""Run a call on the kernel that the table picks for its device."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from narrowcast.kernels.contract.calls import Call, Variant
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.table import RUN_ON
from narrowcast.runtime import self_check
from narrowcast.runtime.runner import compile_tiles, run_entry
from narrowcast.runtime.selection import first_fitting, installed_triton, serving_entries, set_aside
from narrowcast.targets import Target, target_of

_checked: set[tuple[object, ...]] = set()
_ready_for_few_rows: set[tuple[torch.device, Variant]] = set()
recorders: list[Counter[Entry]] = []


def run(call: Call, check: Callable[[Call], None] | None = None) -> None:
    """`check` may raise. It sees the table as it stands after any self-check."""
    target, variant = target_of(call.device), call.variant
    entry = _trusted_entry(call, variant, target, call.rows)
    if entry.min_rows and (call.device, variant) not in _ready_for_few_rows:  # so that no later M waits for a compiler
        compile_tiles(_trusted_entry(call, variant, target, 0), call, target)
        _ready_for_few_rows.add((call.device, variant))
    if check is not None:
        check(call)
    for recorder in recorders:
        recorder[entry] += 1
    run_entry(entry, call, target)


def _trusted_entry(call: Call, variant: Variant, target: Target, rows: int) -> Entry:
    while True:
        entry = first_fitting(serving_entries(variant.op, variant.formats, target, call.layout), variant, rows)
        if _is_trusted(entry, call, target):
            return entry


def _is_trusted(entry: Entry, call: Call, target: Target) -> bool:
    """Check a kernel that we have only compiled for this chip and Triton, once. Set it aside if it fails."""
    if not entry.targets or installed_triton() in RUN_ON.get(target.name, ()):
        return True
    key = (entry, target.name, call.variant)
    if key in _checked:
        return True
    subject = f"{entry.name} for {call.variant} on {target.name}"
    if _is_capturing(call.device):
        warnings.warn(f"{subject} cannot check itself inside a graph capture; call it once before", stacklevel=2)
        return True
    if fault := self_check.find_fault(entry, call.variant, call.device, target):
        set_aside[entry, call.formats, target.name] = fault
        warnings.warn(
            f"{subject} failed its self-check and is set aside: {fault}. Please report this with `narrowcast doctor`",
            stacklevel=2,
        )
        return False
    _checked.add(key)
    return True


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def record_kernels() -> Iterator[Counter[Entry]]:
    """Count the entries that serve calls inside the block."""
    recorder: Counter[Entry] = Counter()
    recorders.append(recorder)
    try:
        yield recorder
    finally:
        recorders[:] = [other for other in recorders if other is not recorder]
