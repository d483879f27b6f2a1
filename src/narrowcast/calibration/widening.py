"""Multiply a 16-bit model's matrices in float32 on a CPU that has no instruction for its type.

There torch's own bfloat16 product takes 7 times as long, and 40 times in a backward pass (measured on Zen 3). It sums
in float32 too, so only the order of the sums changes.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from narrowcast.targets import target_of
from narrowcast.tensor import QTensor

_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1}  # and where the input stands
_LEAST_ROWS = 16  # with fewer, widening the weights costs more than it saves


def is_slow_to_multiply(x: Tensor) -> bool:
    if x.device.type != "cpu" or x.dtype not in (torch.bfloat16, torch.float16):
        return False
    chip = target_of(x.device)
    return x.dtype == torch.float16 or not (chip.has("amx") or chip.has("avx512 bf16"))


def widened_products(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Around this module's forward, in the thread that runs it."""
    slow = next(filter(is_slow_to_multiply, module.parameters()), None)
    return contextlib.nullcontext() if slow is None or torch.is_autocast_enabled("cpu") else _Widening(slow.dtype)


class _Widening(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._pays(getattr(func, "__name__", ""), args, kwargs):
            return func(*args, **kwargs)
        wide = func(*map(_widened, args), **{key: _widened(each) for key, each in kwargs.items()})
        return wide.to(self._dtype)

    def _pays(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name not in _PRODUCTS or len(args) <= _PRODUCTS[name] or kwargs.get("out") is not None:
            return False
        given = [*args, *kwargs.values()]
        if any(isinstance(each, QTensor | torch.dtype) for each in given):  # ours, or one with a result type of its own
            return False
        x, kinds = args[_PRODUCTS[name]], [each.dtype for each in given if _is_float(each)]
        return (
            x.is_cpu and all(each == self._dtype for each in [x.dtype, *kinds]) and x.shape[:-1].numel() >= _LEAST_ROWS
        )


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _widened(value: Any) -> Any:
    return value.float() if _is_float(value) else value
