"""What the dialects' readers share: take tensors out of a file, check them, and put QTensors in their place."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.errors import ArgumentError, ArgumentTypeError, CheckpointError
from narrowcast.formats.catalog import FORMATS, Format
from narrowcast.formats.elements import E8M0_NAN, decode_e8m0
from narrowcast.tensor import QTensor

_E4M3_NAN = 0x7F  # every larger byte is negative


def table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise CheckpointError(f"the quantization settings do not describe {what}: found {value!r:.80}")
    return value


def word(value: Any) -> str:
    """A setting as a name, in any letter case."""
    return str(value).lower()


def narrow_layers(tensors: dict[str, Tensor]) -> list[str]:
    """Layers whose weight is held in bytes. Ignore lists are not consulted: they match differently in every tool."""
    return [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.element_size() == 1
    ]


def take(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"{name} is missing")
    return tensors.pop(name)


def take_number(tensors: dict[str, Tensor], name: str) -> Tensor:
    number = take(tensors, name)
    if number.numel() != 1 or not number.is_floating_point():
        raise CheckpointError(f"{name} must be one float, but is {number.dtype} of shape {tuple(number.shape)}")
    return number.float().reshape(())


def multiplier(number: Tensor, name: str, is_divisor: bool = False) -> Tensor:
    scale = number.reciprocal() if is_divisor else number
    if not scale.is_meta and not ((scale > 0) & scale.isfinite()).all():
        raise CheckpointError(f"{name} must be positive and finite, but is {number.squeeze().tolist()}")
    return scale


def take_weight(
    tensors: dict[str, Tensor],
    format_name: str,
    codes_name: str,
    scales_name: str,
    global_name: str | None = None,
    *,
    is_divisor: bool = False,
    rank: int | None = 2,
) -> QTensor:
    """`global_name` is used by NVFP4 only. With `rank` None, the weight may have any number of dimensions."""
    format, codes, scales = FORMATS[format_name], take(tensors, codes_name), take(tensors, scales_name)
    if rank not in (None, codes.ndim):
        raise CheckpointError(f"{codes_name} must have {rank} dimensions, but its shape is {tuple(codes.shape)}")
    if format.element.bits == 8 and codes.dtype != format.element.dtype:
        raise CheckpointError(f"{codes_name} is {codes.dtype}, but the settings say {format_name}")
    global_scale = None
    if format.has_global_scale and global_name:
        global_scale = multiplier(take_number(tensors, global_name), global_name, is_divisor)
    if format.scale_type == "float32":
        scales = _float_scales(scales, format, tuple(codes.shape), f"{codes_name} and {scales_name}")
    try:
        weight = QTensor.from_parts(format_name, codes, scales, global_scale)
    except (ArgumentError, ArgumentTypeError) as error:
        raise CheckpointError(f"{codes_name} and {scales_name} do not fit: {error}") from error
    if scales.numel() and not scales.is_meta:
        check_scales(scales, format, scales_name)
    return weight


def _float_scales(scales: Tensor, format: Format, shape: tuple[int, ...], names: str) -> Tensor:
    """Dialects differ in the type of FP8 scales, and in their dimensions of size one."""
    expected = format.scales_shape(shape)
    is_exponent = format.reach == "block" and scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if not is_exponent and not (scales.is_floating_point() and scales.element_size() > 1):
        raise CheckpointError(f"{names} do not fit: {format.name} scales cannot be {scales.dtype}")
    same_rank = format.reach == "block" and scales.ndim == len(expected)
    if scales.shape != expected and (same_rank or scales.squeeze().shape != tuple(n for n in expected if n != 1)):
        raise CheckpointError(
            f"{names} do not fit: {format.name} values of shape {shape} need scales of shape {expected}, "
            f"not {tuple(scales.shape)}"
        )
    return (decode_e8m0(scales.view(torch.uint8)) if is_exponent else scales.float()).reshape(expected)


def check_scales(scales: Tensor, format: Format, name: str) -> None:
    if format.reach == "tensor":
        multiplier(scales, name)
    elif format.scale_type == "float32":
        if not ((scales >= 0) & scales.isfinite()).all():
            raise CheckpointError(f"{name} holds a NaN, an infinite or a negative scale")
    elif scales.view(torch.uint8).max() >= (E8M0_NAN if format.scale_type == "e8m0" else _E4M3_NAN):
        raise CheckpointError(f"{name} holds a NaN" + (" or a negative scale" if format.has_global_scale else ""))


def take_recipe(
    contents: Contents, layer: str, format: str | None, scale_name: str | None, *, is_divisor: bool = False
) -> None:
    """Note how a layer quantizes its input. `scale_name` is None for dynamic scales."""
    if format is None:
        return
    scale = None
    if scale_name is not None:
        scale = take_number(contents.tensors, scale_name)
        if scale.is_meta or scale != 0:
            scale = multiplier(scale, scale_name, is_divisor)
        else:
            warnings.warn(f"{scale_name} was never calibrated, so that layer computes its own", stacklevel=2)
    contents.recipes[f"{layer}.weight"] = Recipe(format, scale)


def take_kv_scales(contents: Contents, pattern: str, cache_format: Any = None) -> None:
    """`pattern` matches the end of a name, and captures k, v or kv. Only an FP8 cache's scales are kept."""
    is_fp8 = not cache_format or word(cache_format) in ("fp8", "8")
    for name in list(contents.tensors):
        if found := re.search(rf"\.{pattern}$", name):
            scale = contents.tensors.pop(name).squeeze()
            multiplier(scale.float(), name)
            for part in found[1] if is_fp8 else "":
                contents.kv_scales[f"{name[: found.start()]}.{part}_scale"] = scale
    if not is_fp8:
        warnings.warn(f"the KV cache's format, {cache_format!r}, is not FP8: its scales are dropped", stacklevel=2)
