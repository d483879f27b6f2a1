"""Make from the trace of one call a replay that takes new addresses.

That works if all the call did was allocate, take views, and run kernels that consist of steps.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import Op, current_raw_stream, empty_on_cpu, empty_on_gpu
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.observation import Launcher
from narrowcast.runtime.dispatch import recorders
from narrowcast.runtime.trace import TorchOp, Trace

_TEMPORARY_ALIGNMENT = 512  # the GPU allocator's own

Returns = Callable[[list[Tensor]], object]


class _View(NamedTuple):
    """Of one of a replay's tensors, from that tensor's first byte."""

    source: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def of(self, tensors: list[Tensor]) -> Tensor:
        view = tensors[self.source]
        if view.dtype != self.dtype:
            view = view.view(self.dtype)
        is_ready = view.shape == self.shape and view.stride() == self.strides  # asking is cheaper than a view
        return view if is_ready else view.as_strided(self.shape, self.strides)


class _TorchStep(NamedTuple):
    """An op with `out=`. A view stands for each of its tensors."""

    func: Op
    args: list[object]
    kwargs: dict[str, object]

    def run(self, tensors: list[Tensor]) -> None:
        self.func(
            *[each.of(tensors) if type(each) is _View else each for each in self.args],
            **{name: each.of(tensors) if type(each) is _View else each for name, each in self.kwargs.items()},
        )


class Replay(NamedTuple):
    entries: list[Entry]
    results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    returns: Returns | None  # makes the call's result of them; None if it is the only one
    temporaries: list[int]  # offsets into one allocation
    temporary_bytes: int
    steps: list[Launcher | _TorchStep]

    def run(self, inputs: Sequence[Tensor], addresses: list[int], device: int) -> object:
        empty, results = empty_on_cpu if device < 0 else empty_on_gpu, []
        for shape, strides, dtype in self.results:
            results.append(result := empty(shape, strides, dtype))
            addresses.append(result.data_ptr())
        if self.temporaries:
            memory = empty((self.temporary_bytes,), (1,), torch.uint8)
            addresses += map(memory.data_ptr().__add__, self.temporaries)
        stream = 0 if device < 0 else current_raw_stream(device)
        for step in self.steps:
            if callable(step):
                step(addresses, stream)
            else:
                step.run([*inputs, *results, *(memory[offset:] for offset in self.temporaries)])
        for recorder in recorders:
            recorder.update(self.entries)
        return result if self.returns is None else self.returns(results)


def record(trace: Trace, addresses: list[int], result: object) -> Replay | None:
    """`addresses` are those of all the tensors that the call was given."""
    ops = trace.ops + [op for kernel in trace.kernels for op in kernel.memory_ops]
    if not (trace.kernels and all(kernel.is_only_steps for kernel in trace.kernels) and all(map(_can_skip, ops))):
        return None
    allocated = [op.result for op in ops if op.allocates and isinstance(op.result, Tensor)]
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in allocated if tensor.numel()}
    returned, returns = _as_list(result)
    # Each result must be the whole of an allocation. The others are temporaries.
    results = [each for each in returned if type(each) is Tensor and sizes.pop(each.data_ptr(), None) == each.nbytes]
    everything = [*addresses, *map(Tensor.data_ptr, results), *sizes]
    index_of = {address: index for index, address in enumerate(everything)}
    if len(results) < len(returned) or len(index_of) < len(everything):
        return None
    steps: list[Launcher | _TorchStep] = []
    for kernel in trace.kernels:
        for step in kernel.steps:
            if (bound := _torch_step(step, index_of) if isinstance(step, TorchOp) else step(index_of)) is None:
                return None
            steps.append(bound)
    *offsets, total = accumulate((size + -size % _TEMPORARY_ALIGNMENT for size in sizes.values()), initial=0)
    shapes = [(tuple(each.shape), each.stride(), each.dtype) for each in results]
    return Replay([kernel.entry for kernel in trace.kernels], shapes, returns, offsets, total, steps)


def _can_skip(op: TorchOp) -> bool:
    """A view must start where its source does: further on it could be taken for another of the call's tensors."""
    match op.args, op.result:
        case (Tensor() as source, *_), Tensor() as view if op.is_view:
            return type(view) is Tensor and view.data_ptr() == source.data_ptr()
    return op.allocates


def _as_list(result: object) -> tuple[list[object], Returns | None]:
    if result is None:
        return [], lambda results: None
    return (list(result), type(result)) if type(result) is list or type(result) is tuple else ([result], None)


def _torch_step(op: TorchOp, index_of: dict[int, int]) -> _TorchStep | None:
    """None unless each of its tensors is an argument by itself, and one that a replay will have."""

    def viewed(value: object) -> object:
        if isinstance(value, Tensor) and value.data_ptr() in index_of:
            return _View(index_of[value.data_ptr()], value.dtype, value.shape, value.stride())
        return value

    args, kwargs = list(map(viewed, op.args)), {name: viewed(each) for name, each in op.kwargs.items()}
    return None if any(map(_holds_tensor, [*args, *kwargs.values()])) else _TorchStep(op.func, args, kwargs)


def _holds_tensor(value: object) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, list | tuple) else isinstance(value, Tensor)
