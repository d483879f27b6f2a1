"""Layers that carry a state of fixed size, such as Mamba's and Qwen 3.5's linear attention.

The engine holds their states as plain tensors, and a model gets them in transformers' own cache layers.
"""

import copy
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DynamicCache,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from narrowcast.compat.torch_internals import tree_leaves, tree_map

STATE_LAYERS = (
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)
CacheLayer = Any  # transformers' cache layers have no common base
_FIELDS = tuple(vars(LinearAttentionLayer()))


def empty_states(config: PreTrainedConfig) -> list[CacheLayer]:
    """A cache layer for each of the model's layers, or none if no layer has a state."""
    layers: list[CacheLayer] = DynamicCache(config=config).layers
    return layers if layers_with_states(layers) else []


def emptied(layer: CacheLayer) -> CacheLayer:
    """A copy of a layer with a state, as it is at the start of a text."""
    empty = copy.copy(layer)
    vars(empty).update(_fields(LinearAttentionLayer(layer.number_of_states)))
    return empty


def layers_with_states(layers: list[CacheLayer]) -> list[int]:
    return [index for index, layer in enumerate(layers) if isinstance(layer, STATE_LAYERS)]


def tensors_of(layers: list[CacheLayer]) -> list[Tensor]:
    """Each has a row for each text."""
    fields = [_fields(each) for each in layers if isinstance(each, STATE_LAYERS)]
    return [each for each in tree_leaves(fields) if isinstance(each, Tensor) and each.ndim]


def with_tensors(layers: list[CacheLayer], tensors: list[Tensor]) -> list[CacheLayer]:
    """Copies of the layers that hold these in place of their own."""
    rest, copies = iter(tensors), list(map(copy.copy, layers))
    for layer in copies:
        if isinstance(layer, STATE_LAYERS):
            vars(layer).update(
                tree_map(lambda x: next(rest) if isinstance(x, Tensor) and x.ndim else x, _fields(layer))
            )
    return copies


def hand_over(targets: list[CacheLayer], sources: list[CacheLayer], length: int) -> None:
    """The states after `length` tokens. Keys and values in the same layers stay."""
    for target, source in zip(targets, sources, strict=False):
        if isinstance(source, STATE_LAYERS):
            vars(target).update(_fields(source))
            if "cumulative_length_linear" in _FIELDS:
                target.cumulative_length_linear = target.cumulative_length_linear.new_tensor(length)


def _fields(layer: CacheLayer) -> dict[str, object]:
    return {name: vars(layer)[name] for name in _FIELDS}
