"""Tell whether a model has changed since a graph of it was captured."""

import weakref
from itertools import chain
from operator import attrgetter, call
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from narrowcast.tensor import QTensor

_IGNORED = ("_engine", "generation_config", "rope_deltas")  # Qwen-VL sets the last in each call
_packing = attrgetter("_codes", "_scales", "_global_scale", "_format", "_layout")
_version = attrgetter("_version")


class Snapshot:
    """Classes, settings, hooks and the addresses of tensors. Not their values, which a graph reads afresh.

    Every call of `generate` asks, so the model is walked once, and asking only runs through flat lists.
    It keeps neither the model nor a replaced weight alive.
    """

    def __init__(self, model: nn.Module) -> None:
        self._seen = {id(model)}
        self._objects: list[Any] = []  # held, so that no new object can take the id of an old one
        self._dicts: list[dict[Any, Any]] = []
        self._partly_ignored: list[nn.Module] = []
        self._lists: list[list[Any] | set[Any]] = []
        self._empty: list[Any] = []  # mostly for hooks
        self._plain: list[weakref.ref[Tensor]] = []
        self._scalars: list[weakref.ref[Tensor]] = []
        self._packed: list[weakref.ref[Tensor]] = []
        for value in _attributes(model):
            self._add(value)
        self._taken = self._state(model)

    def matches(self, model: nn.Module) -> bool:
        return bool(self._state(model) == self._taken)

    def _add(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        inner: Any = ()
        if isinstance(value, QTensor):
            self._packed.append(weakref.ref(value))
            inner = _packing(value)
        elif type(value) in (Tensor, nn.Parameter):
            self._plain.append(weakref.ref(value))
            if value.numel() == 1 and not value.is_inference():  # layers are joined only while such scales are equal
                self._scalars.append(self._plain[-1])
        elif isinstance(value, dict | list | set):
            (self._empty if not value else self._dicts if isinstance(value, dict) else self._lists).append(value)  # type: ignore[arg-type]
            inner = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            self._objects += [] if any(isinstance(each, Tensor) for each in value) else [value]
            inner = value
        elif isinstance(value, nn.Module) and not vars(value).keys().isdisjoint(_IGNORED):
            self._objects.append(value)
            self._partly_ignored.append(value)
            inner = _attributes(value)
        else:
            self._objects.append(value)
            inner = [vars(value)] if isinstance(value, nn.Module | PreTrainedConfig) else ()
        for each in inner:
            self._add(each)

    def _state(self, model: nn.Module) -> Any:
        plain, scalars, packed = (list(map(call, each)) for each in (self._plain, self._scalars, self._packed))
        if type(None) in map(type, chain(plain, packed)):
            return None
        attributes = map(_attributes, (model, *self._partly_ignored))
        held = chain(attributes, map(dict.values, self._dicts), self._lists, map(_packing, packed))
        return (
            list(map(id, chain.from_iterable(held))),
            list(map(type, self._objects)),
            any(self._empty),
            list(map(Tensor.data_ptr, plain)),  # type: ignore[arg-type]
            list(map(_version, scalars)),
        )


def _attributes(model: nn.Module) -> list[Any]:
    return [getattr(value, "__func__", value) for name, value in vars(model).items() if name not in _IGNORED]
