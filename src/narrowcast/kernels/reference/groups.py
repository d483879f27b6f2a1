"""Which rows belong to which expert."""

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts


def group_ends(offsets: Tensor, rows: int) -> Tensor:
    """Offsets as every kernel reads them: none below zero or an earlier one, and none past the last row."""
    return offsets.clamp(0, rows).cummax(0).values


def experts_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """Each row's expert; past the last group, the number of experts. It does not wait for the device."""
    return (torch.arange(rows, device=offsets.device) >= group_ends(offsets, rows)[:, None]).sum(0)


def rows_of_groups(offsets: Tensor, rows: int) -> list[tuple[int, int, int]]:
    """Each expert that has rows, with their start and end. This waits for the device."""
    ends = group_ends(offsets, rows)
    if not torch.equal(ends, offsets):
        warnings.warn(f"offsets must rise from 0 to at most x's {rows} rows, and were clamped to do so", stacklevel=2)
    spans = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return [(expert, start, end) for expert, (start, end) in spans if start < end]


def groups(weight: Parts, offsets: Tensor, rows: int) -> Iterator[tuple[int, slice, Parts]]:
    """The same, with a slice of the rows and the expert's weight."""
    for expert, start, end in rows_of_groups(offsets, rows):
        yield expert, slice(start, end), weight.expert(expert)
