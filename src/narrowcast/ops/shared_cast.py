"""Layers that are called in a row on one tensor, as q, k and v are, cast it once.

A layer keeps its cast only if, the time before, the next layer could have used it. So the first pass shares nothing,
and the last layer of a group frees the cast. In between the tensor is sealed, which shows even the writes that autograd
misses: through `.data`, in inference mode, or by a kernel of the user's own.
"""

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.compat.torch_internals import current_raw_stream, is_sealed, seal, unseal, version_of
from narrowcast.formats.catalog import get_format
from narrowcast.ops.compute import least_rows
from narrowcast.ops.linear import arguments_of, check_operands, is_plain_call, linear
from narrowcast.ops.linear_op import LINEAR
from narrowcast.ops.quantize import QUANTIZE, checked_settings
from narrowcast.runtime.replay import replayed
from narrowcast.stores import store
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor


class _Cast(NamedTuple):
    format: str
    parts: list[Tensor]


class _Group(NamedTuple):
    """The layers that have been given one tensor so far."""

    x: weakref.ref[Tensor]
    state: tuple[object, ...]  # all else that the cast depends on
    layers: list[int]  # their ids
    kept: list[_Cast]  # one at most


class _OfThread(threading.local):
    group: _Group | None = None


_thread = _OfThread()
_followed: set[int] = store(set())  # ids of layers; a stale one costs only time


def linear_sharing_casts(
    layer: nn.Module,
    x: Tensor,
    w: QTensor,
    bias: Tensor | None,
    activations: str | None,
    scale: Tensor | None,
    compute: str | None,
) -> Tensor:
    """`linear`, as called by `layer`."""
    if is_plain_call(x, bias) and (x.is_cuda or x.is_cpu) and (scale is None or type(scale) is Tensor):
        sources = (x,) if scale is None else (x, scale)
        is_untouched = all(map(is_sealed, sources))
        kept, is_followed = _join_group(id(layer), sources, activations, compute), id(layer) in _followed
        cast = kept[0] if kept and is_untouched else None
        kept.clear()
        shares = (cast or is_followed) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
        if shares and (cast := cast or _new_cast(x, w, bias, activations, scale, compute)):
            out = replayed(_product, x, *cast, w, bias, activations, compute)
            if is_followed:
                kept.append(cast)
                for source in sources:
                    seal(source)
            return out
    return linear(x, w, bias, activations, activation_scale=scale, compute=compute)


def _join_group(layer: int, sources: tuple[Tensor, ...], activations: str | None, compute: str | None) -> list[_Cast]:
    """Returns what the group keeps. Asking for addresses breaks the seals."""
    x = sources[0]
    stream = current_raw_stream(x.get_device()) if x.is_cuda else 0
    places = [(each.data_ptr(), version_of(each)) for each in sources]
    state = (places, x.shape, x.stride(), x.dtype, stream, activations, compute)
    if (group := _thread.group) is not None:
        # A layer that comes again starts a new pass, for which a CUDA graph may have refilled x.
        if (last := group.x()) is x and group.state == state and layer not in group.layers:
            _followed.add(group.layers[-1])
            group.layers.append(layer)
            return group.kept
        _followed.discard(group.layers[-1])
        if group.kept and last is not None:
            unseal(last)
    kept: list[_Cast] = []
    _thread.group = _Group(weakref.ref(x, lambda _: kept.clear()), state, [layer], kept)
    return kept


def _new_cast(
    x: Tensor, w: QTensor, bias: Tensor | None, activations: str | None, scale: Tensor | None, compute: str | None
) -> _Cast | None:
    if activations is not None:
        return _Cast(get_format(activations).name, replayed(_quantized, x, w, activations, scale))
    if compute is None or x.shape[:-1].numel() < least_rows(target_of(x.device), compute):
        return None
    format = arguments_of(x, w, bias, None, compute).first_cast(x)
    return None if format is None else _Cast(format, replayed(QUANTIZE, x, format, None, None, False))


def _quantized(x: Tensor, w: QTensor, format: str, scale: Tensor | None) -> list[Tensor]:
    check_operands(x, w, None, None)
    parts: list[Tensor] = QUANTIZE(x, *checked_settings(x, format, scale, None, False))
    return parts


def _product(
    x: Tensor,
    format: str,
    parts: list[Tensor],
    w: QTensor,
    bias: Tensor | None,
    activations: str | None,
    compute: str | None,
) -> Tensor:
    given = arguments_of(x, w, bias, activations, compute)
    is_wanted = given.first_cast(x) == format  # what `compute` rounds to depends on the weight
    out: Tensor = LINEAR(*given.with_quantized_x(format, *parts) if is_wanted else given)
    return out
