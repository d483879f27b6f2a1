"""Watch one call, and make from it a replay that takes new addresses.

That works if all the call did was allocate, take views, run our kernels and perhaps end in torch._scaled_mm.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from narrowcast.compat import torch_internals
from narrowcast.compat.torch_internals import SCALED_MM_OUT, TorchDispatchMode, argument_names, current_raw_stream
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.observation import Launcher, Step, TritonStep, observing
from narrowcast.runtime import direct
from narrowcast.runtime.dispatch import recorders
from narrowcast.runtime.trace import IMPLEMENTATIONS

ResultT = TypeVar("ResultT")

_TEMPORARY_ALIGNMENT = 512  # the GPU allocator's own
_aten = torch.ops.aten
ALLOCATING = (
    *(_aten.new_empty.default, _aten.empty.memory_format, _aten.empty_like.default),
    *(_aten.new_empty_strided.default, _aten.empty_strided.default),
)


class _View(NamedTuple):
    """Of one of a replay's tensors, from that tensor's first byte."""

    source: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def of(self, tensors: list[Tensor]) -> Tensor:
        source = tensors[self.source]
        return (source if source.dtype == self.dtype else source.view(self.dtype)).as_strided(self.shape, self.strides)


class _ScaledMm(NamedTuple):
    """A call of torch._scaled_mm, by the names of its arguments."""

    operands: dict[str, _View]
    options: dict[str, Any]

    def run(self, tensors: list[Tensor]) -> None:
        given: dict[str, Any] = {name: view.of(tensors) for name, view in self.operands.items()}
        torch_internals.scaled_mm(given.pop("self"), **given, **self.options)


class Replay(NamedTuple):
    entries: list[Entry]
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    returns: Callable[[list[Tensor]], Any] | None  # makes the call's result of them; None if it is the only one
    temporaries: list[int]  # offsets into one allocation
    temporary_bytes: int
    launchers: list[Launcher]
    scaled_mm: _ScaledMm | None

    def run(self, inputs: Sequence[Tensor], addresses: list[int], device: int) -> Any:
        like, results = inputs[0], []
        for shape, strides, dtype in self.results:
            results.append(result := like.new_empty_strided(shape, strides, dtype=dtype))
            addresses.append(result.data_ptr())
        if self.temporaries:
            memory = like.new_empty(self.temporary_bytes, dtype=torch.uint8)
            addresses += map(memory.data_ptr().__add__, self.temporaries)
        stream = 0 if device < 0 else current_raw_stream(device)
        for launcher in self.launchers:
            launcher(addresses, stream)
        if self.scaled_mm is not None:
            self.scaled_mm.run([*inputs, *results, *(memory[offset:] for offset in self.temporaries)])
        for recorder in recorders:
            recorder.update(self.entries)
        return result if self.returns is None else self.returns(results)


class _Watcher(TorchDispatchMode):
    def __init__(self, steps: Sized) -> None:
        super().__init__()
        self.steps = steps
        self.allocated: list[Tensor] = []  # held, so that no two get one address
        self.only_allocates = True
        self.scaled_mm: dict[str, Any] = {}
        self.steps_before_scaled_mm = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[func](*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func in ALLOCATING:
            self.allocated.append(result)
        elif func is SCALED_MM_OUT and not self.scaled_mm:
            self.scaled_mm = dict(zip(argument_names(func), args, strict=False)) | kwargs
            self.steps_before_scaled_mm = len(self.steps)
        elif not (func.is_view and type(result) is Tensor and result.data_ptr() == args[0].data_ptr()):
            self.only_allocates = False
        return result


def record(addresses: list[int], compute: Callable[[], ResultT]) -> tuple[ResultT, Replay | None]:
    """`addresses` are those of all the tensors that `compute` is given."""
    with observing() as seen, torch_internals.without_importing_dynamo(_Watcher)(seen.steps) as watcher:
        result = compute()
    results, returns = _as_list(result)
    has_all_work = 0 < len(seen.entries) <= len(seen.steps) + bool(watcher.scaled_mm)
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in watcher.allocated if tensor.numel()}
    if not (has_all_work and watcher.only_allocates and all(_claim(each, sizes) for each in results)):
        return result, None
    everything = [*addresses, *map(Tensor.data_ptr, results), *sizes]
    index_of = {address: index for index, address in enumerate(everything)}
    scaled_mm = _recorded_scaled_mm(watcher, index_of)
    launchers = [launcher for step in seen.steps if (launcher := _bound(step, index_of))]
    if len(index_of) < len(everything) or len(launchers) < len(seen.steps) or (watcher.scaled_mm and not scaled_mm):
        return result, None
    offsets = [0]
    for size in sizes.values():
        offsets.append(offsets[-1] + size + -size % _TEMPORARY_ALIGNMENT)
    shapes = [(each.shape, each.stride(), each.dtype) for each in results]
    return result, Replay(seen.entries, shapes, returns, offsets[:-1], offsets[-1], launchers, scaled_mm)


def _as_list(result: Any) -> tuple[list[Any], Callable[[list[Tensor]], Any] | None]:
    if result is None:
        return [], lambda results: None
    return (list(result), type(result)) if type(result) in (list, tuple) else ([result], None)


def _claim(result: Any, sizes: dict[int, int]) -> bool:
    """Whether a result is the whole of a new allocation, which then is no temporary."""
    return type(result) is Tensor and sizes.pop(result.data_ptr(), None) == result.nbytes


def _bound(step: Step | TritonStep, index_of: dict[int, int]) -> Launcher | None:
    return direct.launcher(step.launch, step.binary, index_of) if isinstance(step, TritonStep) else step(index_of)


def _recorded_scaled_mm(watcher: _Watcher, index_of: dict[int, int]) -> _ScaledMm | None:
    """None unless it was called last, on tensors that a replay will have."""
    tensors = {name: each for name, each in watcher.scaled_mm.items() if isinstance(each, Tensor)}
    is_last = watcher.steps_before_scaled_mm == len(watcher.steps)
    if not (tensors and is_last and all(each.data_ptr() in index_of for each in tensors.values())):
        return None
    return _ScaledMm(
        {
            name: _View(index_of[each.data_ptr()], each.dtype, each.shape, each.stride())
            for name, each in tensors.items()
        },
        {name: each for name, each in watcher.scaled_mm.items() if name not in tensors},
    )
