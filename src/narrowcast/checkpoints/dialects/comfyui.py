"""ComfyUI's single files. They have no config, swizzle their scales and pack FP4 high nibble first."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.files import parse_json
from narrowcast.checkpoints.reading import narrow_layers, table, take_recipe, take_weight, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.swizzle import swizzled_size, unswizzle_scales

NAME = "comfyui"
LAYER_SETTINGS = ".comfy_quant"
INPUT_FACTORS = ".pre_quant_scale"  # multiplies the layer's input; it stays a tensor of its own

_METADATA_KEY = "_quantization_metadata"
_LEGACY_MARKER = "scaled_fp8"
_FORMATS = {"float8_e4m3fn": "fp8_e4m3:tensor", "float8_e5m2": "fp8_e5m2:tensor", "nvfp4": "nvfp4", "mxfp8": "mxfp8"}


def recognises(metadata: dict[str, str], tensors: dict[str, Tensor]) -> bool:
    return _METADATA_KEY in metadata or any(name.endswith((LAYER_SETTINGS, _LEGACY_MARKER)) for name in tensors)


def read(metadata: dict[str, Any], contents: Contents) -> None:
    tensors = contents.tensors
    for layer, settings in _take_layer_settings(metadata, tensors).items():
        format = _FORMATS.get(word(table(settings, layer).get("format")))
        if format is None:
            raise CheckpointError(
                f"{layer} has format {settings.get('format')!r}; those read are {', '.join(_FORMATS)}"
            )
        if FORMATS[format].reach == "block":
            _make_canonical(tensors, layer, format)
        _take_layer(
            contents, layer, format, "weight_scale", "input_scale", bool(settings.get("full_precision_matrix_mult"))
        )
    for marker in [name for name in tensors if name.endswith(_LEGACY_MARKER)]:
        full_precision = tensors.pop(marker).numel() == 2
        for layer in narrow_layers(tensors):
            if layer.startswith(marker.removesuffix(_LEGACY_MARKER)):
                element = "e5m2" if tensors[f"{layer}.weight"].dtype == torch.float8_e5m2 else "e4m3"
                _take_layer(contents, layer, f"fp8_{element}:tensor", "scale_weight", "scale_input", full_precision)


def _take_layer_settings(metadata: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Any]:
    layers = {}
    if _METADATA_KEY in metadata:
        layers = table(parse_json(metadata[_METADATA_KEY].encode(), _METADATA_KEY).get("layers"), "layers")
    for name in [name for name in tensors if name.endswith(LAYER_SETTINGS)]:
        text = tensors.pop(name).flatten().view(torch.uint8).numpy().tobytes()
        layers[name.removesuffix(LAYER_SETTINGS)] = parse_json(text, name)
    return layers


def _make_canonical(tensors: dict[str, Tensor], layer: str, format_name: str) -> None:
    """What is absent, or of the wrong type, is left for take_weight to report."""
    format, codes, scales = FORMATS[format_name], tensors.get(f"{layer}.weight"), tensors.get(f"{layer}.weight_scale")
    if codes is None or scales is None or scales.element_size() != 1:
        return
    if codes.ndim != 2:
        raise CheckpointError(f"{layer}.weight must be a matrix, but its shape is {tuple(codes.shape)}")
    rows, cols = format.scales_shape((codes.shape[0], codes.shape[1] * 8 // format.element.bits))
    if scales.numel() != swizzled_size(rows, cols):
        raise CheckpointError(
            f"{layer}.weight_scale must hold {swizzled_size(rows, cols)} swizzled scales, but holds {scales.numel()}"
        )
    tensors[f"{layer}.weight_scale"] = unswizzle_scales(scales.flatten(), rows, cols)
    if codes.dtype == torch.uint8 and format.element.bits == 4:
        tensors[f"{layer}.weight"] = codes << 4 | codes >> 4


def _take_layer(contents: Contents, layer: str, format: str, scale: str, input_scale: str, weights_only: bool) -> None:
    tensors, input_scale = contents.tensors, f"{layer}.{input_scale}"
    names = (f"{layer}.{part}" for part in ("weight", scale, "weight_scale_2"))
    tensors[f"{layer}.weight"] = weight = take_weight(tensors, format, *names, rank=None)
    if weights_only or not FORMATS[format].has_row_scale:
        tensors.pop(input_scale, None)
    take_recipe(contents, layer, None if weights_only else format, input_scale if input_scale in tensors else None)
    factors = tensors.get(layer + INPUT_FACTORS)
    if factors is not None and (factors.ndim != 1 or len(factors) > weight.shape[-1]):
        raise CheckpointError(f"{layer}{INPUT_FACTORS} must hold one factor an input, not shape {tuple(factors.shape)}")
    if factors is not None and not factors.is_meta and not factors.isfinite().all():
        raise CheckpointError(f"{layer}{INPUT_FACTORS} holds a NaN or an infinite scale")
