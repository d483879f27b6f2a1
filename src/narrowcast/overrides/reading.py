"""torch's functions that read a QTensor's values into a plain tensor. The weight itself stays packed."""

import torch
from torch import Tensor

from narrowcast.errors import UnsupportedError
from narrowcast.formats.surgery import take_rows
from narrowcast.tensor import QTensor, canonical_parts, handles, wrap

aten = torch.ops.aten


def values_of(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QTensor) else tensor


@handles(torch.nn.functional.embedding)
def _functional_embedding(
    input: Tensor,
    weight: QTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    if max_norm is not None:
        raise UnsupportedError(f"max_norm would rescale the rows of {weight} in place")
    return _embedding(weight, input)


@handles(aten.embedding.default)
def _embedding(weight: QTensor, indices: Tensor, *_: object) -> Tensor:
    """Only the rows that are asked for are decoded."""
    if weight.ndim != 2 or weight._block_dim != -1:
        raise UnsupportedError(f"rows can be picked from a matrix whose blocks run along them, unlike {weight}")
    picked = take_rows(canonical_parts(weight), indices.reshape(-1))
    return wrap(picked, -1, weight.dtype).dequantize().view(*indices.shape, weight.shape[1])


@handles(aten.index.Tensor)
def _index(q: QTensor, indices: list[Tensor | None]) -> Tensor:
    rows = indices[0]
    if len(indices) != 1 or rows is None or rows.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError(f"a tensor can index only the rows of {q}, by their numbers; call .dequantize() first")
    return _embedding(q, torch.where(rows < 0, rows + len(q), rows).to(q.device))


@handles(aten.index_select.default)
def _index_select(q: QTensor, dim: int, index: Tensor) -> Tensor:
    if dim % q.ndim:
        raise UnsupportedError(f"index_select can pick only rows of {q}; call .dequantize() first")
    return _embedding(q, index)


@handles(aten.add.Tensor)
def _add(left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    """DoRA adds its change to the weight. The change is dense already, so the sum takes no more room than it does."""
    if not isinstance(right, Tensor) or left.shape != right.shape or type(left) is type(right):
        raise UnsupportedError("add takes a QTensor only with a plain tensor of its shape; call .dequantize() first")
    return torch.add(values_of(left), values_of(right), alpha=alpha)


@handles(Tensor.numpy)
def _numpy(q: QTensor, *, force: bool = False) -> object:
    """accelerate.disk_offload writes weights through this, and through the view below."""
    return q.dequantize().numpy(force=force)


@handles(aten.view.dtype)
def _view_as_bits(q: QTensor, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(q.is_inference()):
        return q.dequantize().contiguous().view(dtype)
