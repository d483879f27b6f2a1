"""The block Hadamard transform, for inputs that are not quantized after it."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from narrowcast.formats.hadamard import check_size
from narrowcast.kernels.contract.calls import aligned
from narrowcast.kernels.contract.specs.hadamard import HadamardCall
from narrowcast.ops.library import register
from narrowcast.runtime import dispatch
from narrowcast.tensor import check_plain_dtype


def hadamard(x: Tensor, size: int) -> Tensor:
    """Each `size` values of the last dimension times Sylvester's matrix over its root. It is its own inverse."""
    check_plain_dtype("x", x.dtype)
    check_size(size, x.shape[-1])
    rotate = _Differentiable.apply if torch.is_grad_enabled() and x.requires_grad else _hadamard
    rotated: Tensor = rotate(x, size)
    return rotated


class _Context(FunctionCtx):
    size: int


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, size: int) -> Tensor:
        ctx.size = size
        return hadamard(x, size)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None]:
        return hadamard(gradient, ctx.size), None  # the matrix is symmetric


def _run(x: Tensor, size: int) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        dispatch.run(HadamardCall(aligned(x).view(-1, size), out.view(-1, size)))
    return out


_hadamard = register("hadamard", _run, lambda x, size: x.new_empty(x.shape), "(Tensor x, int size) -> Tensor")
