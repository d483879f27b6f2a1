"""A linear layer's three matmuls on narrow operands, cast afresh from a trainable weight at every call."""

import functools
import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import assume_constant_result, unsafe_view
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.fnuz import fnuz_twin
from narrowcast.formats.parts import CANONICAL
from narrowcast.formats.scale_rules import MIN_FP8_SCALE
from narrowcast.kernels.contract.specs.prologue import Gather
from narrowcast.ops import nvfp4_training
from narrowcast.ops.linear import grouped_linear, linear
from narrowcast.ops.quantize import GATHER_QUANTIZE_BOTH, quantize, quantize_both
from narrowcast.ops.weight_gradient import narrow_weight_gradient
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor


class TrainingFormats(NamedTuple):
    inputs: str
    weights: str
    gradients: str


# With more than one scale a tensor, gradients have no need of e5m2's range.
RECIPES = {
    "fp8_hybrid": TrainingFormats("fp8_e4m3:tensor", "fp8_e4m3:tensor", "fp8_e5m2:tensor"),
    "fp8_row": TrainingFormats("fp8_e4m3:row", "fp8_e4m3:row", "fp8_e4m3:row"),
    "fp8_block": TrainingFormats("fp8_e4m3:1x128", "fp8_e4m3:128x128", "fp8_e4m3:1x128"),
    "mxfp8": TrainingFormats("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": TrainingFormats("nvfp4", "nvfp4", "nvfp4"),
}

# Codes, scales and the global scale. Plain tensors, unlike a QTensor, suit every saved-tensor hook.
Cast = tuple[Tensor | None, ...]
_UNWANTED: Cast = (None, None, None)


class Groups(NamedTuple):
    """The rows of a grouped matmul. GROUP_MULTIPLE divides their number, and each group's.

    Its input or its output may have a row for each token instead. The casts then gather the rows as they read them,
    which saves writing a copy of each token for each of its experts.
    """

    offsets: Tensor
    tokens: Tensor | None = None  # each row's; past the last token for a row of zeros
    slots: Tensor | None = None  # [tokens, top k]: each token's rows
    by_token: Literal["input", "output"] | None = None  # a token's output is the sum of its rows


@assume_constant_result
def format_on(device: torch.device, format: str) -> str:
    """`format`, or its FNUZ twin where that is what the chip multiplies."""
    twin = fnuz_twin(FORMATS[format])
    return twin.name if twin is not None and target_of(device).fp8 == "fnuz" else format


def training_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str, fast_accumulation: bool, groups: Groups | None = None
) -> Tensor:
    """F.linear by a recipe. Rounding passes gradients through. With `groups` it is a `grouped_linear` with no bias."""
    if x.shape[-1:] != weight.shape[-1:]:
        raise ArgumentError(f"x must be [..., {weight.shape[-1]}] for this layer, but is {tuple(x.shape)}")
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    trains = torch.is_grad_enabled()
    wanted = (trains and x.requires_grad, trains and weight.requires_grad)
    grouping = (None,) * len(Groups._fields) if groups is None else groups
    out: Tensor = _NarrowMatmuls.apply(rows, weight, bias, recipe, fast_accumulation, *wanted, *grouping)
    # As in F.linear, the result must not count as a view: FSDP's hooks on a view are lost to in-place ops.
    shape = (*x.shape[:-1], weight.shape[-2]) if groups is None else out.shape
    return unsafe_view(out, shape)  # type: ignore[no-any-return]


