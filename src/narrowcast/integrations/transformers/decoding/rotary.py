"""Look a step's rotary cosines and sines up in a table: one kernel, where computing them takes nine."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.integrations.transformers.decoding.attention import current_pass
from narrowcast.integrations.transformers.decoding.shadow import shallow_copy


class RotaryTable:
    """For every position that a cache has room for."""

    def __init__(self, compute: Callable[[], tuple[Tensor, Tensor]]) -> None:
        self._compute = compute
        self.rows = torch.cat(compute(), -1)[0]

    def refill(self) -> None:
        """The model's frequencies may have been changed in place."""
        torch.cat(self._compute(), -1, out=self.rows[None])


def tabulated(rotary: nn.Module) -> Any:
    """A stand-in for a module whose frequencies do not depend on the text's length."""
    copied = shallow_copy(rotary)
    copied.forward = functools.partial(_look_up, rotary)
    return copied


def _look_up(rotary: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    if position_ids.shape[1] > 1:
        return rotary(x, position_ids, *args, **kwargs)
    cache, kind = current_pass.get().cache, (*args, *kwargs.values())  # Gemma 3 names a type of layer
    if kind not in cache.rotary_tables:
        every = torch.arange(cache.capacity, device=x.device)[None]
        cache.rotary_tables[kind] = RotaryTable(functools.partial(rotary, x.new_empty(0), every, *args, **kwargs))
    return F.embedding(position_ids, cache.rotary_tables[kind].rows).chunk(2, -1)
