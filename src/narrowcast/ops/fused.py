"""narrowcast.silu_mul_quantize and narrowcast.rms_norm_quantize"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError
from narrowcast.kernels.contract.specs.cast import QuantizeCall, quantize_call
from narrowcast.ops.quantize import as_qtensor, check_plain, checked_settings, register_cast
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


SILU_MUL = register_cast("silu_mul_quantize", "Tensor gate, Tensor up, SymInt[]? shape", _silu_mul_call)
RMS_NORM = register_cast(
    "rms_norm_quantize",
    "Tensor x, Tensor? residual, Tensor weight, float eps, bool rounds_first, SymInt[]? shape",
    _rms_norm_call,
)
