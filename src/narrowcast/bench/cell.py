"""One measurement, and the means of many."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

OURS = "narrowcast"


@dataclass(frozen=True, kw_only=True)
class Cell:
    case: str
    title: str
    format: str  # of the weight
    n: int
    k: int
    m: int  # rows of x; with experts, tokens
    experts: int = 0
    top_k: int = 0
    microseconds: dict[str, float]
    peers: list[str]  # the contenders to beat; any others are timed for comparison
    errors: dict[str, float | None] = field(default_factory=dict)  # relative L2; None where not finite
    wrong: list[str] = field(default_factory=list)  # contenders whose error is beyond their tolerance
    limit: str | None = None  # the ceiling that binds: "memory", or the type that the tensor cores multiply
    share_of_limit: float | None = None

    @property
    def shape(self) -> str:
        return "x".join(str(size) for size in (self.experts, self.top_k, self.n, self.k) if size)

    @property
    def label(self) -> str:
        return f"{self.case} {self.shape} M={self.m}"

    @property
    def loses(self) -> bool:
        return (self.speedup() or 1) < 1

    def speedup(self, over: str | None = None) -> float | None:
        """That contender's time over ours; by default, the fastest peer's. Wrong values earn no ratio."""
        names = self.peers if over is None else [over]
        times = [time for name, time in self.microseconds.items() if name in names]
        return min(times) / self.microseconds[OURS] if times and not self.wrong else None


def speedups(cells: Iterable[Cell], over: str | None = None) -> list[float]:
    return [ratio for cell in cells if (ratio := cell.speedup(over)) is not None]


def mean_speedup(cells: Iterable[Cell], over: str | None = None) -> float | None:
    ratios = speedups(cells, over)
    return statistics.geometric_mean(ratios) if ratios else None


def by_case(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(cell.case, []).append(cell)
    return groups


def at_m(cells: Iterable[Cell], m: int) -> list[Cell]:
    return [cell for cell in cells if cell.m == m]


def values_of_m(cells: Iterable[Cell]) -> list[int]:
    return sorted({cell.m for cell in cells})


def peers_of(cells: Iterable[Cell]) -> list[str]:
    return sorted({name for cell in cells for name in cell.peers})


def rivals_of(cells: Iterable[Cell]) -> list[str]:
    """Every contender but ours."""
    return list(dict.fromkeys(name for cell in cells for name in cell.microseconds if name != OURS))
