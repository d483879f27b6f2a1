"""What the dialects' readers share: take tensors out of a file, check them, and put QTensors in their place."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Recipe, Settings
from narrowcast.errors import ArgumentError, ArgumentTypeError, CheckpointError
from narrowcast.formats.catalog import FORMATS, Format, ceil_div
from narrowcast.formats.elements import E8M0_NAN, decode_e8m0
from narrowcast.printable import warn
from narrowcast.tensor import QTensor

BOUND = "activation_scale_ub"  # FBGEMM's setting. We keep it in any dialect, as one number or as one a layer.
_E4M3_NAN = 0x7F  # every larger byte is negative
# A setting so named changes what a layer computes, so that the weights alone would give a wrong model.
_CHANGES_THE_LAYER = re.compile("rot(at|$|_)|hadamard|transform(?!ers)|spars|permut|lora|svd|zero_?point|prescale")


def table(value: object, what: str) -> Settings:
    if not isinstance(value, dict):
        raise CheckpointError(f"the quantization settings do not describe {what}: found {value!r:.80}")
    return value


def listed(value: object) -> list[Any]:
    """A setting that may be a list, one item or nothing."""
    return value if isinstance(value, list) else [value] if value else []


def word(value: object) -> str:
    """A setting as a name, in any letter case."""
    return str(value).lower()


def check_settings(settings: Settings, known: Collection[str]) -> None:
    """Name every setting that is in use and that the reader does not know."""
    unknown = [key for key, value in settings.items() if value and key not in known]
    if refused := [key for key in unknown if _CHANGES_THE_LAYER.search(key.lower())]:
        raise CheckpointError(f"the quantization settings have {refused[0]}, which is not supported")
    if unknown:
        warn(f"unknown quantization settings are not applied or kept: {unknown!r:.200}")


def layer_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def beside(weight: str, part: str) -> str:
    """The name of a weight's companion: a.input_scale for a.weight, and a.down_proj_input_scale for a.down_proj."""
    return weight.removesuffix("weight") + part if f".{weight}".endswith(".weight") else f"{weight}_{part}"


def spelling(tensors: dict[str, Tensor], *names: str) -> str:
    """The first of these names that the file has, or else the first, for an error to mention."""
    return next((name for name in names if name in tensors), names[0])


def narrow_weights(tensors: dict[str, Tensor], *scale_suffixes: str) -> list[str]:
    """Weights held in bytes. Ignore lists are not consulted: they match differently in every tool.

    One that is not called `weight`, as a stack of experts, is known by its scale.
    """
    return [
        name
        for name, tensor in tensors.items()
        if tensor.dtype.itemsize == 1
        and (name.endswith(".weight") or any(name + suffix in tensors for suffix in scale_suffixes))
    ]


def is_left_in_block_fp8(tensors: dict[str, Tensor], name: str, format: str | None = None) -> bool:
    """Whether a weight still has DeepSeek's spelling, in a file that gives it `format`, or none.

    Tools that requantize part of such a model copy the rest as it is, and their settings pass over it.
    """
    if beside(name, "weight_scale") in tensors or f"{name}_scale" in tensors:
        return False
    if (inverse := tensors.get(f"{name}_scale_inv")) is None:
        return beside(name, "scale") in tensors
    return not (format and "fp8" in format and (FORMATS[format].reach == "block" or inverse.ndim < 2))


def take(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"{name} is missing")
    return tensors.pop(name)


def take_number(tensors: dict[str, Tensor], name: str, weight: Tensor) -> Tensor:
    """One float, or for a stack one an expert."""
    number, shape = take(tensors, name), weight.shape[:1] if weight.ndim == 3 else torch.Size()
    if number.numel() not in (1, shape.numel()) or not number.is_floating_point():
        raise CheckpointError(f"{name} must be one float, but is {number.dtype} of shape {tuple(number.shape)}")
    return number.float().reshape(shape if number.numel() > 1 else ()).expand(shape).contiguous()


def multiplier(number: Tensor, name: str) -> Tensor:
    if not number.is_meta and not ((number > 0) & number.isfinite()).all():
        raise CheckpointError(f"{name} must be positive and finite, but is {number.squeeze().tolist()!s:.80}")
    return number


def take_weight(
    tensors: dict[str, Tensor],
    format_name: str,
    codes_name: str,
    scales_name: str,
    global_name: str | None = None,
    *,
    ranks: tuple[int, ...] | None = (2, 3),
) -> QTensor:
    """`global_name` is used by NVFP4 only. With `ranks` None, the weight may have any number of dimensions."""
    format, codes, scales = FORMATS[format_name], take(tensors, codes_name), take(tensors, scales_name)
    if ranks and codes.ndim not in ranks:
        raise CheckpointError(f"{codes_name} must have {ranks[0]} dimensions, but its shape is {tuple(codes.shape)}")
    if format.element.bits == 8 and codes.dtype != format.element.dtype:
        raise CheckpointError(f"{codes_name} is {codes.dtype}, but the settings say {format_name}")
    global_scale = None
    if format.has_global_scale and global_name:
        global_scale = multiplier(take_number(tensors, global_name, codes), global_name)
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
    if format.reach == "tensor" and len(shape) == 3 and scales.numel() > 1:
        expected = shape[:1]
    is_exponent = format.reach == "block" and scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if not is_exponent and not (scales.is_floating_point() and scales.dtype.itemsize > 1):
        raise CheckpointError(f"{names} do not fit: {format.name} scales cannot be {scales.dtype}")
    same_rank = format.reach == "block" and scales.ndim == len(expected)
    if scales.shape != expected and (same_rank or scales.squeeze().shape != tuple(n for n in expected if n != 1)):
        raise CheckpointError(
            f"{names} do not fit: {format.name} values of shape {shape} need scales of shape {expected}, "
            f"not {tuple(scales.shape)}"
        )
    return (decode_e8m0(scales.view(torch.uint8)) if is_exponent else scales.float()).reshape(expected)


