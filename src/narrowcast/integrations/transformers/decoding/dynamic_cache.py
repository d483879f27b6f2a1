"""Callers keep transformers' DynamicCache. Its tokens are copied into our buffers, and the new ones back."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.kv_cache import KVCache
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
    for kind in map(type, cache.layers):
        if kind not in (*_PLAIN_LAYERS, PackedLayer) and kind.__name__ != "DummyLayer":
            raise OrdinaryPath(f"its cache has a {kind.__name__}")


def read_from(theirs: Any, ours: KVCache, length: int) -> None:
    """A layer with a window has kept only the end of the `length` tokens."""
    ours.lengths.fill_(length)
    for index, (keys, values) in ours.layers.items() if length else ():
        layer = theirs.layers[index]
        is_packed = isinstance(layer, PackedLayer) and layer.is_packed
        if is_packed and isinstance(keys, QTensor) and layer.packed[0].format == keys.format:
            for buffer, packed in zip((keys, values), layer.packed, strict=True):
                copy_cache(buffer, packed, length)
        else:
            k, v = (each.to(ours.device, keys.dtype).contiguous() for each in (layer.keys, layer.values))
            write_cache(k, v, keys, values, ours.lengths)
    ours.length = length


def write_to(theirs: Any, ours: KVCache, start: int, end: int) -> None:
    """They hold the tokens before `start` already."""
    for index, buffers in ours.layers.items():
        if not isinstance(buffers[0], QTensor):
            theirs.update(*(each[:, :, start:end] for each in buffers), index)
            continue
        with torch.inference_mode(False):
            copies = [heads.empty(ours.batch, end, ours.device) for heads in ours.heads[index]]
        for copy, buffer in zip(copies, buffers, strict=True):
            copy_cache(copy, buffer, end)
        theirs.layers.extend(DynamicLayer() for _ in range(len(theirs.layers), index + 1))
        theirs.layers[index] = PackedLayer(copies, end)


def croppable_cache(config: Any) -> Any:
    """An empty cache that keeps every token, even behind a window. None for a model that needs more than that."""
    usual = DynamicCache(config=config)
    return DynamicCache() if {type(each) for each in usual.layers} <= set(_PLAIN_LAYERS) else None
