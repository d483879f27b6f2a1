"""Look a request up in the table. Nothing here compiles or touches a GPU."""

from collections.abc import Iterable, Iterator, Mapping

from narrowcast.errors import ArgumentError
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Backend, Entry, Version, dotted
from narrowcast.kernels.contract.specs import SPEC_OF, shrunk
from narrowcast.kernels.table import TABLE
from narrowcast.stores import remembered, store
from narrowcast.targets import OTHER_DEVICES, TARGETS, Target

# Versions to answer for, in place of the installed ones.
Assumed = Mapping[Backend, Version | None]
INSTALLED: Assumed = {}

# By entry and target, what was wrong with each shrunk variant that failed its self-check in this process.
_faults: dict[tuple[Entry, str], dict[Variant, str]] = store({})
_serving: dict[tuple[object, ...], list[Entry]] = store({})
_pinned: dict[str, str] = store({})  # by op, the only kernel that may serve it


def pin(op: str, name: str) -> None:
    """Let one kernel serve an op wherever it can, and the reference elsewhere. For timing that kernel."""
    names = dict.fromkeys(entry.name for entry in TABLE if entry.op == op)
    if name not in names:
        raise ArgumentError(f"{op} has no kernel {name!r}; its kernels are {', '.join(names)}")
    _pinned[op] = name
    _serving.clear()


def set_aside(entry: Entry, variant: Variant, target: Target, fault: str) -> None:
    """For the calls that need the same binaries as this variant. The entry goes on serving all others."""
    _faults.setdefault((entry, target.name), {})[shrunk(variant)] = fault


def is_set_aside(entry: Entry, variant: Variant, target: Target) -> bool:
    faults = _faults.get((entry, target.name))
    return faults is not None and shrunk(variant) in faults


def failure(entry: Entry, op: str, formats: tuple[str, ...], target: Target) -> str | None:
    """The first failed self-check among the variants of a request."""
    for variant, fault in _faults.get((entry, target.name), {}).items():
        if (variant.op, variant.formats) == (op, formats):
            return f"{entry.name} failed its self-check on {target.name} for some calls of {variant} ({fault})"
    return None


def version_of(entry: Entry, assumed: Assumed = INSTALLED) -> Version | None:
    return assumed[entry.backend] if entry.backend in assumed else entry.backend.version()


@remembered
def entries_for(op: str, formats: tuple[str, ...], target: Target) -> list[Entry]:
    """The entries written for a request, best first, whether or not their back ends can build them here."""
    name = SPEC_OF[op].name
    return [entry for entry in TABLE if entry.op == name and entry.serves(target) and entry.accepts(*formats)]


def obstacle(entry: Entry, formats: tuple[str, ...], target: Target, assumed: Assumed = INSTALLED) -> str | None:
    """Why an entry that is written for a request can serve none of its variants."""
    if not entry.is_reference and _pinned.get(entry.op, entry.name) != entry.name:
        return f"only {_pinned[entry.op]} was asked for"
    backend, version = entry.backend, version_of(entry, assumed)
    if why := backend.why_unavailable(version):
        return why
    if version is None or (defect := entry.defect(formats, target.name, version)) is None:
        return None
    needed = f"{backend.name} {dotted(defect.fixed_in)}" if defect.fixed_in else f"a later {backend.name}"
    return f"{entry.name} on {target.name} needs {needed} ({dotted(version)} {defect.symptom})"


def usable_entries(op: str, formats: tuple[str, ...], target: Target, assumed: Assumed = INSTALLED) -> list[Entry]:
    """The entries that can serve a request and have failed on none of its variants, best first, then the reference."""
    return [
        entry
        for entry in entries_for(op, formats, target)
        if not obstacle(entry, formats, target, assumed) and not failure(entry, op, formats, target)
    ]


def serving_entries(op: str, formats: tuple[str, ...], target: Target, layout: str | None = None) -> list[Entry]:
    """The entries that a call may try in this process, best first. Some may be set aside for its variant.

    With `layout`, the weight is stored so, and entries that need another kernel's order drop out.
    """
    key = (op, formats, target, layout)
    if (entries := _serving.get(key)) is None:
        entries = _serving[key] = [
            entry
            for entry in entries_for(op, formats, target)
            if (layout is None or entry.layout in (layout, CANONICAL)) and not obstacle(entry, formats, target)
        ]
    return entries


def first_fitting(entries: Iterable[Entry], variant: Variant, rows: int) -> Entry:
    return next(entry for entry in entries if entry.takes(variant, rows))


def reachable(entries: Iterable[Entry], variant: Variant) -> Iterator[Entry]:
    """Those that `first_fitting` may pick for some number of rows."""
    for entry in entries:
        if entry.fits(variant):
            yield entry
            if entry.takes_any_rows:
                return


def cause(entry: Entry, variant: Variant, rows: int, target: Target, assumed: Assumed = INSTALLED) -> str | None:
    """Why the entry that serves a request is no better than it is. None if it is the best one, and native."""
    written = entries_for(variant.op, variant.formats, target)
    best = first_fitting(written, variant, rows)
    if best is not entry:
        why = obstacle(best, variant.formats, target, assumed) or failure(best, variant.op, variant.formats, target)
        return why or f"the weight is not stored for {best.name}"
    if not entry.is_reference:
        return None if entry.instruction else SPEC_OF[variant.op].why_emulated(variant.formats, target)
    if target.name in OTHER_DEVICES:
        return f"our kernels do not run on {target.name} devices"
    if target.name not in TARGETS and not target.borrows_from:
        return f"{target.name} is not a listed target"
    if not target.features:
        return f"this {target.name} has none of the instruction sets that our kernels use"
    return f"no {entry.op} kernel for {target.name} takes {'this call' if written[1:] else 'these formats'}"
