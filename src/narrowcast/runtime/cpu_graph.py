"""A CPU's counterpart of a CUDA graph: repeat a trace on the same memory.

A matmul that streams its weight empties the processor's caches, so Python between two of them runs several times
slower than it would alone.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import is_mutating
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.trace import KernelCall, TorchOp, Trace

Action = Callable[[], object]


def replay_of(trace: Trace) -> Callable[[], None] | None:
    """None if the code did what cannot be repeated."""
    actions: list[Action] = []
    for event in trace.events:
        if isinstance(event, KernelCall):
            actions += _launches(event) or [partial(run_entry, event.entry, event.call, event.target)]
        elif not (event.allocates or event.is_view):
            if (action := _repeated(event)) is None:
                return None
            actions.append(action)
    return partial(_replay, actions, trace)


def _replay(actions: list[Action], memory: Trace) -> None:
    """Launches know only addresses. The trace holds the tensors."""
    with torch.inference_mode():
        for action in actions:
            action()


def _launches(kernel: KernelCall) -> list[Action] | None:
    """Its machine code, if that is all that it ran."""
    is_grouped = getattr(kernel.call, "offsets", None) is not None  # Python reads those to choose the launches
    if is_grouped or not kernel.is_only_steps:
        return None
    launches: list[Action] = []
    for step in kernel.steps:
        places = _Places()
        if isinstance(step, TorchOp) or (launcher := step(places)) is None:
            return None
        launches.append(partial(launcher, list(places), 0))
    return launches


def _repeated(op: TorchOp) -> Action | None:
    returned = op.result if isinstance(op.result, list | tuple) else [op.result]
    results = [each for each in returned if type(each) is Tensor]
    if len(results) < len(returned) or _changes_shape(op):
        return None
    compute = partial(op.func, *op.args, **op.kwargs)
    if is_mutating(op.func):
        return compute
    if isinstance(op.result, Tensor):
        return lambda: results[0].copy_(compute())
    return lambda: [each.copy_(values) for each, values in zip(results, compute(), strict=True)]


def _changes_shape(op: TorchOp) -> bool:
    """In place, or with the values of its operands."""
    if op.func is torch.ops.aten.index.Tensor and isinstance(indices := op.args[1], list | tuple):
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices)
    return torch.Tag.inplace_view in op.func.tags or torch.Tag.dynamic_output_shape in op.func.tags


class _Places(dict[int, int]):
    """Gives every address the next place."""

    def __contains__(self, address: object) -> bool:
        return True

    def __missing__(self, address: int) -> int:
        return self.setdefault(address, len(self))
