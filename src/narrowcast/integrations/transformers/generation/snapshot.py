"""Tell whether a model has changed since a graph of it was captured."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import attrgetter, call

from torch import Tensor, nn
from transformers import PreTrainedConfig

from narrowcast.integrations.transformers.generation.plan import attention_functions
from narrowcast.models.patches import bindings_of
from narrowcast.tensor import QTensor

_IGNORED = ("_fast_path", "generation_config", "rope_deltas")  # Qwen-VL sets the last in each call
_OTHER_HOOKS = [
    name for name in vars(nn.Module()) if "hooks" in name and not re.fullmatch("_forward(_pre)?_hooks", name)
]
_packing = attrgetter("_codes", "_scales", "_global_scale", "_format", "_layout")
_version = attrgetter("_version")


class Snapshot:
    """Code, classes, settings, hooks and the addresses of tensors. Not their values, which a graph reads afresh.

    Every call of `generate` asks, so the model is walked once, and asking only runs through flat lists. It holds
    neither the model nor its tensors, not even weakly: PEFT swaps those, which torch then refuses.
    """

    def __init__(self, model: nn.Module) -> None:
        self._seen = {id(model)}
        self._objects: list[object] = []  # held, so that no new object can take the id of an old one
        self._partly_ignored: list[nn.Module] = []
        # Python compares dicts by the identity of their values first, which is far quicker than listing those.
        self._dicts: list[dict[object, object]] = []
        self._filled: list[Collection[object]] = []  # with tensors, which neither a copy nor `==` may meet
        self._empty: list[Collection[object]] = []  # mostly for hooks
        self._lookups: Sequence[Callable[[], object]] = attention_functions(model)
        self._lookups += (functools.partial(getattr, *binding, None) for binding in bindings_of(model))
        for value in _attributes(model):
            self._add(value)
        self._copies = list(map(dict, self._dicts))
        values = self._values(model)
        self._ids = list(map(id, values))
        self._packed = [at for at, value in enumerate(values) if isinstance(value, QTensor)]
        tensors = self._with_parts(values)
        plain = {at: value for at, value in enumerate(tensors) if type(value) in (Tensor, nn.Parameter)}
        self._plain = list(plain)
        # Layers are joined only while such scales are equal.
        self._scalars = [at for at, value in plain.items() if value.numel() == 1 and not value.is_inference()]
        self._details = self._details_of(values)

    def matches(self, model: nn.Module) -> bool:
        values = self._values(model)
        try:
            is_same = self._dicts == self._copies and list(map(id, values)) == self._ids
            return is_same and self._details_of(values) == self._details
        except (AttributeError, TypeError, RuntimeError, ValueError):  # a tensor has come or gone where none can be
            return False

    def _add(self, value: object) -> None:
        if id(value) in self._seen or isinstance(value, Tensor):
            return
        self._seen.add(id(value))
        inner: Collection[object] = ()
        if isinstance(value, dict | list | set):
            inner = value.values() if isinstance(value, dict) else value
            if isinstance(value, dict) and value and all(map(_is_comparable, inner)):
                self._dicts.append(value)
            else:
                (self._filled if value else self._empty).append(inner)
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
            if isinstance(value, nn.Module):
                self._seen.update(id(vars(value).get(name)) for name in _OTHER_HOOKS)
        for each in inner:
            self._add(each)

    def _values(self, model: nn.Module) -> list[object]:
        return list(chain(*map(_attributes, (model, *self._partly_ignored)), *self._filled))

    def _with_parts(self, values: list) -> list:  # type: ignore[type-arg]
        return [*values, *chain.from_iterable(map(_packing, map(values.__getitem__, self._packed)))]

    def _details_of(self, values: list[object]) -> tuple[object, ...]:
        extended = self._with_parts(values)
        return (
            list(map(id, extended[len(values) :])),
            list(map(type, self._objects)),
            list(map(call, self._lookups)),
            any(self._empty),
            list(map(Tensor.data_ptr, map(extended.__getitem__, self._plain))),
            list(map(_version, map(extended.__getitem__, self._scalars))),
        )


def _is_comparable(value: object) -> bool:
    return not any(isinstance(each, Tensor) for each in (value if isinstance(value, tuple) else [value]))


def _attributes(model: nn.Module) -> list[object]:
    return [getattr(value, "__func__", value) for name, value in vars(model).items() if name not in _IGNORED]
