"""Registration with torch.library."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowcast.runtime.replay import IMPLEMENTATIONS, described, replayed

# Not torch.library.custom_op: its wrappers cost 10 us a call, more than a small matmul.
_LIBRARY = torch.library.Library("narrowcast", "DEF")


def register(name: str, real: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None) -> Any:
    """Define an op, by default from `real`'s annotations. `fake` gives its empty outputs, for tracing and meta."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)  # any strides: Inductor need not copy for us
    schema = schema or torch.library.infer_schema(real, mutates_args=())
    _LIBRARY.define(name + schema, tags=tags)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, partial(_run_on_gpu, real, schema.endswith("[]")), "CUDA")
    # Gradients are the public functions' business; without this every call would pass through a warning fallback.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"narrowcast::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.narrowcast, name).default
    IMPLEMENTATIONS[op] = real
    return op


def _run_on_gpu(real: Callable[..., Any], returns_list: bool, *args: Any) -> Any:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not tensors[0].is_cuda:
        return real(*args)
    key = [described(arg) if isinstance(arg, Tensor) else tuple(arg) if isinstance(arg, list) else arg for arg in args]
    if returns_list:
        return replayed((real, *key), tensors, partial(real, *args))
    return replayed((real, *key), tensors, lambda: [real(*args)])[0]
