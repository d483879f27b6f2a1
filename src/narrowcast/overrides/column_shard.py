"""A piece of a weight that starts inside a block of columns, as row-parallel sharding can leave one."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.compat.torch_internals import Op, make_wrapper_subclass
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.ops.linear import linear
from narrowcast.tensor import Handler, QTensor

aten = torch.ops.aten


class ColumnShard(QTensor):
    """`whole[..., skip:]`, which no format can hold.

    It keeps the rest of its first block, and multiplies those columns by zeros. It has no parts of its own.
    """

    _function_handlers: ClassVar[dict[object, Handler]] = {}
    _handlers: ClassVar[dict[object, Handler]] = {}
    _block_dim = -1

    whole: QTensor
    skip: int

    @staticmethod
    def __new__(cls: type["ColumnShard"], whole: QTensor, skip: int) -> "ColumnShard":
        shape = (*whole.shape[:-1], whole.shape[-1] - skip)
        with torch.inference_mode(whole.is_inference()):
            self = make_wrapper_subclass(cls, shape, dtype=whole.dtype, device=whole.device)
        self.whole, self.skip, self._format = whole, skip, whole._format
        return self

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"{self} was cut inside a block of columns, so it serves only F.linear, dequantize and a row-parallel "
            "layer; for all else, cut at a multiple of the block size"
        )

    _codes = _scales = _global_scale = _layout = property(_refuse)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.whole.nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.whole.dequantize(dtype)[..., self.skip :]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[object, ...]]:
        return ["whole"], (self.skip,)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[int], size: Sequence[int], stride: object
    ) -> "ColumnShard":
        return ColumnShard(cast(QTensor, inner["whole"]), *context)


def from_block_start(w: QTensor) -> tuple[QTensor, int]:
    """An ordinary QTensor that ends with the columns of `w`, and how many come before them."""
    return (w.whole, w.skip) if isinstance(w, ColumnShard) else (w, 0)


def become_shard(q: QTensor, whole: QTensor, skip: int) -> None:
    """For a collective, which must fill the tensor that it was given."""
    vars(q).clear()
    q.__class__ = ColumnShard
    vars(q).update(whole=whole, skip=skip, _format=whole._format)


def shard_linear(x: Tensor, w: QTensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`linear`, for any QTensor."""
    whole, skip = from_block_start(w)
    return linear(F.pad(x, (skip, 0)) if skip else x, whole, bias, **options)


def _linear(input: Tensor, weight: QTensor, bias: Tensor | None = None) -> Tensor:
    return shard_linear(input, weight, bias)


def _on_whole(op: Op) -> Handler:
    return lambda q, *args, **kwargs: ColumnShard(op(q.whole, *args, **kwargs), q.skip)


def _slice(q: ColumnShard, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> QTensor:
    if dim % q.ndim == q.ndim - 1:
        start, end, _ = slice(start, end).indices(q.shape[-1])
        if (start, step) != (0, 1):
            q._refuse()
        end += q.skip
    return ColumnShard(aten.slice.Tensor(q.whole, dim, start, end, step), q.skip)


def _view(q: ColumnShard, size: Sequence[int]) -> QTensor:
    if tuple(size) != q.shape:
        q._refuse()
    return ColumnShard(aten.alias.default(q.whole), q.skip)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not (isinstance(target, ColumnShard) and isinstance(source, ColumnShard) and target.skip == source.skip):
        raise ArgumentError(f"cannot copy {source} into {target}: they must start at the same place in a block")
    target.whole.copy_(source.whole)
    return target


def _new_empty(q: ColumnShard, size: Sequence[int], **options: object) -> QTensor:
    if tuple(size) != q.shape:
        q._refuse()
    return ColumnShard(aten.empty_like.default(q.whole, **options), q.skip)


_SAME_ON_WHOLE = (
    *(aten.detach, aten.alias, aten.clone, aten._to_copy),
    *(aten.empty_like, aten.zeros_like, aten.constant_pad_nd),
)
ColumnShard._function_handlers[F.linear] = _linear
ColumnShard._handlers.update({op.default: _on_whole(op.default) for op in _SAME_ON_WHOLE})
ColumnShard._handlers.update({aten.slice.Tensor: _slice, aten.view.default: _view, aten.copy_.default: _copy})
ColumnShard._handlers[aten.new_empty.default] = _new_empty
