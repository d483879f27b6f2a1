"""Callers keep transformers' DynamicCache. Its tokens are copied into our buffers, and the new ones back."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.kv_cache import KVCache, Layer
from narrowcast.integrations.transformers.decoding.states import (
    STATE_LAYERS,
    clear_states,
    copy_states,
    layers_with_states,
)
from narrowcast.ops.step import copy_cache, read_cache, write_cache
from narrowcast.tensor import QTensor

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class PackedLayer(DynamicLayer):
    """Quantized keys and values, between two calls of `generate`. Reading them makes this a plain layer."""

    def __init__(self, packed: list[Tensor], length: int) -> None:
        super().__init__()
        del self.keys, self.values
        self.packed, self.length = packed, length
        self.is_initialized, self.dtype, self.device = True, packed[0].dtype, packed[0].device

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values") or "packed" not in vars(self):
            raise AttributeError(name)
        for each, packed in zip(("keys", "values"), vars(self).pop("packed"), strict=True):
            vars(self).setdefault(each, read_cache(packed, self.length))
        return vars(self)[name]

    @property
    def is_packed(self) -> bool:
        return not vars(self).keys() & {"keys", "values"}

    def get_seq_length(self) -> int:
        return self.length if self.is_packed else int(super().get_seq_length())

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_packed and tokens_to_remove <= 0:
            self.length = max(self.length + tokens_to_remove, 0)
        else:
            super().crop(tokens_to_remove)


def check_cache(cache: Any) -> None:
    if type(cache) is not DynamicCache:
        raise OrdinaryPath(f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise OrdinaryPath("its cache is offloaded")
    for layer in cache.layers:
        kind = type(layer)
        if kind not in (*_PLAIN_LAYERS, *STATE_LAYERS, PackedLayer) and kind.__name__ != "DummyLayer":
            raise OrdinaryPath(f"its cache has a {kind.__name__}")
        if getattr(layer, "record_past", False):
            raise OrdinaryPath("its cache records its past")


def check_layers(cache: Any, layers: dict[int, Layer], state_layers: list[int]) -> None:
    """After an image, for one, Llama 3.2 Vision has keys in layers that a text alone does not reach."""
    filled = _keys_by_layer(cache).keys()
    if layers_with_states(cache.layers) != state_layers or (filled and filled != layers.keys()):
        raise OrdinaryPath("the cache's layers are not those that the model uses for text")


def batch_of(cache: Any) -> int | None:
    """None if it holds no keys."""
    return next(map(len, _keys_by_layer(cache).values()), None)


def _keys_by_layer(cache: Any) -> dict[int, Tensor]:
    keys = (each.packed[0] if _is_packed(each) else getattr(each, "keys", None) for each in cache.layers)
    return {index: each for index, each in enumerate(keys) if each is not None and each.numel()}


def keeps_only_windows(theirs: Any, layers: dict[int, Layer]) -> bool:
    """Whether it wants none of the tokens that lie behind our layers' windows. A PackedLayer takes them all."""
    kept = {index: getattr(layer, "sliding_window", math.inf) for index, layer in enumerate(theirs.layers)}
    windowed = {index: layer for index, layer in layers.items() if layer.window}
    return all(kept.get(index) == layer.window and not layer.heads[0].format for index, layer in windowed.items())


def read_from(theirs: Any, ours: KVCache, order: Tensor | None) -> None:
    """The first `ours.length` tokens, of which a layer with a window has kept only the end, or all in `order`."""
    if not ours.length:
        clear_states(ours.states)
        return
    copy_states(ours.states, theirs.layers, ours.device)
    for index, (keys, values, *latents) in ours.buffers.items():
        layer, lengths, expand = theirs.layers[index], ours.track(index).lengths, ours.layers[index].expand
        if _is_packed(layer) and isinstance(keys, QTensor) and layer.packed[0].format == keys.format:
            for buffer, packed in zip((keys, values), layer.packed, strict=True):
                copy_cache(buffer, packed, ours.length)
            continue
        k, v = (each.to(ours.device, keys.dtype).contiguous() for each in (layer.keys, layer.values))
        if order is not None:
            k, v = (each.take_along_dim(order.to(ours.device)[:, None, :, None], 2) for each in (k, v))
        if isinstance(keys, QTensor):  # it goes back whole, and must not hold stale NaN behind a window
            k, v = (F.pad(each, (0, 0, ours.length - each.shape[2], 0)) for each in (k, v))
        if expand is not None:
            write_cache(k, v, latents[0], latents[1], lengths)
            k, v = expand(k, v)
        write_cache(k, v, keys, values, lengths)


def write_to(theirs: Any, ours: KVCache, start: int, end: int, is_reordered: bool) -> None:
    """They hold the tokens before `start` already. Our states must be those after `end` tokens."""
    copy_states(theirs.layers, ours.states, ours.device)
    for index, (*_, keys, values) in ours.buffers.items():  # the latents, where there are any
        dropped = ours.track(index).dropped
        has_state = ours.states and isinstance(ours.states[index], STATE_LAYERS)
        if isinstance(keys, QTensor) and not (has_state or is_reordered):
            theirs.layers.extend(DynamicLayer() for _ in range(len(theirs.layers), index + 1))
            theirs.layers[index] = _packed_copy(ours, index, end)
            continue
        theirs.update(
            *(read_cache(each, end - dropped)[:, :, max(start - dropped, 0) :] for each in (keys, values)), index
        )
        if dropped > start:
            theirs.layers[index].cumulative_length += dropped - start


def _packed_copy(ours: KVCache, index: int, length: int) -> PackedLayer:
    with torch.inference_mode(False):
        copies = [heads.empty(ours.batch, length, ours.device) for heads in ours.layers[index].heads]
    for copy, buffer in zip(copies, ours.buffers[index], strict=True):
        copy_cache(copy, buffer, length)
    return PackedLayer(copies, length)


def _is_packed(layer: Any) -> bool:
    return isinstance(layer, PackedLayer) and layer.is_packed


def croppable_cache(config: Any) -> Any:
    """An empty cache that keeps every token, even behind a window. None for a model that needs more than that."""
    usual = DynamicCache(config=config)
    return DynamicCache() if {type(each) for each in usual.layers} <= set(_PLAIN_LAYERS) else None
