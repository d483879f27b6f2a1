"""The gradient of a weight that was rounded for its matmul. Rounding passes it straight through."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import aligned
from narrowcast.kernels.contract.specs.weight_gradient import WeightGradientCall
from narrowcast.ops.library import register
from narrowcast.ops.quantize import quantize
from narrowcast.runtime import dispatch

_ALIGNMENT = 8  # elements; torch's grouped matmul takes rows of whole 16 bytes


def with_weight_gradient(
    y: Tensor, x: Tensor, weight: Tensor, offsets: Tensor | None, activations: str | None, scale: Tensor | None
) -> Tensor:
    """`y` is `linear` or `grouped_linear` of `x` and a rounded `weight`. The same values, which train `weight` too."""
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return y
    result: Tensor = _WeightGradient.apply(y, x.detach(), weight, offsets, activations, scale)
    return result


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, offsets: Tensor | None, format: str | None, scale: Tensor | None
    ) -> Tensor:
        is_autocast = torch.is_autocast_enabled(x.device.type)
        ctx.save_for_backward(x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast else x, offsets, scale)
        ctx.format = format
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, offsets, scale = ctx.saved_tensors
        x = x if ctx.format is None else quantize(x, ctx.format, scale=scale).dequantize()
        rows, gradients = x.reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1]).to(x.dtype)
        for_weight = gradients.T @ rows if offsets is None else grouped_weight_gradient(gradients, rows, offsets)
        return gradient, None, for_weight, None, None, None


def _grouped(gradient: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """[E, N, K]: for each group of rows, its gradient [M, N] transposed, times its x [M, K]."""
    if not len(x):
        return _output(gradient, x, offsets).zero_()
    left, right = (
        F.pad(each, (0, -each.shape[1] % _ALIGNMENT)) if each.shape[1] % _ALIGNMENT else each.contiguous()
        for each in (gradient, x)
    )
    sums = F.grouped_mm(left.T, right, offs=offsets)[:, : gradient.shape[1], : x.shape[1]].contiguous()
    is_empty = offsets.diff(prepend=offsets.new_zeros(1)) == 0  # torch does not promise to write those
    return sums.masked_fill_(is_empty[:, None, None], 0)


def _output(gradient: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty(offsets.shape[0], gradient.shape[1], x.shape[1])


grouped_weight_gradient = register("grouped_weight_gradient", _grouped, _output)


def _narrow(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    x_codes: Tensor,
    x_scales: Tensor,
    x_global_scale: Tensor | None,
    x_format: str,
    offsets: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """The same from the casts of both operands' columns, as `WeightGradientCall` takes them."""
    gradient, x = _columns(codes, scales, global_scale, format), _columns(x_codes, x_scales, x_global_scale, x_format)
    out = codes.new_empty((len(offsets), len(codes), len(x_codes)), dtype=dtype)
    if codes.numel() and out.numel():
        dispatch.run(WeightGradientCall(gradient, x, offsets.contiguous(), out))
    else:
        out.zero_()
    return out


def _columns(codes: Tensor, scales: Tensor, global_scale: Tensor | None, name: str) -> Parts:
    format = FORMATS[name]
    return Parts(format, (len(codes), codes.shape[1] * 8 // format.element.bits), codes, scales, global_scale).map(
        aligned
    )


def _narrow_output(codes: Tensor, *args: Any) -> Tensor:
    *_, x_codes, _, _, _, offsets, dtype = args
    return codes.new_empty((offsets.shape[0], codes.shape[0], x_codes.shape[0]), dtype=dtype)


narrow_weight_gradient = register("narrow_weight_gradient", _narrow, _narrow_output)