def as_mx_scales(tensors: dict[str, Tensor], codes_name: str, scales_name: str, block_rows: int) -> None:
    """Turn powers of two, of any type and one for every `block_rows` rows, into an e8m0 byte for each row."""
    codes, scales = tensors[codes_name], take(tensors, scales_name)
    if scales.is_floating_point() and scales.dtype.itemsize > 1:
        exponents = scales.to(torch.float8_e8m0fnu)
        if not scales.is_meta and not torch.equal(exponents.float(), scales.float()):
            raise CheckpointError(f"{scales_name} must hold powers of two, as MX scales do")
        scales = exponents
    if block_rows > 1:
        if min(codes.ndim, scales.ndim) < 2 or scales.shape[-2] != ceil_div(codes.shape[-2], block_rows):
            raise CheckpointError(f"{codes_name} and {scales_name} do not fit blocks of {block_rows} rows")
        repeated = scales.view(torch.uint8).repeat_interleave(block_rows, -2)[..., : codes.shape[-2], :]
        scales = repeated.contiguous().view(scales.dtype)
    tensors[scales_name] = scales


def check_scales(scales: Tensor, format: Format, name: str) -> None:
    if format.reach == "tensor":
        multiplier(scales, name)
    elif format.scale_type == "float32":
        if not ((scales >= 0) & scales.isfinite()).all():
            raise CheckpointError(f"{name} holds a NaN, an infinite or a negative scale")
    elif scales.view(torch.uint8).max() >= (E8M0_NAN if format.scale_type == "e8m0" else _E4M3_NAN):
        raise CheckpointError(f"{name} holds a NaN" + (" or a negative scale" if format.has_global_scale else ""))


def take_recipe(contents: Contents, weight: str, format: str | None, scale_name: str | None) -> None:
    """Note how a layer quantizes its input. `scale_name` is None for dynamic scales."""
    if format is None:
        return
    scale = None
    if scale_name is not None:
        scale = take_number(contents.tensors, scale_name, contents.tensors[weight])
        if not scale.is_meta and len(multiplier(scale[scale != 0], scale_name)) < scale.numel():
            warn(f"{scale_name} was never calibrated, so that layer computes its own")
    contents.recipes[weight] = Recipe(format, scale)


def take_bounds(contents: Contents, bounds: object) -> None:
    """A bound that a layer has of its own stays."""
    for name, recipe in contents.recipes.items():
        if recipe.bound is None:
            set_bound(contents, name, bounds.get(layer_of(name)) if isinstance(bounds, dict) else bounds)


def set_bound(contents: Contents, weight: str, bound: object) -> None:
    if bound is not None:
        if not isinstance(bound, int | float) or not 0 < bound < 1e38:
            raise CheckpointError(f"the bound on the input of {weight} must be positive and finite, not {bound!r:.40}")
        contents.recipes[weight] = contents.recipes[weight]._replace(bound=float(bound))


def drop(tensors: dict[str, Tensor], names: Iterable[str], reason: str) -> None:
    if dropped := [name for name in names if tensors.pop(name, None) is not None]:
        warn(f"{dropped[0]} and its like ({len(dropped)} in all) are dropped: {reason}")


def drop_input_scales(contents: Contents, part: str) -> None:
    """They remain in a file whose config was edited from quantized inputs to weights only."""
    unused = (name for name in contents.packed if name not in contents.recipes or contents.recipes[name].scale is None)
    drop(contents.tensors, [beside(name, part) for name in unused], "the settings give those layers no static scale")


def take_kv_scales(contents: Contents, pattern: str, cache_format: object = None) -> None:
    """`pattern` matches the end of a name, and captures k, v, kv, q or prob. Only an FP8 cache's scales are kept."""
    found = {name: match for name in contents.tensors if (match := re.search(rf"\.{pattern}$", name))}
    for name in found:
        multiplier(contents.tensors[name].float(), name)
    if cache_format and word(cache_format) not in ("fp8", "8"):
        drop(contents.tensors, found, f"the KV cache's format, {cache_format!r}, is not FP8")
        return
    for name, match in found.items():
        scale = contents.tensors.pop(name).squeeze()
        for part in "kv" if match[1] == "kv" else [match[1]]:
            contents.kv_scales[f"{name[: match.start()]}.{part}_scale"] = scale
