"""A CPU's counterpart of a CUDA graph: run some code once, then repeat its kernels on the same memory.

A matmul that streams its weight empties the processor's caches, so Python between two of them runs several times
slower than it would alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from narrowcast.compat.torch_internals import TorchDispatchMode
from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.observation import observing
from narrowcast.runtime import dispatch
from narrowcast.runtime.recording import ALLOCATING, IMPLEMENTATIONS
from narrowcast.runtime.runner import run_entry
from narrowcast.targets import Target


class CpuGraph:
    """As with a CUDA graph, the code must not read a tensor's values in Python, and all that it makes is kept.

    Unlike one, capturing also runs the code.
    """

    def __init__(self) -> None:
        self.is_whole = True  # False if the code did what cannot be repeated
        self._actions: list[Callable[[], Any]] = []
        self._kept: list[Any] = []
        self._addresses = _Addresses()
        self._in_kernel = False
        self._kernel_computes = False

    def replay(self) -> None:
        for action in self._actions:
            action()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        outer = dispatch.interceptor.set(self._kernel)
        try:
            with observing(), _Mode(self._op):  # an observed call is never a replay
                yield
        finally:
            dispatch.interceptor.reset(outer)

    def _kernel(self, entry: Entry, call: Call, target: Target) -> None:
        """Repeats its machine code if that is all that it ran, and otherwise the whole call."""
        if self._in_kernel:
            run_entry(entry, call, target)
            return
        self._in_kernel, self._kernel_computes = True, False
        with observing() as seen:
            run_entry(entry, call, target)
        self._in_kernel = False
        self._kept.append(call)
        launchers: list[Any] = [step(self._addresses) for step in seen.steps if callable(step)]
        is_grouped = getattr(call, "offsets", None) is not None  # Python reads those to choose the launches
        if launchers and all(launchers) and not (self._kernel_computes or is_grouped):
            self._actions += (functools.partial(each, self._addresses.in_order, 0) for each in launchers)
        else:
            self._actions.append(functools.partial(run_entry, entry, call, target))

    def _op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outer, self._in_kernel = self._in_kernel, True  # a QTensor may answer with our kernels
        result = func(*args, **kwargs)
        self._in_kernel = outer
        if func in ALLOCATING:
            self._kept.append(result)
        elif func.is_view:
            pass
        elif self._in_kernel:
            self._kernel_computes = True
        elif torch.Tag.inplace_view in func.tags or any(type(each) is not Tensor for each in tree_leaves(result)):
            self.is_whole = False
        elif func._schema.is_mutable:
            self._actions.append(functools.partial(func, *args, **kwargs))
        else:
            self._actions.append(functools.partial(_compute_into, tree_leaves(result), func, args, kwargs))
        return result


def _compute_into(results: list[Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    new = func(*args, **kwargs)
    for result, values in zip(results, [new] if isinstance(new, Tensor) else new, strict=True):
        result.copy_(values)


class _Addresses(dict[int, int]):
    """Gives every address a place in `in_order`."""

    def __init__(self) -> None:
        self.in_order: list[int] = []

    def __contains__(self, address: object) -> bool:
        return True

    def __missing__(self, address: int) -> int:
        self[address] = len(self.in_order)
        self.in_order.append(address)
        return self[address]


class _Mode(TorchDispatchMode):
    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[func](*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})
