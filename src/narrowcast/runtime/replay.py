"""Repeat an eager call's kernels without the Python that chose them, which takes longer than a small kernel.

A call is recorded the second time its key is seen. The key holds everything about its arguments but their
addresses and values.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from narrowcast.compat.torch_internals import current_device
from narrowcast.runtime.recording import Replay, record
from narrowcast.runtime.trace import current_trace, tracing
from narrowcast.stores import store
from narrowcast.tensor import QTensor, stored_parts

ResultT = TypeVar("ResultT")

_KEYS_KEPT = 4096
_ALIGNMENT = 16  # Triton specialises on it


class _OfThread(threading.local):
    """A launcher is not shared, and a thread's first launch must set up its CUDA context."""

    def __init__(self) -> None:
        self.replays: dict[Hashable, Replay | bool] = {}  # True: seen once; False: cannot be replayed


class _Known:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.of_thread = _OfThread()


known = store(_Known())


def replayed(function: Callable[..., ResultT], *args: object) -> ResultT:
    """`function(*args)`, which may depend on nothing else. Its tensors stand in `args` or in a list there."""
    key: list[Hashable] = [function]
    inputs: list[Tensor] = []
    return replayed_as(tuple(key), inputs, function, args) if _describe(args, key, inputs) else function(*args)


def replayed_as(
    key: Hashable, inputs: Sequence[Tensor], function: Callable[..., ResultT], args: Sequence[object] | None = None
) -> ResultT:
    """For a caller that has the key and the plain tensors of `args`, which by default are just those tensors."""
    args = inputs if args is None else args
    if current_trace.get() is not None:  # only the outermost call is recorded
        return function(*args)
    addresses, like = list(map(Tensor.data_ptr, inputs)), inputs[0]
    device = like.get_device()
    # Empty, meta and symbolic zero tensors have no address.
    if 0 in addresses or not (like.is_cpu if device < 0 else like.is_cuda and device == current_device()):
        return function(*args)
    if reduce(or_, addresses) % _ALIGNMENT:
        key = (key, *[address % _ALIGNMENT for address in addresses])
    replays = known.of_thread.replays
    try:
        found = replays.get(key)
    except TypeError:  # an argument that cannot be hashed is a wrong one, and the function says how
        found = False
    if type(found) is Replay:
        return found.run(inputs, addresses, device)  # type: ignore[return-value]
    # Inside a capture, a kernel may still await its self-check. The direct launcher is for NVIDIA's driver.
    if found is False or (device >= 0 and (torch.version.hip or torch.cuda.is_current_stream_capturing())):
        return function(*args)
    with tracing(torch_ops=bool(found)) as trace:
        result = function(*args)
    if found:
        replays[key] = record(trace, addresses, result) or False
    else:
        if len(replays) >= _KEYS_KEPT:
            replays.clear()
        replays[key] = not any(kernel.entry.is_reference for kernel in trace.kernels)
    return result


def _describe(args: Iterable[Any], key: list[Hashable], inputs: list[Tensor]) -> bool:
    """Add the arguments to the key and their tensors to the inputs. False if one is another subclass of Tensor."""
    for arg in args:
        kind: type = type(arg)
        if arg is None:
            key.append(None)
        elif kind is Tensor or kind is Parameter:
            # A lazily negated or conjugated view has the same bytes as its base.
            key += arg.shape, arg.stride(), arg.dtype, arg.get_device(), arg.is_neg(), arg.is_conj()
            inputs.append(arg)
        elif kind is QTensor and type(arg._codes) is Tensor:
            key.append(arg._summary or _summarise(arg))
            inputs += arg._codes, arg._scales
            if arg._global_scale is not None:
                inputs.append(arg._global_scale)
        elif kind is tuple or (kind is not list and not issubclass(kind, Tensor)):
            key.append(arg)
        elif kind is list and _describe(arg, key, inputs):
            key.append(len(arg))
        else:
            return False
    return True


def _summarise(w: QTensor) -> str:
    """A weight's share of a key. It is kept, and a string remembers its hash."""
    key: list[Hashable] = [w.shape, w.dtype, w._format, w._layout, w._block_dim]
    _describe(stored_parts(w).tensors, key, [])
    w._summary = repr(key)
    return w._summary
