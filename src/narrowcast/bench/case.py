"""What is timed, and at which sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from narrowcast.bench.cell import Cell
from narrowcast.bench.limits import Limits, measure_limits
from narrowcast.formats.catalog import PLAIN_FORMATS


class ExpertShape(NamedTuple):
    experts: int
    top_k: int
    n: int
    k: int


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    shapes: Sequence[tuple[int, ...]]  # N and K
    rows: Sequence[int]
    expert_shapes: Sequence[ExpertShape]
    tokens: Sequence[int]
    prepared: bool = True

    @cached_property
    def limits(self) -> Limits:
        return measure_limits(self.device, self.dtype)


class Case(NamedTuple):
    name: str
    title: str  # "{x}" stands for the plain dtype's name
    measure: Callable[["Case", Settings], Iterator[Cell]]
    format: str  # of the weight
    activations: str | None = None
    cast_is_timed: bool = False  # otherwise every contender is handed x already quantized
    peers: tuple[str, ...] = ()  # where none of them can run, the dense product stands in
    fast_accumulation: bool = False  # for ours; Humming's FP8 always has it
    compute: str | None = None

    def cell(self, settings: Settings, **fields: Any) -> Cell:
        title = self.title.format(x=PLAIN_FORMATS[settings.dtype])
        return Cell(case=self.name, title=title, format=self.format, **fields)
