"""Time a plain activation times a quantized weight."""

import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from narrowcast.bench.contenders import OURS, contenders
from narrowcast.bench.timing import time_side_by_side
from narrowcast.errors import NarrowcastError


class Cell(NamedTuple):
    format: str
    n: int
    k: int
    m: int
    microseconds: dict[str, float]

    def speedup(self, peer: str) -> float:
        return self.microseconds[peer] / self.microseconds[OURS]


@torch.no_grad()
def measure(
    format: str, n: int, k: int, rows: Iterable[int], dtype: torch.dtype, device: torch.device
) -> Iterator[Cell]:
    random = partial(torch.randn, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    field = contenders(random(n, k).mul_(0.02), format)
    for m in rows:
        x = random(m, k)
        for name, contender in field.items():
            expected = x.float() @ contender.weight.float().T
            error = ((contender.layers[-1](x) - expected).norm() / expected.norm()).item()
            if not error < contender.tolerance:
                raise NarrowcastError(f"{name} is wrong for {format} {n}x{k} at M = {m}: relative error {error:.2g}")
        calls = {name: [partial(layer, x) for layer in contender.layers] for name, contender in field.items()}
        yield Cell(format, n, k, m, time_side_by_side(calls, device))


def mean_speedup(cells: Iterable[Cell], peer: str) -> float | None:
    ratios = [cell.speedup(peer) for cell in cells if peer in cell.microseconds]
    return statistics.geometric_mean(ratios) if ratios else None
