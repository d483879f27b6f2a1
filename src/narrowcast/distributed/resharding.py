"""Load a distributed checkpoint into packed weights, however it was sharded when it was saved.

torch copies each stored piece into a slice of the weight. A slice may share its scales with its neighbours, so we
collect the pieces, and write the weight once it is whole.
"""

import itertools
from typing import ClassVar

import torch
from torch import Tensor

from narrowcast.errors import UnsupportedError
from narrowcast.tensor import Handler, QTensor

aten = torch.ops.aten


class _Window(QTensor):
    """The part of `whole` from `offsets` on. Only one that is all of it can be read, as saving does."""

    _handlers: ClassVar[dict[object, Handler]] = {}
    whole: QTensor
    offsets: tuple[int, ...]

    def storage(self) -> object:
        """Older versions of torch's writer ask for its size, and clone a tensor whose own is another. So always do."""
        return torch.empty(0).storage()


def _window(whole: QTensor, offsets: tuple[int, ...], shape: tuple[int, ...]) -> _Window:
    storage = (whole._codes, whole._scales, whole._global_scale, whole._format, whole._layout, whole._block_dim)
    with torch.inference_mode(whole.is_inference()):
        window = _Window(*storage, shape, whole.dtype)
    window.whole, window.offsets = whole, offsets
    return window


def _slice(window: _Window, dim: int, start: int, end: int) -> _Window:
    offsets, shape = list(window.offsets), list(window.shape)
    offsets[dim], shape[dim] = offsets[dim] + start, end - start
    return _window(window.whole, tuple(offsets), tuple(shape))


def _copy(window: _Window, piece: Tensor, non_blocking: bool = False) -> _Window:
    whole = window.whole
    pieces = vars(whole).setdefault("_pieces", {})
    pieces[window.offsets] = piece
    if sum(each.numel() for each in pieces.values()) >= whole.numel():
        alias = whole.detach().copy_(_joined(sorted(vars(whole).pop("_pieces").items()), 0))
        assert isinstance(alias, QTensor)
        if alias._codes.data_ptr() != whole._codes.data_ptr():  # the write did not reach the model
            raise UnsupportedError(
                f"the checkpoint's scales do not fit in the memory of {whole}, which shares its own among rows or "
                "with a fused layer; load it into a sharded or unfused model, or load a full state dict"
            )
    return window


def _joined(pieces: list[tuple[tuple[int, ...], Tensor]], dim: int) -> Tensor:
    if len(pieces) == 1:
        return pieces[0][1]
    rows = [_joined(list(row), dim + 1) for _, row in itertools.groupby(pieces, lambda piece: piece[0][dim])]
    return torch.cat(rows, dim)


def _shard_for_checkpoint(q: QTensor, index: object) -> _Window:
    return _window(q, (0,) * q.ndim, tuple(q.shape))


_Window._handlers.update(
    {
        aten.detach.default: lambda window: _window(window.whole, window.offsets, window.shape),
        aten.slice.Tensor: _slice,
        aten.copy_.default: _copy,
        aten.clone.default: lambda window, **options: window.whole.clone(),
        aten._to_copy.default: lambda window, **options: aten._to_copy.default(window.whole, **options),
    }
)
QTensor.__get_tensor_shard__ = _shard_for_checkpoint  # type: ignore[attr-defined]  # torch's hook, also in a DTensor
