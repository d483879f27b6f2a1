"""A chat that keeps its cache from one turn to the next."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from narrowcast.integrations.transformers.generation.attention import CACHE_ARGUMENT


class CachedText:
    """Generates from texts that mostly begin as the last one did, and runs the model only on what differs.

    A chat template may rewrite earlier turns, as when it drops their reasoning, so the texts' tokens are compared.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self._cached = torch.empty(0, dtype=torch.long)
        self.reused = 0  # how many tokens of the last prompt were in the cache

    def generate(self, ids: Tensor, **settings: Any) -> Tensor:
        """`ids` is the whole text, [1, n]. Returns the new tokens."""
        cache, self._cache = self._cache, None  # an interrupted call may leave it half written
        self.reused = 0 if cache is None else _shared_length(self._cached, ids[0, :-1].cpu())
        surplus = len(self._cached) - self.reused
        if not self.reused or (surplus and croppable_cache(self._model.config) is None):
            cache, self.reused = croppable_cache(self._model.config), 0
        elif surplus:
            cache.crop(-surplus)
        if cache is not None:
            settings |= {CACHE_ARGUMENT: cache, "cache_implementation": None}
        settings |= {"attention_mask": torch.ones_like(ids), "use_cache": True, "return_dict_in_generate": True}
        result = self._model.generate(ids, **settings)
        self._cache, self._cached = result[CACHE_ARGUMENT], result.sequences[0, :-1].cpu()
        new: Tensor = result.sequences[0, ids.shape[1] :]
        return new


def _shared_length(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    return int((a[:length] == b[:length]).cumprod(0).sum())


def croppable_cache(config: Any) -> Any:
    """An empty cache that keeps every token, even behind a window. None for a model that needs more than that."""
    usual = DynamicCache(config=config)
    return (
        DynamicCache() if {type(each) for each in usual.layers} <= {DynamicLayer, DynamicSlidingWindowLayer} else None
    )
