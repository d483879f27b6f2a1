"""Repeat an eager call's launches without the Python that chose them, which takes longer than a small kernel.

A call is recorded the second time its key is seen. It can be replayed if all it did was allocate, take
views, launch our kernels and perhaps end in torch._scaled_mm. The key must therefore hold everything but
addresses that the call depends on.
"""

import threading
from collections.abc import Callable, Hashable, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from narrowcast.kernels.contract.launch import observe_launches
from narrowcast.runtime import direct, dispatch

_KEYS_KEPT = 4096
_ALIGNMENT = 16  # Triton specialises on it
_TEMPORARY_ALIGNMENT = 512  # the allocator's own
_aten = torch.ops.aten
_ALLOCATING = (_aten.new_empty.default, _aten.empty.memory_format, _aten.empty_like.default)

# Our ops' Python functions. A dispatch mode has to call them itself to see inside.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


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
        torch._scaled_mm(given.pop("self"), **given, **self.options)


class Replay(NamedTuple):
    results: list[tuple[torch.Size, torch.dtype]]
    temporaries: list[int]  # offsets into one allocation
    temporary_bytes: int
    launchers: list[direct.Launcher]
    scaled_mm: _ScaledMm | None

    def run(self, inputs: Sequence[Tensor], addresses: list[int], device: int) -> list[Tensor]:
        like = inputs[0]
        results = [like.new_empty(shape, dtype=dtype) for shape, dtype in self.results]
        addresses += map(Tensor.data_ptr, results)
        if self.temporaries:
            memory = like.new_empty(self.temporary_bytes, dtype=torch.uint8)
            addresses += map(memory.data_ptr().__add__, self.temporaries)
        stream = torch._C._cuda_getCurrentRawStream(device)
        for launcher in self.launchers:
            launcher(addresses, stream)
        if self.scaled_mm is not None:
            self.scaled_mm.run([*inputs, *results, *(memory[offset:] for offset in self.temporaries)])
        return results


class _Known(threading.local):
    """By thread, since a launcher is not shared and a thread's first launch must set up its CUDA context."""

    def __init__(self) -> None:
        self.replays: dict[Hashable, Replay | bool] = {}  # True: seen once; False: cannot be replayed


_known = _Known()


def replayed(key: Hashable, inputs: Sequence[Tensor], compute: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`compute()`, where `inputs` are all the tensors it reads, and the first is on a GPU."""
    addresses, replays = list(map(Tensor.data_ptr, inputs)), _known.replays
    device = inputs[0].get_device()
    if device != torch._C._cuda_getDevice() or dispatch.recorders:
        return compute()
    key = (key, device, *[address % _ALIGNMENT for address in addresses])
    found = replays.get(key)
    if isinstance(found, Replay):
        return found.run(inputs, addresses, device)
    if found is False or torch.cuda.is_current_stream_capturing():  # there a kernel may still await its self-check
        return compute()
    if found:
        results, replay = _record(addresses, compute)
        replays[key] = replay or False
        return results
    results = compute()
    if len(replays) >= _KEYS_KEPT:
        replays.clear()
    replays[key] = torch.version.hip is None
    return results


def described(tensor: Tensor | None) -> Hashable:
    """A tensor's share of a key."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())


class _Watcher(TorchDispatchMode):
    def __init__(self, launched: Sized) -> None:
        super().__init__()
        self.launched = launched
        self.allocated: list[Tensor] = []  # held, so that no two get one address
        self.only_allocates = True
        self.scaled_mm: dict[str, Any] = {}
        self.launches_before_scaled_mm = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[func](*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATING:
            self.allocated.append(result)
        elif func is _aten._scaled_mm.out and not self.scaled_mm:
            self.scaled_mm = {each.name: arg for each, arg in zip(func._schema.arguments, args, strict=False)} | kwargs
            self.launches_before_scaled_mm = len(self.launched)
        elif not (func.is_view and type(result) is Tensor and result.data_ptr() == args[0].data_ptr()):
            self.only_allocates = False
        return result


def _record(addresses: list[int], compute: Callable[[], list[Tensor]]) -> tuple[list[Tensor], Replay | None]:
    with observe_launches() as launched, _Watcher(launched) as watcher:
        results = compute()
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in watcher.allocated}
    owns_results = all(each.is_contiguous() and sizes.pop(each.data_ptr(), None) == each.nbytes for each in results)
    everything = [*addresses, *map(Tensor.data_ptr, results), *sizes]
    index_of = {address: index for index, address in enumerate(everything)}
    scaled_mm = _recorded_scaled_mm(watcher, index_of)
    has_all_work = scaled_mm is not None if watcher.scaled_mm else bool(launched)
    if not (has_all_work and watcher.only_allocates and owns_results and len(index_of) == len(everything)):
        return results, None
    launchers = [each for launch, binary in launched if (each := direct.launcher(launch, binary, index_of))]
    offsets = [0]
    for size in sizes.values():
        offsets.append(offsets[-1] + size + -size % _TEMPORARY_ALIGNMENT)
    replay = Replay([(each.shape, each.dtype) for each in results], offsets[:-1], offsets[-1], launchers, scaled_mm)
    return results, replay if len(launchers) == len(launched) else None


def _recorded_scaled_mm(watcher: _Watcher, index_of: dict[int, int]) -> _ScaledMm | None:
    """None unless it was called last, on tensors that a replay will have."""
    tensors = {name: each for name, each in watcher.scaled_mm.items() if isinstance(each, Tensor)}
    is_last = watcher.launches_before_scaled_mm == len(watcher.launched)
    if not (tensors and is_last and all(each.data_ptr() in index_of for each in tensors.values())):
        return None
    return _ScaledMm(
        {
            name: _View(index_of[each.data_ptr()], each.dtype, each.shape, each.stride())
            for name, each in tensors.items()
        },
        {name: each for name, each in watcher.scaled_mm.items() if name not in tensors},
    )
