"""A run's results as JSON, written and read back."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import NamedTuple

from narrowcast.bench.cell import OURS, Cell, at_m, by_case, mean_speedup, rivals_of, values_of_m
from narrowcast.bench.limits import Limits
from narrowcast.errors import ArgumentError


class Report(NamedTuple):
    environment: dict[str, str]
    limits: Limits
    cells: list[Cell]
    finished: bool = True

    def as_json(self) -> dict[str, object]:
        return {
            "environment": self.environment,
            "finished": self.finished,
            "limits": self.limits._asdict(),
            "means": [_mean(at_m(group, m)) for group in by_case(self.cells).values() for m in values_of_m(group)],
            "losses": {cell.label: cell.speedup() for cell in self.cells if cell.loses},
            "results": [asdict(cell) | {"speedup": cell.speedup()} for cell in self.cells],
        }


def _mean(group: list[Cell]) -> dict[str, object]:
    over = {name: mean_speedup(group, name) for name in rivals_of(group)}
    return {"case": group[0].case, "m": group[0].m, "speedup": mean_speedup(group), "over": over}


def load(paths: Sequence[Path]) -> Report:
    """Join saved runs on one kind of card. A cell that was timed again takes its later figures."""
    reports = [_load(path) for path in paths]
    for key in ("device", "activations", "weights"):
        if len(found := {str(report.environment.get(key)) for report in reports}) > 1:
            raise ArgumentError(f"those runs differ in their {key}: {', '.join(sorted(found))}")
    cells = {cell.label: cell for report in reports for cell in report.cells}
    return reports[-1]._replace(cells=list(cells.values()), finished=all(report.finished for report in reports))


def _load(path: Path) -> Report:
    try:
        saved = json.loads(path.read_bytes())
        cells = [Cell(**{each.name: entry[each.name] for each in fields(Cell)}) for entry in saved["results"]]
        for cell in cells:
            if not all(0 < time < math.inf for time in (cell.microseconds[OURS], *cell.microseconds.values())):
                raise ValueError(f"the times of {cell.label} must be positive")
        return Report(dict(saved["environment"]), Limits(**saved["limits"]), cells, saved["finished"])
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{path} is not a matmul report of `narrowcast bench`: {error!r}") from error


def write_whole(path: Path, content: bytes) -> None:
    """A run that is stopped midway leaves the file as it was."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
