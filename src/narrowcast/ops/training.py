"""A linear layer's three matmuls on narrow operands, cast afresh from a trainable weight at every call."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import unsafe_view
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.fnuz import fnuz_twin
from narrowcast.formats.parts import CANONICAL
from narrowcast.formats.scale_rules import MIN_FP8_SCALE
from narrowcast.ops.linear import linear
from narrowcast.ops.quantize import quantize, quantize_both
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor


class TrainingFormats(NamedTuple):
    operands: str  # the format of inputs and weights
    gradients: str


RECIPES = {
    "fp8_hybrid": TrainingFormats("fp8_e4m3:tensor", "fp8_e5m2:tensor"),
    # A scale for every 32 values leaves gradients no need of e5m2's range.
    "mxfp8": TrainingFormats("mxfp8", "mxfp8"),
}


@torch.compiler.assume_constant_result
def format_on(device: torch.device, format: str) -> str:
    """`format`, or its FNUZ twin where that is what the chip multiplies."""
    twin = fnuz_twin(FORMATS[format])
    return twin.name if twin is not None and target_of(device).fp8 == "fnuz" else format


def training_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, fast_accumulation: bool) -> Tensor:
    """F.linear by a recipe. Rounding passes gradients straight through."""
    if x.shape[-1:] != weight.shape[1:]:
        raise ArgumentError(f"x must be [..., {weight.shape[1]}] for this layer, but is {tuple(x.shape)}")
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    trains = torch.is_grad_enabled()
    wanted = (trains and x.requires_grad, trains and weight.requires_grad)
    out: Tensor = _NarrowMatmuls.apply(rows, weight, bias, recipe, fast_accumulation, *wanted)
    # As in F.linear, the result must not count as a view: FSDP's hooks on a view are lost to in-place ops.
    return unsafe_view(out, (*x.shape[:-1], weight.shape[0]))  # type: ignore[no-any-return]


class _NarrowMatmuls(torch.autograd.Function):
    """Each matmul wants its operands blocked along its own sum, so every tensor is cast by rows and by columns.

    Only the column casts of x and the weight are saved: one byte an element.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, fast: bool, for_x: bool, for_weight: bool
    ) -> Tensor:
        ctx.operands = format_on(x.device, RECIPES[recipe].operands)
        ctx.gradients = format_on(x.device, RECIPES[recipe].gradients)
        ctx.for_x, ctx.for_weight, ctx.weight_dtype = for_x, for_weight, weight.dtype
        x_rows, x_columns = _cast(x, ctx.operands, True, for_weight)
        weight_rows, weight_columns = _cast(weight, ctx.operands, True, for_x)
        ctx.save_for_backward(*x_columns, *weight_columns)
        left, right = _operand(x_rows, ctx.operands, x.dtype), _operand(weight_rows, ctx.operands, x.dtype)
        return linear(left, right, bias, fast_accumulation=fast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, dtype = ctx.saved_tensors, grad.dtype
        grad_rows, grad_columns = _cast(grad, ctx.gradients, ctx.for_x, ctx.for_weight)
        grad_x = grad_weight = grad_bias = None
        if ctx.for_x:
            grad_x = linear(_operand(grad_rows, ctx.gradients, dtype), _operand(saved[2:], ctx.operands, dtype))
        if ctx.for_weight:
            operands = (_operand(grad_columns, ctx.gradients, dtype), _operand(saved[:2], ctx.operands, dtype))
            grad_weight = linear(*operands, out_dtype=ctx.weight_dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0, dtype=torch.float32)
        return grad_x, grad_weight, grad_bias, None, None, None, None


# Codes and scales. Plain tensors, unlike a QTensor, suit every saved-tensor hook.
Cast = tuple[Any, Any]


def _cast(x: Tensor, format: str, by_rows: bool, by_columns: bool) -> tuple[Cast, Cast]:
    """The casts of `x` and of `x.T`, each as (None, None) if it is not wanted."""
    scale = _tensor_scale(x, format) if FORMATS[format].reach == "tensor" and _measures_in_graph(x) else None
    if by_rows and by_columns:
        rows, columns = quantize_both(x, format, scale)
        return (rows._codes, rows._scales), (columns._codes, columns._scales)
    if not (by_rows or by_columns):
        return (None, None), (None, None)
    only = quantize(x, format, -1 if by_rows else -2, scale)
    return ((only._codes, only._scales), (None, None)) if by_rows else ((None, None), (only._codes, only._scales))


def _operand(cast: Cast, format: str, dtype: torch.dtype) -> QTensor:
    codes, scales = cast
    return QTensor(codes, scales, None, format, CANONICAL, -1, tuple(codes.shape), dtype)


def _measures_in_graph(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cuda and x.numel() > 0


def _tensor_scale(x: Tensor, format: str) -> Tensor:
    """The scale that `quantize` would find, in ops that Inductor fuses into the kernel that writes `x`.

    That saves one read of `x`. The cast itself stays ours, so no Inductor kernel meets a float8 pointer.
    """
    # Rows first: Inductor splits a reduction over everything, and then often cannot fuse it.
    amax = x.abs().amax(-1).amax()
    # Its float32 division is approximate; in float64, the quotient rounds to the exact one.
    limits: tuple[float, float] = _limits(format)
    largest, least_scale = limits
    return (amax.double() / largest).float().clamp(min=least_scale)


@torch.compiler.assume_constant_result
def _limits(format: str) -> tuple[float, float]:
    """With dynamic=True, Dynamo would make these floats symbolic, and then fail to use them in both passes."""
    return FORMATS[format].element.max, MIN_FP8_SCALE
