"""Callers keep transformers' DynamicCache. Its tokens are copied into our pages, and the new ones back."""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from narrowcast.engine.cache import Cache, Text
from narrowcast.engine.model import Heads, Layer
from narrowcast.integrations.transformers.generation import OrdinaryPath, states
from narrowcast.integrations.transformers.generation.plan import Plan
from narrowcast.integrations.transformers.generation.states import STATE_LAYERS, layers_with_states
from narrowcast.ops.step import cache_tensors, read_cache, write_cache
from narrowcast.tensor import QTensor

_ALIGNMENT = 16  # of a capacity; any other would compile the kernels again
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class PackedLayer(DynamicLayer):
    """Quantized keys and values, between two calls of `generate`. Reading them makes this a plain layer."""

    def __init__(self, packed: list[Tensor], length: int) -> None:
        super().__init__()
        del self.keys, self.values
        self.packed, self.length = packed, length
        self.is_initialized, self.dtype, self.device = True, packed[0].dtype, packed[0].device

    def __getattr__(self, name: str) -> object:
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


def check_cache(cache: object) -> None:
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


def check_layers(cache: DynamicCache, plan: Plan) -> None:
    """After an image, for one, Llama 3.2 Vision has keys in layers that a text alone does not reach."""
    filled = _keys_by_layer(cache).keys()
    has_our_states = layers_with_states(cache.layers) == layers_with_states(plan.state_layers)
    if not has_our_states or (filled and filled != plan.model.layers.keys()):
        raise OrdinaryPath("the cache's layers are not those that the model uses for text")


def batch_of(cache: DynamicCache) -> int | None:
    """None if it holds no keys."""
    return next(map(len, _keys_by_layer(cache).values()), None)


def _keys_by_layer(cache: DynamicCache) -> dict[int, Tensor]:
    keys = (each.packed[0] if _is_packed(each) else getattr(each, "keys", None) for each in cache.layers)
    return {index: each for index, each in enumerate(keys) if each is not None and each.numel()}


def keeps_only_windows(theirs: DynamicCache, layers: Mapping[int, Layer]) -> bool:
    """Whether it wants none of the tokens that lie behind our layers' windows. A PackedLayer takes them all."""
    kept = {index: getattr(layer, "sliding_window", math.inf) for index, layer in enumerate(theirs.layers)}
    windowed = {index: layer for index, layer in layers.items() if layer.window}
    return all(kept.get(index) == layer.window and not layer.heads[0].format for index, layer in windowed.items())


def indices_of(is_token: Tensor) -> Tensor:
    """For each column of a padded batch, its index in that row's text; -1 for padding."""
    return torch.where(is_token, is_token.cumsum(1) - 1, -1)


def read_from(theirs: Any, rows: list[int], indices: Tensor, plan: Plan, ours: Cache, texts: list[Text]) -> None:
    """Some rows of their cache, whose columns have these `indices`. A layer with a window has kept only the last."""
    device, length = plan.model.device, indices.shape[1]
    slots = [text.states[-1].slot for text in texts if text.states]
    for buffer, state in zip(ours.slots.buffers, states.tensors_of(theirs.layers), strict=True):
        buffer[slots] = state[rows].to(buffer)
    for index, (heads, window, _, expansion) in plan.model.layers.items():
        layer, kept = theirs.layers[index], length
        is_alike = _is_packed(layer) and _is_like(layer.packed[0], ours.buffers(index)[0])
        if is_alike and rows == list(range(len(layer.packed[0]))):
            unpaged = layer.packed
        else:
            k, v = (each[rows].to(device, heads[0].dtype).contiguous() for each in (layer.keys, layer.values))
            kept = k.shape[2]
            unpaged, lengths = _unpaged(heads, len(rows), kept, device), torch.full((len(rows),), kept).int().to(device)
            write_cache(k if expansion is None else expansion.rounded(k), v, unpaged[0], unpaged[1], lengths)
        if window is not None and heads[0].format:  # it goes back whole
            behind = _unpaged(heads, len(rows), length - kept, device)
            for tensor in (each for cache in behind for each in cache_tensors(cache)):
                tensor.zero_()
            ours.store(index, texts, indices[:, : length - kept], behind)
        ours.store(index, texts, indices[:, length - kept :], unpaged)


def write_to(theirs: Any, start: int, indices: Tensor, plan: Plan, ours: Cache, texts: list[Text], packs: bool) -> None:
    """They hold the columns before `start` already. If it `packs`, a quantized layer stays so."""
    end, slots = indices.shape[1], [text.states[-1].slot for text in texts if text.states]
    states.hand_over(
        theirs.layers, states.with_tensors(plan.state_layers, [each[slots] for each in ours.slots.buffers]), end
    )
    for index, (heads, *_) in plan.model.layers.items():
        theirs.layers.extend(DynamicLayer() for _ in range(len(theirs.layers), index + 1))
        layer = theirs.layers[index]
        is_packed = packs and heads[-1].format is not None and not isinstance(layer, STATE_LAYERS)
        first = 0 if is_packed else max(start, end - getattr(layer, "sliding_window", end))
        unpaged = _unpaged(heads, len(texts), end - first, plan.model.device)
        ours.load(index, texts, indices[:, first:], unpaged)
        if is_packed:
            theirs.layers[index] = PackedLayer(unpaged, end)
            continue
        theirs.update(*(read_cache(each, end - first) for each in unpaged), index)
        if first > start:
            layer.cumulative_length += first - start


@torch.inference_mode(False)
def _unpaged(heads: tuple[Heads, ...], rows: int, length: int, device: torch.device) -> list[Tensor]:
    return [each.empty(rows, (length // _ALIGNMENT + 1) * _ALIGNMENT, device) for each in heads]


def _is_like(packed: Tensor, buffer: Tensor) -> bool:
    return isinstance(packed, QTensor) and isinstance(buffer, QTensor) and packed.format == buffer.format


def _is_packed(layer: object) -> TypeGuard[PackedLayer]:
    return isinstance(layer, PackedLayer) and layer.is_packed
