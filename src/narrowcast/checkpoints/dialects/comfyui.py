"""ComfyUI's single files. They have no config, swizzle their scales and pack FP4 high nibble first."""

import json

import torch
from torch import Tensor

from narrowcast.checkpoints import limits, misreading, reading
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect, Stored, Writer
from narrowcast.checkpoints.files import parse_json
from narrowcast.checkpoints.reading import beside, table, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS, ceil_div
from narrowcast.formats.swizzle import swizzled_size, unswizzle_scales
from narrowcast.tensor import QTensor

LAYER_SETTINGS = ".comfy_quant"
LAYER_LIST = "_quantization_metadata"  # the same in the header, for all layers

_WEIGHTS_ONLY = "full_precision_matrix_mult"
_KNOWN = ("format", _WEIGHTS_ONLY, "group_size", "orig_dtype", "orig_shape")
_LEGACY_MARKER = "scaled_fp8"
_FORMATS = {"float8_e4m3fn": "fp8_e4m3:tensor", "float8_e5m2": "fp8_e5m2:tensor", "nvfp4": "nvfp4", "mxfp8": "mxfp8"}


def recognises(contents: Contents) -> bool:
    return LAYER_LIST in contents.metadata or has_marker_tensors(contents)


def has_marker_tensors(contents: Contents) -> bool:
    return any(name.endswith((LAYER_SETTINGS, _LEGACY_MARKER)) for name in contents.tensors)


def read(_: Settings, contents: Contents) -> None:
    tensors = contents.tensors
    layers = _take_layer_settings(contents.metadata, tensors)
    for layer, settings in layers.items():
        format = _FORMATS.get(word(table(settings, layer).get("format")))
        if format is None:
            raise CheckpointError(
                f"{layer} has format {settings.get('format')!r}; those read are {', '.join(_FORMATS)}"
            )
        if FORMATS[format].reach == "block":
            _make_canonical(tensors, layer, format)
        _take_layer(contents, layer, format, "weight_scale", "input_scale", bool(settings.get(_WEIGHTS_ONLY)))
    reading.check_settings({key: value for each in layers.values() for key, value in each.items() if value}, _KNOWN)
    for marker in [name for name in tensors if name.endswith(_LEGACY_MARKER)]:
        full_precision = tensors.pop(marker).numel() == 2
        for name in reading.narrow_weights(tensors):
            if name.startswith(marker.removesuffix(_LEGACY_MARKER)):
                format = f"fp8_{'e5m2' if tensors[name].dtype == torch.float8_e5m2 else 'e4m3'}:tensor"
                _take_layer(contents, reading.layer_of(name), format, "scale_weight", "scale_input", full_precision)
    for part in ("input_scale", "scale_input"):
        reading.drop_input_scales(contents, part)


def _take_layer_settings(metadata: dict[str, str], tensors: dict[str, Tensor]) -> Settings:
    layers = {}
    if LAYER_LIST in metadata:
        layers = table(parse_json(metadata.pop(LAYER_LIST).encode(), LAYER_LIST).get("layers"), "layers")
    for name in [name for name in tensors if name.endswith(LAYER_SETTINGS)]:
        if tensors[name].is_meta:
            raise CheckpointError(f"{name} holds its layer's format, which no header shows; download the model first")
        limits.check_size(name, tensors[name].nbytes, limits.CONFIG_BYTES)
        text = tensors.pop(name).flatten().view(torch.uint8).numpy().tobytes()
        layers[name.removesuffix(LAYER_SETTINGS)] = parse_json(text.rstrip(b"\0"), name)
    return layers


def _make_canonical(tensors: dict[str, Tensor], layer: str, format_name: str) -> None:
    """What is absent, or of the wrong type, is left for take_weight to report."""
    format, codes, scales = FORMATS[format_name], tensors.get(f"{layer}.weight"), tensors.get(f"{layer}.weight_scale")
    if codes is None or scales is None or scales.dtype.itemsize != 1:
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
        tensors[f"{layer}.weight"] = _swap_nibbles(codes)


def _swap_nibbles(codes: Tensor) -> Tensor:
    return codes << 4 | codes >> 4


def _take_layer(contents: Contents, layer: str, format: str, scale: str, input_scale: str, weights_only: bool) -> None:
    tensors, name, input_scale = contents.tensors, f"{layer}.weight", f"{layer}.{input_scale}"
    tensors[name] = reading.take_weight(tensors, format, name, f"{layer}.{scale}", f"{name}_scale_2", ranks=None)
    is_static = input_scale in tensors and FORMATS[format].has_row_scale
    reading.take_recipe(contents, name, None if weights_only else format, input_scale if is_static else None)


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> Stored:
    format, scales = FORMATS[weight.format], weight.scales
    if format.reach == "block":
        scales = weight.swizzled_scales.view(128 * ceil_div(len(weight), 128), -1)
    settings = {"format": next(key for key, known in _FORMATS.items() if known == format.name)}
    text = json.dumps(settings | ({} if scheme.activations else {_WEIGHTS_ONLY: True})).encode()
    dtype = format.element.dtype if format.element.bits == 8 else None
    parts = {
        "weight": _swap_nibbles(weight.codes) if dtype is None else weight.codes.view(dtype),
        "weight_scale": scales,
        "weight_scale_2": weight.global_scale,
        "input_scale": input_scale,
        LAYER_SETTINGS[1:]: torch.tensor(list(text), dtype=torch.uint8),
    }
    return {beside(name, part): tensor for part, tensor in parts.items() if tensor is not None}


DIALECT = Dialect(
    name="comfyui",
    recognises=recognises,
    read=read,
    transforms=(INPUT_FACTORS,),
    writer=Writer(
        weight_formats=tuple(_FORMATS.values()),
        nearest_scheme=lambda scheme: scheme if scheme.activations == scheme.weights else Scheme(scheme.weights),
        encode=encode,
        misreading=misreading.in_unknown_dialect,
        ranks=(2,),
        whole_blocks=(-2, -1),
    ),
)
