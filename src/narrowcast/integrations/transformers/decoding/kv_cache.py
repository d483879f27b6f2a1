"""The keys and values of a batch of texts, in buffers whose addresses a CUDA graph can keep."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.ops.step import copy_cache, empty_cache


class Heads(NamedTuple):
    """What a layer stores of each token, as keys or as values."""

    number: int
    size: int
    dtype: torch.dtype
    format: str | None
    scale: Tensor | None  # the checkpoint's; without one, each head of each token gets its own

    def empty(self, batch: int, capacity: int, device: torch.device) -> Tensor:
        return empty_cache((batch, self.number, capacity, self.size), self.dtype, device, self.format, self.scale)


class KVCache:
    """Every row has the same length, which counts any padding on its left."""

    def __init__(self, heads: dict[int, tuple[Heads, Heads]], batch: int, device: torch.device) -> None:
        self.heads, self.batch, self.device = heads, batch, device
        self.layers: dict[int, list[Tensor]] = {}  # keys and values: [batch, heads, capacity, size]
        self.capacity = 0
        self.length = 0  # the tokens before the forward pass in progress
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)  # with that pass's own
        self.starts = torch.zeros_like(self.lengths)  # each row's padding

    def resize(self, capacity: int) -> None:
        """A layer at a time, so that the old and the new buffers are never all held at once."""
        self.capacity = min(self.capacity, capacity)  # true even if memory runs out half way
        for index, pair in self.heads.items():
            if not self.length:
                self.layers.pop(index, None)
            buffers = [heads.empty(self.batch, capacity, self.device) for heads in pair]
            for new, old in zip(buffers, self.layers.get(index, ()), strict=False):
                copy_cache(new, old, self.length)
            self.layers[index] = buffers
        self.capacity = capacity
