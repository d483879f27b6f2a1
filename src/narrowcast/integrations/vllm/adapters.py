"""LoRA on experts. Each row of a batch has its own pair of adapter and expert, and nothing waits for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """Of one matrix of each expert. A factor that the experts share has one in their place."""

    a: Tensor  # [adapters, experts, rank, inputs]
    b: Tensor  # [adapters, experts, outputs, rank], already times the adapter's scale


class Adapters(NamedTuple):
    """vLLM's own tensors, which it overwrites as requests and their adapters come and go."""

    factors: tuple[Sequence[Factors], Sequence[Factors]]  # of gate and up, as one or two; then of down
    is_interleaved: bool  # whether the rows of gate and up take turns
    of_tokens: Tensor  # each token's adapter, or -1. Past the batch's end it holds anything


class AdaptedRows:
    """Rows that belong to these adapters and experts. Expert number `count` is none.

    They are put into blocks of one height, each of one adapter and one expert, so that one batched matmul serves all.
    With the height of an average group, blocks are at most twice the groups, and padding at most doubles the rows.
    """

    def __init__(self, adapters: Adapters, adapter: Tensor, experts: Tensor, count: int) -> None:
        self.adapters, rows, slots = adapters, len(experts), len(adapters.factors[0][0].a)
        self.is_adapted = (adapter >= 0) & (adapter < slots) & (experts < count)
        groups, order = torch.where(self.is_adapted, adapter * count + experts, 0).sort()
        self.height = max(-(-rows // (slots * count)), 1)
        within = (torch.arange(rows, device=experts.device) - torch.searchsorted(groups, groups)) % self.height
        blocks = (within == 0).cumsum(0) - 1
        self.places = torch.empty_like(order).scatter_(0, order, blocks * self.height + within)
        of_blocks = groups.new_zeros(min(rows, rows // self.height + slots * count)).scatter_(0, blocks, groups)
        self.adapter, self.expert = of_blocks // count, of_blocks % count

    def change(self, index: int, x: Tensor) -> Tensor:
        """What the adapters add to the product with gate and up (index 0), or with down (index 1)."""
        factors, blocks = self.adapters.factors[index], len(self.expert)
        padded = factors[0].a.new_zeros(blocks * self.height, x.shape[1])
        padded = padded.index_copy_(0, self.places, x.to(padded.dtype)).unflatten(0, (blocks, self.height))
        parts = [padded @ self._of_blocks(a).mT @ self._of_blocks(b).mT for a, b in factors]
        joined = torch.stack(parts, -1 if self.adapters.is_interleaved else -2).flatten(-2).flatten(0, 1)
        return torch.where(self.is_adapted[:, None], joined[self.places], 0).to(x.dtype)

    def _of_blocks(self, factor: Tensor) -> Tensor:
        return factor[self.adapter, self.expert % factor.shape[1]]
