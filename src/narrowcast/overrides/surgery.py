"""torch's slicing and joining functions on a QTensor: exact, or an error."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats import surgery
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.overrides.column_shard import ColumnShard
from narrowcast.overrides.flattened import Flattened
from narrowcast.tensor import QTensor, block_dim_of, canonical_parts, handles, move_last, view_of, wrap

aten = torch.ops.aten


@handles(aten.slice.Tensor)
def _slice(q: QTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> QTensor:
    if step < 1:
        raise ArgumentError(f"a slice's step must be positive, not {step}")
    axis = _axis(q, dim)
    start, end, _ = slice(start, end).indices(q.shape[dim])
    if (start, end, step) == (0, q.shape[dim], 1):
        return view_of(q)
    return _piece(q, _source(q), axis, start, max(start, end), step)


@handles(aten.split_with_sizes.default)
def _split_with_sizes(q: QTensor, sizes: Sequence[int], dim: int = 0) -> list[QTensor]:
    axis, parts = _axis(q, dim), _source(q)
    if sum(sizes) != q.shape[dim] or min(sizes, default=0) < 0:
        raise ArgumentError(f"sizes {list(sizes)} do not divide up dim {dim} of {q}")
    pieces: list[QTensor] = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        # DTensor shards by splitting, and cannot choose where.
        is_last = axis == q.ndim - 1 and q._block_dim == -1
        is_exact = not is_last or surgery.has_exact_columns(parts.format, start, stop)
        skip = 0 if is_exact else start % parts.format.block_cols
        piece = _piece(q, parts, axis, start - skip, stop)
        pieces.append(ColumnShard(piece, skip) if skip else piece)
    return pieces


@handles(aten.split.Tensor)
def _split(q: QTensor, size: int, dim: int = 0) -> list[QTensor]:
    total = q.shape[block_dim_of(dim, q.ndim)]
    if size < 1 and total:
        raise ArgumentError(f"a split's size must be positive, not {size}")
    return _split_with_sizes(q, [min(size, total - start) for start in range(0, total, size or 1)] or [0], dim)


@handles(aten.select.int)
def _select(q: QTensor, dim: int, index: int) -> QTensor:
    size = q.shape[block_dim_of(dim, q.ndim)]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for dim {dim} of {q}")
    return _squeeze(_slice(q, dim, index % size, index % size + 1), dim)


@handles(aten.unbind.int)
def _unbind(q: QTensor, dim: int = 0) -> list[QTensor]:
    return [_squeeze(piece, dim) for piece in _split_with_sizes(q, [1] * q.shape[dim], dim)]


@handles(aten.squeeze.dim)
def _squeeze(q: QTensor, dim: int) -> QTensor:
    dim = block_dim_of(dim, q.ndim)
    if q.shape[dim] != 1:
        return view_of(q)
    if dim == q._block_dim:
        raise UnsupportedError(f"the dimension that the blocks of {q} run along cannot be dropped; take a slice of it")
    parts = surgery.without_axis(_source(q), _axis(q, dim))
    return view_of(q, parts, q._block_dim + (dim > q._block_dim), read_only=not _writes_through(q))


@handles(aten.unsqueeze.default)
def _unsqueeze(q: QTensor, dim: int) -> QTensor:
    dim = block_dim_of(dim, q.ndim + 1)
    block_dim = q._block_dim - (dim >= q._block_dim)
    parts = surgery.with_axis(_source(q), q.ndim + 1 + dim - (dim > block_dim))
    return view_of(q, parts, block_dim, read_only=not _writes_through(q))


@handles(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> QTensor:
    pieces = _checked(tensors)
    first, axis = pieces[0], _axis(pieces[0], dim)
    parts = [canonical_parts(q) for q in pieces]
    if len({(len(part.shape), *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ArgumentError(f"shapes {[tuple(q.shape) for q in pieces]} must agree except in dim {dim}")
    dtype = functools.reduce(torch.promote_types, (q.dtype for q in pieces))
    return wrap(surgery.join(parts, axis), first._block_dim, dtype)


@handles(aten.stack.default)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> QTensor:
    pieces = _checked(tensors)
    if any(q.shape != pieces[0].shape for q in pieces):
        raise ArgumentError(f"only tensors of one shape can be stacked, not {[tuple(q.shape) for q in pieces]}")
    return _cat([_unsqueeze(q, dim) for q in pieces], dim)


@handles(aten.constant_pad_nd.default)
def _pad(q: QTensor, pad: Sequence[int], value: float = 0) -> QTensor:
    if value != 0 or any(pad[::2]) or min(pad, default=0) < 0:
        raise UnsupportedError(f"{q} can only be padded with zeros, at the end of a dimension")
    parts = canonical_parts(q)
    for from_end, count in enumerate(pad[1::2], 1):
        if count:
            parts = surgery.padded(parts, _axis(q, -from_end), count)
    return wrap(parts if any(pad) else parts.map(Tensor.clone), q._block_dim, q.dtype)


@handles(aten.new_zeros.default, aten.new_empty.default)
def _new_zeros(
    q: QTensor,
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    """Room for rows like those of `q`. Any other request is for an ordinary tensor."""
    dtype, device = dtype or q.dtype, device or q.device
    if len(size) != q.ndim or dtype != q.dtype:
        return torch.zeros(size, dtype=dtype, device=device)
    return wrap(surgery.zeros(FORMATS[q._format], move_last(tuple(size), q._block_dim), device), q._block_dim, dtype)


@handles(aten.view.default)
def _view(q: QTensor, size: Sequence[int]) -> Tensor:
    shape = torch.empty(q.shape, device="meta").view(size).shape
    if shape == q.shape:
        return view_of(q)
    if len(shape) > 1 and q._block_dim == -1 and shape[-1] == q.shape[-1]:
        return view_of(q, surgery.regrouped(_source(q), shape[:-1]), read_only=not _writes_through(q))
    if len(shape) != 1:
        raise UnsupportedError(f"{q} cannot be reshaped to {tuple(shape)}; call .dequantize() first")
    return Flattened([q])


@handles(aten.as_strided.default)
def _as_strided(q: QTensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> QTensor:
    """FSDP2 drops its padding so."""
    is_prefix = tuple(size[1:]) == q.shape[1:] and size[0] <= q.shape[0] and not storage_offset
    if not is_prefix or tuple(stride) != q.stride():
        raise UnsupportedError(f"as_strided can only take the first rows of {q}")
    return _slice(q, 0, 0, size[0])


def _checked(tensors: Sequence[Tensor]) -> list[QTensor]:
    pieces = [q for q in tensors if isinstance(q, QTensor)]
    if len(pieces) != len(tensors):
        raise ArgumentTypeError("a QTensor cannot be joined with a plain tensor; quantize that, or dequantize this")
    for q in pieces:
        if (q._block_dim, q.device) != (pieces[0]._block_dim, pieces[0].device):
            raise ArgumentError(f"cannot join {pieces[0]} and {q}: their block dimensions and devices must agree")
    return pieces


def _axis(q: QTensor, dim: int) -> int:
    """Where a dimension of `q` lies in its parts."""
    dim = block_dim_of(dim, q.ndim)
    return q.ndim - 1 if dim == q._block_dim else q.ndim + dim - (dim > q._block_dim)


def _source(q: QTensor) -> Parts:
    """Reordering copies some of the parts. Sharing the others would let a later write to `q` reach half a piece."""
    parts = canonical_parts(q)
    stored = (q._codes, q._scales, q._global_scale)
    if q._layout == CANONICAL:
        return parts
    return parts.map(lambda part: part.clone() if any(part is own for own in stored) else part)


def _piece(q: QTensor, parts: Parts, axis: int, start: int, stop: int, step: int = 1) -> QTensor:
    read_only = axis == q.ndim - 1 or not _writes_through(q)
    return view_of(q, surgery.cut(parts, axis, start, stop, step), read_only=read_only)


def _writes_through(q: QTensor) -> bool:
    """Whether writing to some rows of `q` reaches them, and leaves the values of the others as they are."""
    return q._layout == CANONICAL and not surgery.rows_share_scales(canonical_parts(q))