class _NarrowMatmuls(torch.autograd.Function):
    """Each matmul wants its operands blocked along its own sum, so every tensor is cast by rows and by columns.

    Only the column casts of x and the weight are saved.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: str,
        fast: bool,
        for_x: bool,
        for_weight: bool,
        offsets: Tensor | None,
        tokens: Tensor | None,
        slots: Tensor | None,
        by_token: str | None,
    ) -> Tensor:
        ctx.inputs, ctx.weights, ctx.gradients = (format_on(x.device, each) for each in RECIPES[recipe])
        ctx.for_x, ctx.for_weight, ctx.weight_dtype, ctx.by_token = for_x, for_weight, weight.dtype, by_token
        x_rows, x_columns = _cast_input(x, tokens if by_token == "input" else None, ctx.inputs, for_weight)
        weight_rows, weight_columns = _cast_weight(weight, ctx.weights, for_x)
        ctx.save_for_backward(offsets, tokens, slots, *x_columns, *weight_columns)
        left = _operand(x_rows, ctx.inputs, x.shape[1], x.dtype)
        right = _operand(weight_rows, ctx.weights, x.shape[1], x.dtype)
        if offsets is None:
            return linear(left, right, bias, fast_accumulation=fast)
        out = grouped_linear(left, right, offsets, fast_accumulation=fast)
        return summed_rows(out, slots) if slots is not None and by_token == "output" else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offsets, tokens, slots, *saved = ctx.saved_tensors
        (rows, outputs), dtype, index = grad.shape, grad.dtype, tokens if ctx.by_token == "output" else None
        grad_rows, grad_columns = _cast_gradient(grad, index, ctx.gradients, ctx.for_x, ctx.for_weight)
        grad_x = grad_weight = grad_bias = None
        if ctx.for_x:
            left = _operand(grad_rows, ctx.gradients, outputs, dtype)
            right = _operand(tuple(saved[3:]), ctx.weights, outputs, dtype)
            grad_x = linear(left, right) if offsets is None else grouped_linear(left, right, offsets)
            grad_x = summed_rows(grad_x, slots) if ctx.by_token == "input" else grad_x
        if ctx.for_weight and offsets is not None:
            operands = (*grad_columns, ctx.gradients, *saved[:3], ctx.inputs)
            grad_weight = narrow_weight_gradient(*operands, offsets, ctx.weight_dtype)
        elif ctx.for_weight:
            if ctx.inputs == "nvfp4":  # the rotation has padded them
                rows = 2 * saved[0].shape[-1]
            left = _operand(grad_columns, ctx.gradients, rows, dtype)
            right = _operand(tuple(saved[:3]), ctx.inputs, rows, dtype)
            grad_weight = linear(left, right, out_dtype=ctx.weight_dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0, dtype=torch.float32)
        return grad_x, grad_weight, grad_bias, *(None,) * 8


def summed_rows(rows: Tensor, slots: Tensor) -> Tensor:
    """For each row of `slots`, the sum of the rows that it names."""
    if torch.compiler.is_compiling():  # Inductor's reduction takes four times as long as this elementwise sum
        total = functools.reduce(torch.add, [rows[each].float() for each in slots.unbind(1)])
        return total.to(rows.dtype, copy=True)  # torch 2.11 gives no gradient to an output that is an earlier result
    return rows.index_select(0, slots.flatten()).view(*slots.shape, rows.shape[1]).sum(1, dtype=rows.dtype)


def _cast_input(x: Tensor, index: Tensor | None, format: str, by_columns: bool) -> tuple[Cast, Cast]:
    if format != "nvfp4":
        return _cast(x, index, format, True, by_columns)
    x = _gathered(x, index)
    columns = _parts(quantize(nvfp4_training.rotated_columns(x), format)) if by_columns else _UNWANTED
    return _parts(quantize(x, format)), columns


def _cast_weight(weight: Tensor, format: str, by_columns: bool) -> tuple[Cast, Cast]:
    if format != "nvfp4":
        return _cast(weight, None, format, True, by_columns)
    return nvfp4_training.in_square_blocks(weight), nvfp4_training.in_square_blocks(
        weight.mT
    ) if by_columns else _UNWANTED


def _cast_gradient(
    grad: Tensor, index: Tensor | None, format: str, by_rows: bool, by_columns: bool
) -> tuple[Cast, Cast]:
    if format != "nvfp4":
        return _cast(grad, index, format, by_rows, by_columns)
    grad = _gathered(grad, index)
    rows = nvfp4_training.stochastically(grad) if by_rows else _UNWANTED
    return rows, nvfp4_training.stochastically(nvfp4_training.rotated_columns(grad)) if by_columns else _UNWANTED


def _cast(x: Tensor, index: Tensor | None, format: str, by_rows: bool, by_columns: bool) -> tuple[Cast, Cast]:
    """The casts of `x` and of `x.mT`, after gathering x's rows if there is an index. That names each of them."""
    if not (by_rows or by_columns):
        return _UNWANTED, _UNWANTED
    scale = _tensor_scale(x, format) if FORMATS[format].reach == "tensor" and _measures_apart(x, index) else None
    if by_rows and by_columns and index is not None:
        codes, scales, column_codes, column_scales = GATHER_QUANTIZE_BOTH(x.detach(), index, format, scale, None, False)
        return (codes, scales, None), (column_codes, column_scales, None)
    if by_rows and by_columns:
        rows, columns = quantize_both(x, format, scale)
        return _parts(rows), _parts(columns)
    only = _parts(quantize(_gathered(x, index), format, -1 if by_rows else -2, scale))
    return (only, _UNWANTED) if by_rows else (_UNWANTED, only)


def _gathered(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else Gather(index).applied(x)


def _parts(cast: QTensor) -> Cast:
    return cast._codes, cast._scales, cast._global_scale


def _operand(cast: Cast, format: str, width: int, dtype: torch.dtype) -> QTensor:
    codes, scales, global_scale = cast
    assert codes is not None and scales is not None
    return QTensor(codes, scales, global_scale, format, CANONICAL, -1, (*codes.shape[:-1], width), dtype)


def _measures_apart(x: Tensor, index: Tensor | None) -> bool:
    """Whether torch finds the scale sooner than our cast: in the kernel that writes x, or before rows are repeated."""
    return (index is not None or (torch.compiler.is_compiling() and x.ndim == 2)) and x.is_cuda and x.numel() > 0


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


@assume_constant_result
def _limits(format: str) -> tuple[float, float]:
    """With dynamic=True, Dynamo would make these floats symbolic, and then fail to use them in both passes."""
    return FORMATS[format].element.max, MIN_FP8_SCALE
