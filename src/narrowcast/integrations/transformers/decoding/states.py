"""Layers that carry a state of fixed size, such as Mamba's and Qwen 3.5's linear attention.

transformers' own cache layers hold these for us. They write a state in place, so a graph can repeat that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import (
    DynamicCache,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

STATE_LAYERS = (
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)
_FIELDS = tuple(vars(LinearAttentionLayer()))


def empty_states(config: Any) -> list[Any]:
    """A cache layer for each of the model's layers, or none if no layer has a state."""
    layers: list[Any] = DynamicCache(config=config).layers
    return layers if layers_with_states(layers) else []


def layers_with_states(layers: list[Any]) -> list[int]:
    return [index for index, layer in enumerate(layers) if isinstance(layer, STATE_LAYERS)]


def clear_states(layers: list[Any]) -> None:
    for layer in layers:
        if isinstance(layer, STATE_LAYERS):
            LinearAttentionLayer.reset(layer)


def copy_states(targets: list[Any], sources: list[Any], device: torch.device) -> None:
    """In place, wherever a target has its tensors already."""
    for target, source in zip(targets, sources, strict=False):
        if isinstance(source, STATE_LAYERS):
            _copy(vars(target), _fields(source), device)


def identities(layers: list[Any]) -> list[Any]:
    """All that must stay the same from one step to the next if a graph is to repeat them."""
    fields = [_fields(each) for each in layers if isinstance(each, STATE_LAYERS)]
    return [each.data_ptr() if isinstance(each, Tensor) else each for each in tree_leaves(fields)]


def _fields(layer: Any) -> dict[str, Any]:
    return {name: vars(layer)[name] for name in _FIELDS}


def _copy(target: dict[Any, Any], source: dict[Any, Any], device: torch.device) -> None:
    for name, value in source.items():
        if isinstance(value, dict):
            _copy(target[name], value, device)
        elif not isinstance(value, Tensor):
            target[name] = value
        elif target[name] is not None and target[name].device == device:
            target[name].copy_(value)
        else:
            target[name] = value.to(device, copy=True)
