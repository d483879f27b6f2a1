"""The compressed-tensors dialect, in its NVFP4 and NVFP4A16 schemes."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.errors import ArgumentError, ArgumentTypeError, CheckpointError
from narrowcast.tensor import QTensor

logger = logging.getLogger("narrowcast")

_NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16, "symmetric": True}
_DEFAULTS = {"type": "int", "num_bits": 8, "group_size": None, "symmetric": True}
_KV_SCALES = ("k_scale", "v_scale")


def read(settings: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    """A layer is quantized if its tensors say so; `targets` and `ignore` can name modules of any kind."""
    quantizes_inputs = _check_settings(settings)
    contents = Contents(dict(tensors))
    layers = [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]
    for layer in layers:
        if f"{layer}.weight" in tensors:
            raise CheckpointError(f"{layer} has both weight and weight_packed")
        contents.tensors[f"{layer}.weight"] = _take_weight(contents.tensors, layer)
        if all(quantizes_inputs) or f"{layer}.input_global_scale" in tensors:
            recipe = _take_recipe(contents.tensors, layer)
            if any(quantizes_inputs):
                contents.recipes[f"{layer}.weight"] = recipe
    if settings.get("kv_cache_scheme"):
        logger.info("the KV cache stays unquantized, so the checkpoint's KV scales go unused")
        contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.endswith(_KV_SCALES)}
    return contents


def _check_settings(settings: dict[str, Any]) -> list[bool]:
    """Refuse any other scheme. Returns, for each group, whether it quantizes its inputs."""
    if settings.get("transform_config"):
        raise CheckpointError("config.json has a transform_config (rotated weights), which is not supported")
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not groups or not all(isinstance(group, dict) for group in groups.values()):
        raise CheckpointError("config.json's quantization_config has no config_groups that describe a scheme")
    for name, group in groups.items():
        _check_is_nvfp4(f"{name}'s weights", group.get("weights"))
        if group.get("input_activations"):
            _check_is_nvfp4(f"{name}'s input_activations", group["input_activations"])
    return [bool(group.get("input_activations")) for group in groups.values()]


def _check_is_nvfp4(what: str, scheme: Any) -> None:
    if not isinstance(scheme, dict):
        raise CheckpointError(f"config.json does not describe {what}")
    found = {key: scheme.get(key, default) for key, default in _DEFAULTS.items()}
    if found | {"type": str(found["type"]).lower()} != _NVFP4:
        described = ", ".join(f"{key} {value}" for key, value in found.items())
        raise CheckpointError(f"config.json gives {what} as {described}; of compressed-tensors, only NVFP4 is read")


def _take(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"{name} is missing")
    return tensors.pop(name)


def _take_divisor(tensors: dict[str, Tensor], name: str) -> Tensor:
    divisor = _take(tensors, name)
    if divisor.numel() != 1:
        raise CheckpointError(f"{name} must be one number, but its shape is {tuple(divisor.shape)}")
    return divisor.float().reshape(())


def _multiplier(divisor: Tensor, name: str) -> Tensor:
    """This dialect stores global scales as divisors."""
    multiplier = divisor.reciprocal()
    if not (multiplier > 0 and multiplier.isfinite()):
        raise CheckpointError(f"{name} must be positive and finite, but is {divisor.item()}")
    return multiplier


def _take_weight(tensors: dict[str, Tensor], layer: str) -> QTensor:
    codes, scales = _take(tensors, f"{layer}.weight_packed"), _take(tensors, f"{layer}.weight_scale")
    name = f"{layer}.weight_global_scale"
    try:
        weight = QTensor.from_parts("nvfp4", codes, scales, _multiplier(_take_divisor(tensors, name), name))
    except (ArgumentError, ArgumentTypeError) as error:
        raise CheckpointError(f"{layer}.weight_packed and {layer}.weight_scale do not fit: {error}") from error
    if (scales.view(torch.uint8) >= 0x7F).any():
        raise CheckpointError(f"{layer}.weight_scale holds a NaN or a negative scale")
    return weight


def _take_recipe(tensors: dict[str, Tensor], layer: str) -> Recipe:
    name = f"{layer}.input_global_scale"
    divisor = _take_divisor(tensors, name)
    if divisor == 0:
        warnings.warn(f"{name} was never calibrated, so that layer computes its own", stacklevel=2)
        return Recipe("nvfp4", None)
    return Recipe("nvfp4", _multiplier(divisor, name))
