"""NVIDIA ModelOpt's dialect. One name, quant_algo, stands for both the weights' and the activations' format."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Scheme
from narrowcast.checkpoints.reading import narrow_layers, table, take_kv_scales, take_recipe, take_weight, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS
from narrowcast.tensor import QTensor

NAME = "modelopt"
SETTINGS_FILE = "hf_quant_config.json"

_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    "FP8": Scheme("fp8_e4m3:tensor", "fp8_e4m3:tensor", is_static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_e4m3:row", "fp8_e4m3:row"),
    "FP8_PB_WO": Scheme("fp8_e4m3:128x128"),
    "NVFP4": Scheme("nvfp4", "nvfp4", is_static=True),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
}
_NAMES = {scheme: name for name, scheme in _ALGORITHMS.items()}
WEIGHT_FORMATS = tuple(dict.fromkeys(scheme.weights for scheme in _NAMES))


def read(settings: dict[str, Any], contents: Contents) -> None:
    settings, tensors = table(settings.get("quantization", settings), "quantization"), contents.tensors
    common, listed = None, {}
    if str(settings.get("quant_algo")).upper() == _MIXED:
        entries = table(settings.get("quantized_layers"), "quantized_layers")
        listed = {layer: _scheme(table(entry, layer)) for layer, entry in entries.items()}
    elif settings.get("quant_algo") is not None:  # None where only the KV cache is quantized
        common = _scheme(settings)
    for layer in narrow_layers(tensors):
        scheme = common or _listed_scheme(layer, listed)
        names = (f"{layer}.{part}" for part in ("weight", "weight_scale", "weight_scale_2"))
        tensors[f"{layer}.weight"] = take_weight(tensors, scheme.weights, *names)
        take_recipe(contents, layer, scheme.activations, f"{layer}.input_scale" if scheme.is_static else None)
        if scheme.activations is None:
            tensors.pop(f"{layer}.input_scale", None)  # a W4A4 file whose config was edited to W4A16
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    take_kv_scales(
        contents, r"(?:[kv]_proj\.)?(kv?|v)_scale", cache.get("num_bits") if isinstance(cache, dict) else cache
    )


def _scheme(settings: dict[str, Any]) -> Scheme:
    scheme = _ALGORITHMS.get(word(settings.get("quant_algo")).upper())
    if scheme is None:
        known = ", ".join(_ALGORITHMS)
        raise CheckpointError(f"the config has quant_algo {settings.get('quant_algo')!r}; those read are {known}")
    if scheme.weights == "nvfp4" and settings.get("group_size") not in (None, 16):
        raise CheckpointError(f"the config has group_size {settings['group_size']!r}, but NVFP4's is 16")
    return scheme


def _listed_scheme(layer: str, listed: dict[str, Scheme]) -> Scheme:
    """An entry may stand for all the layers inside a module, such as a set of experts."""
    name = layer
    while name and name not in listed:
        name = name.rpartition(".")[0]
    if not name:
        raise CheckpointError(f"{layer} is quantized, but the config gives it no quant_algo")
    return listed[name]


def nearest_scheme(scheme: Scheme) -> Scheme:
    if scheme in _NAMES:
        return scheme
    # "FP8" needs a calibrated input scale. Without one, the weight's scale is repeated for each row.
    weights = "fp8_e4m3:row" if scheme.weights == "fp8_e4m3:tensor" else scheme.weights
    return next(known for known in _NAMES if known.weights == weights and not known.is_static)


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> dict[str, Tensor]:
    format, scales = FORMATS[scheme.weights], weight.scales
    if format.reach == "row":
        scales = scales.reshape(-1).expand(weight.shape[0])
    elif format.block_rows > 1:
        scales = scales[:, None, :, None]
    elif format.scale_type == "e8m0":
        scales = scales.view(torch.uint8)
    parts = {
        "weight": weight.codes.view(torch.float8_e4m3fn if format.element.bits == 8 else torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": weight.global_scale,
        "input_scale": input_scale,
    }
    return {f"{name.removesuffix('.weight')}.{part}": tensor for part, tensor in parts.items() if tensor is not None}


def encode_kv_scale(name: str, scale: Tensor) -> dict[str, Tensor]:
    attention, _, part = name.rpartition(".")
    return {f"{attention}.{part[0]}_proj.{part}": scale.float().reshape(())}


def describe(schemes: dict[str, Scheme], ignore: list[str], has_kv_scales: bool) -> dict[str, Any]:
    def algorithm(scheme: Scheme) -> dict[str, Any]:
        size = FORMATS[scheme.weights].block_cols
        return {"quant_algo": _NAMES[scheme]} | ({"group_size": size} if size in (16, 32) else {})

    first, *others = set(schemes.values())
    mixed = {"quant_algo": _MIXED, "quantized_layers": {layer: algorithm(each) for layer, each in schemes.items()}}
    return {
        "quant_method": NAME,
        "producer": {"name": NAME},
        **(mixed if others else algorithm(first)),
        "ignore": ignore,
        **({"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if has_kv_scales else {}),
    }


def as_settings_file(described: dict[str, Any]) -> dict[str, Any]:
    """The same settings under the older names of hf_quant_config.json, which some runtimes still read."""
    shared = {key: described[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in described}
    cache = "FP8" if "kv_cache_scheme" in described else None
    return {
        "producer": described["producer"],
        "quantization": shared | {"kv_cache_quant_algo": cache, "exclude_modules": described["ignore"]},
    }
