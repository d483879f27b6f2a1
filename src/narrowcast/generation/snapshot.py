"""Tell whether a model has changed since a CUDA graph of it was captured."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from narrowcast.tensor import QTensor

_VALUES = frozenset((bool, int, float, str, type(None)))
_DEEPEST = 4
_IGNORED = ("_engine", "generation_config")


def snapshot(model: nn.Module) -> list[Any]:
    """Classes, settings, hooks and the addresses of tensors. Not their values, which a graph reads afresh."""
    found: list[Any] = []
    seen: set[int] = set()

    def add(value: Any, depth: int) -> None:
        if type(value) in _VALUES:
            found.append(value)
        elif isinstance(value, QTensor):
            found.extend((id(value), value._format, value._layout))
            add((value._codes, value._scales, value._global_scale), 0)
        elif isinstance(value, Tensor):
            is_plain = type(value) in (Tensor, nn.Parameter)
            found.append((id(value), value.data_ptr(), value.dtype, value.shape) if is_plain else id(value))
            if is_plain and value.numel() == 1 and not value.is_inference():
                found.append(value._version)  # layers are joined only while their static scales are equal
        elif isinstance(value, nn.Module | PreTrainedConfig):
            found.append(id(value))
            if id(value) not in seen:
                seen.add(id(value))
                found.append(type(value))
                for name, each in vars(value).items():
                    if name not in _IGNORED and (not isinstance(each, dict | set) or each):  # most hold no hooks
                        add(each, 0)
        elif isinstance(value, dict) and depth < _DEEPEST:
            add(tuple(value), depth + 1)
            add(tuple(value.values()), depth + 1)
        elif isinstance(value, list | tuple | set) and depth < _DEEPEST:
            found.append(len(value))
            for each in value:
                add(each, depth + 1)
        else:
            found.append(id(getattr(value, "__func__", value)))  # a bound method is a new object each time

    add(model, 0)
    return found
