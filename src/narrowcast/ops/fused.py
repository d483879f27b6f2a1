"""narrowcast.silu_mul_quantize and narrowcast.rms_norm_quantize, and the fused casts that only torch.compile uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError
from narrowcast.kernels.contract.specs.cast import QuantizeCall, quantize_call
from narrowcast.kernels.contract.specs.prologue import Gelu, LayerNorm
from narrowcast.ops.quantize import as_qtensor, check_plain, checked_settings, register_cast, register_cast_after
from narrowcast.tensor import QTensor


def silu_mul_quantize(
    x: Tensor,
    format: str,
    scale: Tensor | float | None = None,
    scale_rule: str | None = None,
    *,
    up: Tensor | None = None,
    swizzle: bool = False,
) -> QTensor:
    """`quantize(F.silu(gate) * up)`, without storing the product.

    The gate is the first half of x's last dimension and up the second; or, given `up`, x is the gate.
    """
    check_plain("x", x)
    if up is not None:
        _check_like_x("up", up, x)
        gate = x
    elif x.shape[-1] % 2:
        raise ArgumentError(f"x holds the gate and up side by side, so its last size must be even, not {x.shape[-1]}")
    else:
        half = x.shape[-1] // 2
        gate, up = x[..., :half], x[..., half:]
    settings = checked_settings(gate, format, scale, scale_rule, swizzle)
    return as_qtensor(SILU_MUL(gate.detach(), up.detach(), None, *settings), settings, gate)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    scale_rule: str | None = None,
    *,
    swizzle: bool = False,
) -> QTensor | tuple[QTensor, Tensor]:
    """Quantize the RMS norm of `x`, rounded as transformers' Llama rounds it, without storing it.

    With `residual`, the norm is of `x + residual`, and that sum is returned too.
    """
    check_plain("x", x)
    check_plain("weight", weight)
    if weight.shape != x.shape[-1:] or weight.device != x.device:
        raise ArgumentError(
            f"weight must be ({x.shape[-1]},) on {x.device}, not {tuple(weight.shape)} on {weight.device}"
        )
    if not eps >= 0:
        raise ArgumentError(f"eps must not be negative, but is {eps}")
    if residual is not None:
        _check_like_x("residual", residual, x)
    settings = checked_settings(x, format, scale, scale_rule, swizzle)
    added = None if residual is None else residual.detach()
    tensors = RMS_NORM(x.detach(), added, weight.detach(), eps, True, None, *settings)
    q = as_qtensor(tensors, settings, x, dtype=torch.promote_types(x.dtype, weight.dtype))
    return q if residual is None else (q, tensors[-1])


def _check_like_x(name: str, other: Tensor, x: Tensor) -> None:
    check_plain(name, other)
    if (other.shape, other.dtype, other.device) != (x.shape, x.dtype, x.device):
        raise ArgumentError(
            f"{name} is {tuple(other.shape)} {other.dtype} on {other.device}, "
            f"but x is {tuple(x.shape)} {x.dtype} on {x.device}"
        )


# `shape` stands for a view between the op and its cast, which the torch.compile pass may have met.
def _viewed(x: Tensor, shape: Sequence[int] | None) -> Tensor:
    return x if shape is None else x.reshape(shape)


def _rebatched(x: Tensor, batch: Sequence[int] | None) -> Tensor:
    """Likewise, for a view that keeps the last size. `batch` has the others."""
    return x if batch is None else x.reshape(*batch, x.shape[-1])


def _silu_mul_call(gate: Tensor, up: Tensor, shape: Sequence[int] | None, *settings: Any) -> QuantizeCall:
    return quantize_call("silu_mul_quantize", _viewed(gate, shape), *settings, other=_viewed(up, shape))


def _rms_norm_call(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    rounds_first: bool,
    shape: Sequence[int] | None,
    *settings: Any,
) -> QuantizeCall:
    other = None if residual is None else _viewed(residual, shape)
    fused: dict[str, Any] = {"other": other, "weight": weight, "eps": eps, "rounds_first": rounds_first}
    call = quantize_call("rms_norm_quantize", _viewed(x, shape), *settings, **fused)
    if call.summed is not None and shape is not None:
        call.summed = x.new_empty(x.shape)
    return call


def _gelu_operands(x: Tensor, head: Tensor | None, is_tanh: bool, batch: Sequence[int] | None) -> tuple[Tensor, Gelu]:
    return _rebatched(x, batch), Gelu(is_tanh, None if head is None else _rebatched(head, batch))


def _layer_norm_operands(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    adds_one: bool,
    rounds_each_step: bool,
    batch: Sequence[int] | None,
) -> tuple[Tensor, LayerNorm]:
    weight, bias = (None if each is None else each.reshape(-1, x.shape[-1]) for each in (weight, bias))
    return _rebatched(x, batch), LayerNorm(eps, weight, bias, adds_one, rounds_each_step)


GELU = register_cast_after("gelu_quantize", "Tensor x, Tensor? head, bool is_tanh, SymInt[]? batch", _gelu_operands)
LAYER_NORM = register_cast_after(
    "layer_norm_quantize",
    "Tensor x, Tensor? weight, Tensor? bias, float eps, bool adds_one, bool rounds_each_step, SymInt[]? batch",
    _layer_norm_operands,
)
SILU_MUL = register_cast("silu_mul_quantize", "Tensor gate, Tensor up, SymInt[]? shape", _silu_mul_call)
RMS_NORM = register_cast(
    "rms_norm_quantize",
    "Tensor x, Tensor? residual, Tensor weight, float eps, bool rounds_first, SymInt[]? shape",
    _rms_norm_call,
)
