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


def groups(weight: Parts, offsets: Tensor, rows: int) -> Iterator[tuple[int, slice, Parts]]:
    """Each expert that has rows: its index, its rows and its weight. This waits for the device."""
    ends = group_ends(offsets, rows)
    if not torch.equal(ends, offsets):
        warnings.warn(f"offsets must rise from 0 to at most x's {rows} rows, and were clamped to do so", stacklevel=2)
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            yield expert, slice(start, end), weight.expert(expert)
