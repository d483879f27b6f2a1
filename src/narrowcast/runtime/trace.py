"""List what some code did: torch's ops and our kernels. Replays, CPU graphs and the tuner all read this list."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import Op, TorchDispatchMode, is_alias, without_importing_dynamo
from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.observation import Step, noting_steps
from narrowcast.runtime.runner import run_entry
from narrowcast.targets import Target

_aten = torch.ops.aten
_ALLOCATING = {
    *(_aten.new_empty.default, _aten.empty.memory_format, _aten.empty_like.default),
    *(_aten.new_empty_strided.default, _aten.empty_strided.default),
}

# Our ops' Python functions. A dispatch mode has to call them itself to see inside.
IMPLEMENTATIONS: dict[Op, Callable[..., object]] = {}


class TorchOp(NamedTuple):
    func: Op
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: object

    @property
    def allocates(self) -> bool:
        """Whether all that it did was to make an empty tensor."""
        return self.func in _ALLOCATING

    @property
    def is_view(self) -> bool:
        """In inference mode `reshape` and `to` arrive whole, and their schemas say "view" even when they copy."""
        source, result = self.args[0] if self.args else None, self.result
        if type(source) is Tensor and type(result) is Tensor:
            return (self.func.is_view or self.func is _aten._unsafe_view.default) and is_alias(source, result)
        return self.func.is_view


@dataclass(slots=True)
class KernelCall:
    entry: Entry
    call: Call
    target: Target
    # What its back end reported, and torch's ops with `out=`, in order.
    steps: list[Step | TorchOp] = field(default_factory=list)
    memory_ops: list[TorchOp] = field(default_factory=list)  # allocations and views
    # Torch did more than those steps. The two lists then stop short, so as not to hold a reference's temporaries.
    computes: bool = False

    @property
    def is_only_steps(self) -> bool:
        return bool(self.steps) and not self.computes

    def _note(self, op: TorchOp) -> None:
        if self.computes:
            return
        if op.allocates or op.is_view:
            self.memory_ops.append(op)
        elif "out" in op.kwargs:
            self.steps.append(op)
        else:
            self.computes = True


class Trace:
    """It holds every tensor that it lists, so no two of them get one address.

    `events` has the code's own ops and kernel calls, in order. What runs inside one of them is not listed again:
    neither a kernel's ops, nor the kernels with which a QTensor answers an op. `kernels` has those as well.
    With `read`, each of the code's ops goes there and not into `events`, so that its tensors can be freed.
    """

    def __init__(self, read: Callable[[TorchOp], None] | None = None) -> None:
        self.events: list[TorchOp | KernelCall] = []
        self._read = read or self.events.append
        self.kernels: list[KernelCall] = []
        self._kernel: KernelCall | None = None  # that is running
        self._is_in_op = False

    @property
    def ops(self) -> list[TorchOp]:
        return [event for event in self.events if isinstance(event, TorchOp)]

    def run_kernel(self, entry: Entry, call: Call, target: Target) -> None:
        self.kernels.append(kernel := KernelCall(entry, call, target))
        if not self._is_in_op:
            self.events.append(kernel)
        self._kernel = kernel
        try:
            with noting_steps(kernel.steps.append):
                run_entry(entry, call, target)
        finally:
            self._kernel = None

    def _run_op(self, func: Op, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        self._is_in_op = True
        try:
            op = TorchOp(func, args, kwargs, func(*args, **kwargs))
        finally:
            self._is_in_op = False
        if self._kernel is None:
            self._read(op)
        else:
            self._kernel._note(op)
        return op.result


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class _Mode(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(
        self, func: Op, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if current_trace.get() is not self.trace:
            return func(*args, **kwargs or {})
        if implementation := IMPLEMENTATIONS.get(func):
            with self:
                return implementation(*args, **kwargs or {})
        return self.trace._run_op(func, args, kwargs or {})


@contextlib.contextmanager
def tracing(*, torch_ops: bool = True, read: Callable[[TorchOp], None] | None = None) -> Iterator[Trace]:
    """Trace this thread. No call is replayed meanwhile, and an outer trace sees nothing of an inner one's block.

    Without `torch_ops` it costs next to nothing, and lists only kernels.
    """
    token = current_trace.set(trace := Trace(read))
    try:
        with without_importing_dynamo(_Mode)(trace) if torch_ops else contextlib.nullcontext():
            yield trace
    finally:
        current_trace.reset(token)
