"""Check tensors that come from outside before they become Parts. Nothing here waits for a GPU."""

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import Format
from narrowcast.formats.parts import Parts, aligned_shape

_FLOAT32 = torch.finfo(torch.float32)


def checked_parts(
    format: Format, codes: Tensor, scales: Tensor, global_scale: Tensor | float | None, shape: tuple[int, ...] | None
) -> Parts:
    codes = _stored_as(torch.uint8, codes, "codes", format, format.element.dtype)
    scales = _stored_as(format.stored_scale_dtype, scales, "scales", format, format.scale_dtype)
    if codes.ndim < format.min_rank:
        raise ArgumentError(f"{format.name} codes need at least {format.min_rank} dimensions, not {codes.ndim}")
    if shape is None:
        shape = (*codes.shape[:-1], codes.shape[-1] * 8 // format.element.bits)
    _check_shape("codes", codes, format.codes_shape(shape), format, shape)
    if format.reach == "block":
        _check_shape("scales", scales, format.scales_shape(shape), format, shape)
    else:
        _check_row_scale("scales", scales, shape)
    if scales.device != codes.device:
        raise ArgumentError(f"codes are on {codes.device}, but scales are on {scales.device}")
    if not format.has_global_scale:
        if global_scale is not None:
            raise ArgumentError(f"{format.name} has no global scale")
        return Parts(format, shape, codes, scales)
    given = 1.0 if global_scale is None else global_scale
    return Parts(format, shape, codes, scales, checked_row_scale("global_scale", given, shape, codes.device))


def checked_row_scale(name: str, scale: Tensor | float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A number, or one value a tensor, an expert or a row, as a float32 tensor."""
    if isinstance(scale, int | float):
        if not _FLOAT32.tiny <= scale <= _FLOAT32.max:
            raise ArgumentError(f"{name} must be a positive, finite float32, not {scale}")
        return torch.full((), scale, dtype=torch.float32, device=device)
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        raise ArgumentTypeError(f"{name} must be a number or a floating-point tensor")
    if scale.device != device:
        raise ArgumentError(f"{name} is on {scale.device}, but the values are on {device}")
    _check_row_scale(name, scale, shape)
    return (scale.detach() if scale.requires_grad else scale).float()


def _stored_as(stored: torch.dtype, part: Tensor, name: str, format: Format, own: torch.dtype | None) -> Tensor:
    if not isinstance(part, Tensor):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(part).__name__}")
    allowed = dict.fromkeys([own or stored, stored])
    if part.dtype not in allowed:
        raise ArgumentTypeError(f"{format.name} {name} must be {' or '.join(map(str, allowed))}, not {part.dtype}")
    part = part.detach() if part.requires_grad else part
    return part if part.dtype == stored else part.view(stored)


def _check_shape(name: str, part: Tensor, expected: tuple[int, ...], format: Format, shape: tuple[int, ...]) -> None:
    if tuple(part.shape) != expected:
        raise ArgumentError(
            f"{format.name} values of shape {shape} need {name} of shape {expected}, not {tuple(part.shape)}"
        )


def _check_row_scale(name: str, scale: Tensor, shape: tuple[int, ...]) -> None:
    aligned, rows = aligned_shape(scale, len(shape)), (*shape[:-1], 1)
    if len(aligned) != len(rows) or any(size not in (1, full) for size, full in zip(aligned, rows, strict=True)):
        raise ArgumentError(
            f"{name} has shape {tuple(scale.shape)}; values of shape {shape} take one a tensor, an expert or a row"
        )
