"""narrowcast.linear"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.kernels import dispatch
from narrowcast.kernels.calls import LinearCall
from narrowcast.ops.library import register
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor, canonical_parts, check_plain_dtype


def linear(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None = None,
    activations: str | None = None,
    *,
    activation_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x @ w.T + bias: the product of the dequantized operands, summed in float32.

    `x` is a plain tensor or a QTensor [..., K]; `w` is a QTensor [N, K]. With `activations`, x is
    first quantized to that format, with `activation_scale` as its static or global scale.
    """
    _validate(x, w, bias)
    if activations is None and activation_scale is not None:
        raise ArgumentError("activation_scale needs `activations`, the format it belongs to")
    if activations is not None and isinstance(x, QTensor):
        raise ArgumentError(f"x is already {x.format}, so `activations` does not apply")
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
    dtype = out_dtype or x.dtype
    check_plain_dtype("out_dtype", dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _ThroughFrozenWeight.apply(x, w, bias, activations, activation_scale, dtype)  # type: ignore[no-any-return]
    return _forward(x, w, bias, activations, activation_scale, dtype)


def _validate(x: Tensor, w: QTensor, bias: Tensor | None) -> None:
    if not isinstance(w, QTensor):
        raise ArgumentTypeError(f"w must be a QTensor, not {type(w).__name__}; see narrowcast.quantize")
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"x must be a tensor, not {type(x).__name__}")
    check_plain_dtype("x", x.dtype)
    x_shape, w_shape, device = x.shape, w.shape, w.device
    if len(w_shape) != 2 or not x_shape or x_shape[-1] != w_shape[1]:
        raise ArgumentError(f"x must be [..., K] and w [N, K], but x is {tuple(x_shape)} and w is {tuple(w_shape)}")
    x_dim = x._block_dim if isinstance(x, QTensor) else -1
    if x_dim != -1 or w._block_dim != -1:
        raise ArgumentError(f"blocks must run along K (dim -1), but x has dim {x_dim} and w has dim {w._block_dim}")
    if x.device != device:
        raise ArgumentError(f"x is on {x.device}, but w is on {device}")
    if bias is not None:
        check_plain_dtype("bias", bias.dtype)
        if bias.shape != w_shape[:1]:
            raise ArgumentError(f"bias must have shape ({w_shape[0]},) like w's rows, not {tuple(bias.shape)}")
        if bias.device != device:
            raise ArgumentError(f"bias is on {bias.device}, but w is on {device}")


def _forward(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None,
    activations: str | None,
    scale: Tensor | float | None,
    dtype: torch.dtype,
) -> Tensor:
    if activations is not None:
        x = quantize(x, activations, scale=scale)
    x_parts: tuple[Any, ...] = (x, None, None, None)
    if isinstance(x, QTensor):
        parts = canonical_parts(x)
        x_parts = (parts.codes, parts.scales, parts.global_scale, x._format)
    out: Tensor = _op(*x_parts, w._codes, w._scales, w._global_scale, w._format, w._layout, w.shape, bias, dtype)
    return out


class _ThroughFrozenWeight(torch.autograd.Function):
    """Gradients for x and the bias. Activation rounding passes them straight through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: QTensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(w)
        return _forward(x, w, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (w,) = ctx.saved_tensors
        grad_x = grad @ w.dequantize(grad.dtype) if ctx.needs_input_grad[0] else None
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, None, grad_bias, None, None, None


def _output(x: Tensor, *args: Any) -> Tensor:
    *_, w_shape, _bias, dtype = args
    return x.new_empty((*x.shape[:-1], w_shape[0]), dtype=dtype)


def _run(
    x: Tensor,
    x_scales: Tensor | None,
    x_global_scale: Tensor | None,
    x_format: str | None,
    w_codes: Tensor,
    w_scales: Tensor,
    w_global_scale: Tensor | None,
    w_format: str,
    w_layout: str,
    w_shape: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (n, k), batch = w_shape, x.shape[:-1]
    m = math.prod(batch)
    out = x.new_empty((*batch, n), dtype=dtype)
    if 0 in (m, n, k):
        return out.zero_() if bias is None else out.copy_(bias)
    rows: Tensor | Parts
    if x_format is None or x_scales is None:
        rows = _aligned(x.reshape(m, k))
    else:
        rows = Parts(FORMATS[x_format], (*batch, k), x, x_scales, x_global_scale).as_matrix().map(_aligned)
    weight = Parts(FORMATS[w_format], (n, k), w_codes, w_scales, w_global_scale, w_layout).map(Tensor.contiguous)
    dispatch.run(LinearCall(rows, weight, None if bias is None else bias.contiguous(), out.view(m, n)))
    return out


def _aligned(x: Tensor) -> Tensor:
    """Strides and alignment are part of a Triton binary's identity, so kernels see one kind only."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


_op = register("linear", _run, _output)
