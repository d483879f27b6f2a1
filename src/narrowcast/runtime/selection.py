"""Look a request up in the table. Nothing here compiles or touches a GPU."""

import functools
import importlib
import importlib.util
import re
from collections.abc import Iterable

from narrowcast.errors import ArgumentError
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import CAST_OPS, LINEAR_OPS, Variant
from narrowcast.kernels.contract.entry import TRITON_VERSIONS, Entry, Version
from narrowcast.kernels.table import TABLE
from narrowcast.targets import Target

# What was wrong with each (entry, formats, target) that failed its self-check in this process.
set_aside: dict[tuple[Entry, tuple[str, ...], str], str] = {}


def parse_version(text: str) -> Version:
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        raise ArgumentError(f"{text!r} is not a version such as '3.7'")
    return int(match[1]), int(match[2])


@functools.cache
def installed_triton() -> Version | None:
    if importlib.util.find_spec("triton") is None:
        return None
    return parse_version(importlib.import_module("triton").__version__)


def entries_for(op: str, formats: tuple[str, ...], target: str) -> list[Entry]:
    """The entries written for a request, best first, whether or not a given Triton can build them."""
    family = "quantize" if op in CAST_OPS else "linear" if op in LINEAR_OPS else op  # one kernel serves each family
    return [
        entry
        for entry in TABLE
        if entry.op == family and (target in entry.targets or not entry.targets) and entry.accepts(*formats)
    ]


@functools.cache
def candidates(
    op: str, formats: tuple[str, ...], target: str, triton: Version | None, layout: str | None = None
) -> tuple[Entry, ...]:
    """The entries that can serve, best first; the last is the reference.

    With `layout`, the weight is stored so, and entries that need another kernel's order drop out.
    """
    return tuple(
        entry
        for entry in entries_for(op, formats, target)
        if (layout is None or entry.layout in (layout, CANONICAL))
        and (not entry.targets or (triton in TRITON_VERSIONS and not entry.defect(formats, target, triton)))
    )


def usable_entries(
    op: str, formats: tuple[str, ...], target: str, triton: Version | None, layout: str | None = None
) -> list[Entry]:
    return [
        each for each in candidates(op, formats, target, triton, layout) if (each, formats, target) not in set_aside
    ]


def serving_entries(op: str, formats: tuple[str, ...], target: Target, layout: str | None = None) -> list[Entry]:
    """The entries that can run a request in this process."""
    return usable_entries(op, formats, target.name, installed_triton() if target.backend else None, layout)


def first_fitting(entries: Iterable[Entry], variant: Variant, rows: int) -> Entry:
    return next(
        entry for entry in entries if rows >= entry.min_rows and rows % entry.row_multiple == 0 and entry.fits(variant)
    )
