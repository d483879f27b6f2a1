"""NVIDIA ModelOpt's dialect. One name, quant_algo, stands for both the weights' and the activations' format."""

import re
from collections.abc import Collection

import torch
from torch import Tensor

from narrowcast.checkpoints import misreading, reading, stacks
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect, Layers, Stored, Writer
from narrowcast.checkpoints.dialects import fine_grained_fp8, modelopt_images
from narrowcast.checkpoints.reading import beside, table, word
from narrowcast.errors import CheckpointError, UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import spread_over_rows
from narrowcast.printable import warn
from narrowcast.tensor import QTensor

NAME = "modelopt"
SETTINGS_FILE = "hf_quant_config.json"

_MIXED = "MIXED_PRECISION"
_WRITTEN = {
    "FP8": Scheme("fp8_e4m3:tensor", "fp8_e4m3:tensor", is_static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_e4m3:row", "fp8_e4m3:row"),
    "FP8_PB_WO": Scheme("fp8_e4m3:128x128"),
    "NVFP4": Scheme("nvfp4", "nvfp4", is_static=True),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
}
_ALGORITHMS = _WRITTEN | {
    "FP8_BLOCK_SCALES": Scheme("fp8_e4m3:128x128", "fp8_e4m3:1x128"),
    "NVFP4_AWQ": _WRITTEN["NVFP4"],  # with a pre_quant_scale wherever that could not be folded into a norm
    "W4A8_NVFP4_FP8": Scheme("nvfp4", "fp8_e4m3:tensor", is_static=True),
    "MXFP4": Scheme("mxfp4", "mxfp4"),
    "W4A16_MXFP4": Scheme("mxfp4"),
    "W4A8_MXFP4_FP8": Scheme("mxfp4", "fp8_e4m3:tensor", is_static=True),
}
_NAMES = {scheme: name for name, scheme in _WRITTEN.items()}
WEIGHT_FORMATS = tuple(dict.fromkeys(scheme.weights for scheme in _NAMES))
MARKS = ("quant_algo", "quantized_layers", "moe_quant_algo", modelopt_images.SWIZZLED)  # in no other writer's settings
_KNOWN = (
    *(*MARKS, "producer", "config_groups", "group_size", "ignore", "exclude_modules", "kv_cache_quant_algo"),
    *("pre_quant_scale", "quant_library", "quant_type", "quant_method", "kv_cache_scheme"),
    *fine_grained_fp8.KNOWN,  # of the model that it requantized
)


def read(settings: Settings, contents: Contents) -> None:
    settings, tensors = table(settings.get("quantization", settings), "quantization"), contents.tensors
    common, listed = None, {}
    if str(settings.get("quant_algo")).upper() == _MIXED:
        entries = table(settings.get("quantized_layers"), "quantized_layers")
        listed = {layer: _scheme(table(entry, layer)) for layer, entry in entries.items()}
    elif settings.get("quant_algo") is not None:  # None where only the KV cache is quantized
        common = _scheme(settings)
    reading.check_settings(settings, _KNOWN)
    modelopt_images.undo(settings, contents)
    stacks.untranspose(tensors, "_weight_scale")
    # A model whose inputs were not quantized is exported under the same quant_algo, without their scales.
    has_input_scales = any(name.endswith("input_scale") for name in tensors)
    for name in reading.narrow_weights(tensors, "_weight_scale"):
        scheme = common or _listed_scheme(reading.layer_of(name), listed)
        if reading.is_left_in_block_fp8(tensors, name, scheme and scheme.weights):
            continue
        if scheme is None or (tensors[name].dtype == torch.uint8) != ("fp4" in scheme.weights):
            scheme = _evident_scheme(tensors, name, listed.values()) or scheme
        if scheme is None:
            raise CheckpointError(f"{reading.layer_of(name)} is quantized, but the config gives it no quant_algo")
        scales = reading.spelling(tensors, beside(name, "weight_scale"), beside(name, "weight_scale_inv"))
        tensors[name] = reading.take_weight(tensors, scheme.weights, name, scales, beside(name, "weight_scale_2"))
        if not scheme.is_static:
            reading.take_recipe(contents, name, scheme.activations, None)
        elif has_input_scales:
            reading.take_recipe(contents, name, scheme.activations, beside(name, "input_scale"))
    if common and common.is_static and not has_input_scales and not _says_weights_only(settings):
        warn(f"{settings['quant_algo']} needs input scales, but there are none: weights only")
    reading.drop_input_scales(contents, "input_scale")
    offsets = [name for name in tensors if re.search(r"\.(k_proj\.k|v_proj\.v)_bias$", name)]
    reading.drop(tensors, offsets, "they are the offsets of an affine KV cache")
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    cache = cache.get("num_bits") if isinstance(cache, dict) else cache
    reading.take_kv_scales(contents, r"(?:[kvq]_proj\.)?(kv?|v|q|prob)_scale", cache)


def _says_weights_only(settings: Settings) -> bool:
    groups = table(settings.get("config_groups") or {}, "config_groups")
    return bool(groups) and not any(table(group, name).get("input_activations") for name, group in groups.items())


def _scheme(settings: Settings) -> Scheme:
    scheme = _ALGORITHMS.get(word(settings.get("quant_algo")).upper())
    if scheme is None:
        known = ", ".join(_ALGORITHMS)
        raise CheckpointError(f"the config has quant_algo {settings.get('quant_algo')!r}; those read are {known}")
    size = FORMATS[scheme.weights].block_cols
    if size > 1 and settings.get("group_size") not in (None, size):
        raise CheckpointError(f"the config has group_size {settings['group_size']!r}, but {scheme.weights}'s is {size}")
    return scheme


def _listed_scheme(layer: str, listed: dict[str, Scheme]) -> Scheme | None:
    """An entry may stand for all the layers inside a module, such as a set of experts."""
    while layer and layer not in listed:
        layer = layer.rpartition(".")[0]
    return listed.get(layer)


def _evident_scheme(tensors: dict[str, Tensor], name: str, in_use: Collection[Scheme]) -> Scheme | None:
    """For a layer that the settings pass over or misname, the scheme that its tensors leave no doubt of."""
    scales, is_static = tensors.get(beside(name, "weight_scale")), beside(name, "input_scale") in tensors
    if beside(name, "weight_scale_2") in tensors:
        if not is_static:
            return _WRITTEN["W4A16_NVFP4"]
        return None if _ALGORITHMS["W4A8_NVFP4_FP8"] in in_use else _WRITTEN["NVFP4"]
    if tensors[name].dtype == torch.float8_e4m3fn and scales is not None and scales.numel() == 1:
        return _WRITTEN["FP8"] if is_static else Scheme("fp8_e4m3:tensor")
    return None


def nearest_scheme(scheme: Scheme) -> Scheme:
    if scheme in _NAMES:
        return scheme
    # "FP8" needs a calibrated input scale. Without one, the weight's scale is repeated for each row.
    weights = "fp8_e4m3:row" if scheme.weights == "fp8_e4m3:tensor" else scheme.weights
    return next(known for known in _NAMES if known.weights == weights and not known.is_static)


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> Stored:
    format, scales = FORMATS[scheme.weights], weight.scales
    if format.reach == "row":
        scales = spread_over_rows(scales, tuple(weight.shape))[..., 0]
    elif format.block_rows > 1 and weight.ndim == 2:
        scales = scales[:, None, :, None]
    elif format.scale_type == "e8m0":
        scales = scales.view(torch.uint8)
    parts = {"weight_scale": scales, "weight_scale_2": weight.global_scale, "input_scale": input_scale}
    codes = weight.codes.view(torch.float8_e4m3fn if format.element.bits == 8 else torch.uint8)
    return {name: codes, **{beside(name, part): tensor for part, tensor in parts.items() if tensor is not None}}


def encode_kv_scale(name: str, scale: Tensor) -> Stored:
    if scale.numel() != 1:
        raise UnsupportedError(f"{name} has a scale for each head, but {NAME} holds one a layer")
    attention, _, part = name.rpartition(".")
    return {f"{attention}.{part[0]}_proj.{part}" if part in ("k_scale", "v_scale") else name: scale.float().reshape(())}


def describe(layers: Layers) -> Settings:
    def algorithm(scheme: Scheme) -> Settings:
        size, name = FORMATS[scheme.weights].block_cols, _NAMES[scheme]
        # Under another name, runtimes would pass over the factors.
        named = {"quant_algo": "NVFP4_AWQ", "pre_quant_scale": True} if layers.with_factors else {"quant_algo": name}
        return named | ({"group_size": size} if size in (16, 32) else {})

    distinct = set(layers.schemes.values())
    if layers.with_factors and not distinct <= {_WRITTEN["NVFP4"], _WRITTEN["W4A16_NVFP4"]}:
        raise UnsupportedError(f"{min(layers.with_factors)} has a pre_quant_scale, which {NAME} has only for nvfp4")
    if len(distinct) > 1 or layers.embeddings & layers.schemes.keys():  # vLLM finds an embedding only in that list
        chosen: Settings = {
            "quant_algo": _MIXED,
            "quantized_layers": {k: algorithm(v) for k, v in layers.schemes.items()},
        }
    else:
        chosen = algorithm(*distinct) if distinct else {"quant_algo": None}
    return {
        "quant_method": NAME,
        "producer": {"name": NAME},
        **chosen,
        "ignore": layers.ignore + layers.dense_experts,
        **({"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if layers.kv_scales else {}),
    }


def side_files(described: Settings) -> dict[str, Settings]:
    """The same settings under the older names of hf_quant_config.json, which some runtimes still read."""
    keys = ("quant_algo", "group_size", "quantized_layers", "pre_quant_scale")
    own = {key: described[key] for key in keys if key in described}
    own |= {"kv_cache_quant_algo": "FP8" if "kv_cache_scheme" in described else None}
    own |= {"exclude_modules": described["ignore"]}
    return {SETTINGS_FILE: {"producer": described["producer"], "quantization": own}}


DIALECT = Dialect(
    name=NAME,
    methods=(NAME, "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
    read=read,
    transforms=(INPUT_FACTORS,),
    writer=Writer(
        weight_formats=WEIGHT_FORMATS,
        nearest_scheme=nearest_scheme,
        encode=encode,
        encode_kv_scale=encode_kv_scale,
        describe=describe,
        misreading=misreading.in_unknown_dialect,
        side_files=side_files,
    ),
)
