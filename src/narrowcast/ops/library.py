"""Registration with torch.library."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.runtime.replay import replayed
from narrowcast.runtime.trace import IMPLEMENTATIONS

# Not torch.library.custom_op: its wrappers cost 10 us a call, more than a small matmul.
_LIBRARY = torch.library.Library("narrowcast", "DEF")
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    str | None: "str?",
    bool: "bool",
    Sequence[int]: "SymInt[]",
    torch.dtype: "ScalarType",
}


def schema_of(arguments: type[NamedTuple]) -> str:
    """The arguments of an op, from a NamedTuple of them."""
    defaults = {name: f"={value}" for name, value in arguments._field_defaults.items()}
    fields = arguments.__annotations__.items()
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in fields)


def register(name: str, real: Callable[..., object], fake: Callable[..., object], schema: str | None = None) -> Any:
    """Define an op, by default from `real`'s annotations. `fake` gives its empty outputs, for tracing and meta.

    Eager calls that repeat are replayed, so `real` may depend on its arguments only.
    """
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)  # any strides: Inductor need not copy for us
    schema = schema or torch.library.infer_schema(real, mutates_args=())
    _LIBRARY.define(name + schema, tags=tags)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, partial(replayed, real), device)
    # Gradients are the public functions' business; without this every call would pass through a warning fallback.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")

    def traced(*args: object, **kwargs: object) -> object:
        if "torch._inductor.compile_fx" in sys.modules:  # so Inductor is at work, and has been imported anyway
            from narrowcast.runtime.inductor import call_directly

            call_directly(f"torch.ops.narrowcast.{name}.default")
        return fake(*args, **kwargs)

    torch.library.register_fake(f"narrowcast::{name}", traced, lib=_LIBRARY)
    op = getattr(torch.ops.narrowcast, name).default
    IMPLEMENTATIONS[op] = real
    return op
