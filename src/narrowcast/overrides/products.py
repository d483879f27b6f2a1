"""torch's matrix products with a QTensor, which run our kernels wherever its blocks lie along the sum."""

from typing import cast

import torch
from torch import Tensor

from narrowcast.ops.linear import grouped_linear, linear
from narrowcast.ops.linear_autograd import input_gradient
from narrowcast.overrides.reading import values_of
from narrowcast.tensor import QTensor, handles

aten = torch.ops.aten


@handles(torch.nn.functional.linear, aten.linear.default)
def _linear(input: Tensor, weight: QTensor, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul.default, aten.mm.default, aten.bmm.default)
def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if _runs_along(other, -2) and (other.ndim == 2 or _are_stacks(input, other)):
        return _product(input, other.transpose(-1, -2))
    if _runs_along(input, -1) and not isinstance(other, QTensor) and (input.ndim == 2 or _are_stacks(input, other)):
        return _product(other, input) if other.ndim == 1 else _product(other.mT, input).mT.contiguous()
    # Blocks across the sum, as in autograd's backward of the cases above.
    if _runs_along(other, -1) and _is_plain_cpu_product(input, other):
        return input_gradient(input, cast(QTensor, other), None)
    return torch.matmul(values_of(input), values_of(other))


def _runs_along(tensor: Tensor, dim: int) -> bool:
    return isinstance(tensor, QTensor) and tensor._block_dim == dim


def _is_plain_cpu_product(x: Tensor, w: Tensor) -> bool:
    is_alike = (x.shape[-1:], x.dtype, x.device) == (w.shape[:-1], w.dtype, w.device)
    return type(x) is Tensor and x.is_cpu and is_alike and not torch.is_autocast_enabled("cpu")


def _are_stacks(left: Tensor, right: Tensor) -> bool:
    is_one_packed = isinstance(left, QTensor) != isinstance(right, QTensor)
    return is_one_packed and left.ndim == right.ndim == 3 and len(left) == len(right)


def _product(x: Tensor, w: Tensor) -> Tensor:
    """x @ w.mT, for one matrix or for as many as x has."""
    if w.ndim == 2:
        return linear(x, cast(QTensor, w))
    count, rows, _ = x.shape
    offsets = torch.arange(1, count + 1, dtype=torch.int32, device=x.device) * rows
    return grouped_linear(x.flatten(0, 1), cast(QTensor, w), offsets).view(count, rows, w.shape[1])


@handles(aten.addmm.default)
def _addmm(bias: Tensor, x: Tensor, w: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _runs_along(w, -2) and bias.shape == w.shape[1:] and beta == alpha == 1:
        return linear(x, cast(QTensor, w.t()), bias)
    product = _matmul(x, w) * alpha
    return product if beta == 0 else product + bias * beta
