"""Run a call on the kernel that the table picks for its device."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import Call, Variant
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.specs import shrunk
from narrowcast.kernels.contract.specs.unpack import unpack_call
from narrowcast.kernels.runs import has_run
from narrowcast.runtime import self_check
from narrowcast.runtime.runner import compile_entry, run_entry
from narrowcast.runtime.selection import (
    cause,
    entries_for,
    failure,
    first_fitting,
    is_set_aside,
    reachable,
    serving_entries,
    set_aside,
)
from narrowcast.runtime.trace import current_trace
from narrowcast.stores import store
from narrowcast.targets import Target, target_of

_trusted: set[tuple[Entry, str, Variant]] = store(set())
_ready_for_any_rows: set[tuple[torch.device, Variant, str]] = store(set())
_warned: set[tuple[str, str]] = store(set())
recorders: list[Counter[Entry]] = []


def run(call: Call, check: Callable[[Call], None] | None = None) -> None:
    """`check` may raise. It sees the table as it stands after any self-check."""
    target, variant = target_of(call.device), call.variant
    entry = _trusted_entry(call, variant, target, call.rows)
    if target.is_gpu and (key := (call.device, variant, call.layout)) not in _ready_for_any_rows:
        _compile_for_other_rows(call, variant, target)
        _ready_for_any_rows.add(key)
    if check is not None:
        check(call)
    if entry.is_reference and target.name != "cpu":
        _warn_of_reference(entry, call, target)
    if entry.layout != call.layout:
        call = call.reordered(_canonical_copy)
    _run_observed(entry, call, target)


def _compile_for_other_rows(call: Call, variant: Variant, target: Target) -> None:
    """So that no later M waits for a compiler. An entry for many rows only is a library's, or next to one."""
    for entry in reachable(serving_entries(variant.op, variant.formats, target, call.layout), variant):
        is_needed = not (entry.min_rows or entry.is_reference) and entry.layout == call.layout
        if is_needed and _is_trusted(entry, variant, call.device, target):
            compile_entry(entry, call, target)


def _run_observed(entry: Entry, call: Call, target: Target) -> None:
    for recorder in recorders:
        recorder[entry] += 1
    trace = current_trace.get()
    (run_entry if trace is None else trace.run_kernel)(entry, call, target)


def _canonical_copy(weight: Parts) -> Parts:
    """Still packed, and for one call."""
    call = unpack_call(weight)
    target = target_of(call.device)
    _run_observed(_trusted_entry(call, call.variant, target, call.rows), call, target)
    return call.out


def _trusted_entry(call: Call, variant: Variant, target: Target, rows: int) -> Entry:
    untried = iter(serving_entries(variant.op, variant.formats, target, call.layout))
    while True:
        entry = first_fitting(untried, variant, rows)
        if entry.is_reference or _is_trusted(entry, variant, call.device, target):
            return entry


def _is_trusted(entry: Entry, variant: Variant, device: torch.device, target: Target) -> bool:
    """Check a kernel that has never run on this chip with this compiler, once for each kind of variant."""
    key = (entry, target.name, variant)
    if key in _trusted:
        return True
    if is_set_aside(entry, variant, target):
        return False
    alike = (entry, target.name, shrunk(variant))
    if alike not in _trusted and not has_run(entry, target, entry.backend.version()):
        subject = f"{entry.name} for {variant} on {target.name}"
        if _is_capturing(device):
            warnings.warn(f"{subject} cannot check itself inside a graph capture; call it once before", stacklevel=2)
            return True
        if fault := self_check.find_fault(entry, variant, device, target):
            set_aside(entry, variant, target, fault)
            _is_news(entry, failure(entry, variant.op, variant.formats, target) or fault, target)
            advice = "Please report this with `narrowcast doctor`"
            warnings.warn(f"{subject} failed its self-check and is set aside: {fault}. {advice}", stacklevel=2)
            return False
    _trusted.update((key, alike))
    return True


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _warn_of_reference(entry: Entry, call: Call, target: Target) -> None:
    variant = call.variant
    why = cause(entry, variant, call.rows, target) or ""
    best = first_fitting(entries_for(variant.op, variant.formats, target), variant, call.rows)
    if _is_news(best, why, target):
        warnings.warn(f"{variant} runs in plain PyTorch on {call.device}, which is slow: {why}", stacklevel=2)


def _is_news(stopped: Entry, why: str, target: Target) -> bool:
    """True once for each cause, however many kernels it stops."""
    key = (target.name, why.removeprefix(stopped.name))
    is_new = key not in _warned
    _warned.add(key)
    return is_new


@contextlib.contextmanager
def record_kernels() -> Iterator[Counter[Entry]]:
    """Count the entries that serve calls inside the block."""
    recorder: Counter[Entry] = Counter()
    recorders.append(recorder)
    try:
        yield recorder
    finally:
        recorders[:] = [other for other in recorders if other is not recorder]
