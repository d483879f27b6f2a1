"""Registration with torch.library."""

from collections.abc import Callable
from typing import Any

import torch

# Not torch.library.custom_op: its wrappers cost 10 us a call, more than a small matmul.
_LIBRARY = torch.library.Library("narrowcast", "DEF")


def register(name: str, real: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None) -> Any:
    """Define an op, by default from `real`'s annotations. `fake` gives its empty outputs, for tracing and meta."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)  # any strides: Inductor need not copy for us
    _LIBRARY.define(name + (schema or torch.library.infer_schema(real, mutates_args=())), tags=tags)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    # Gradients are the public functions' business; without this every call would pass through a warning fallback.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"narrowcast::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.narrowcast, name).default
