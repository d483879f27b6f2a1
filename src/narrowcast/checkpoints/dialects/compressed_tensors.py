"""The compressed-tensors dialect, which llm-compressor writes. Its NVFP4 global scales are divisors."""

import contextlib

import torch
from torch import Tensor

from narrowcast.checkpoints import misreading, reading, stacks
from narrowcast.checkpoints.contents import ROTATIONS, Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect, Layers, Stored, Writer
from narrowcast.checkpoints.dialects import compressed_tensors_transforms as transforms
from narrowcast.checkpoints.dialects.compressed_tensors_targets import (
    Targets,
    allow_for_renaming,
    ignore_list,
    targets_of,
)
from narrowcast.checkpoints.reading import beside, table, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS
from narrowcast.printable import warn
from narrowcast.tensor import QTensor

NAME = "compressed-tensors"

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_SETTINGS: dict[str, Settings] = {
    "fp8_e4m3:tensor": {"num_bits": 8, "strategy": "tensor"},
    "fp8_e4m3:row": {"num_bits": 8, "strategy": "channel"},
    "fp8_e4m3:1x128": {"num_bits": 8, "strategy": "group", "group_size": 128},
    "fp8_e4m3:128x128": {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    "mxfp8": {"num_bits": 8, **_MX},
    "mxfp6_e2m3": {"num_bits": 6, **_MX},
    "mxfp4": {"num_bits": 4, **_MX},
    "nvfp4": {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
}
_COMPRESSORS = {
    "mxfp8": "mxfp8-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
WEIGHT_FORMATS = tuple(_SETTINGS)
_KNOWN = (
    *("quant_method", "config_groups", "format", "ignore", "kv_cache_scheme", "quantization_status", "version"),
    *("global_compression_ratio", "sparsity_config", "run_compressed", "provider", transforms.KEY),
)
_KNOWN_OF_GROUP = ("targets", "weights", "input_activations", "format", misreading.GROUP_MARK)
_KNOWN_OF_FORMAT = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)
_SCALES = (".weight_scale", ".input_scale", ".q_scale", ".k_scale", ".v_scale")
# Some float32 multipliers are the reciprocal of no float32. Those stand in the metadata too, under this suffix.
_EXACT = ".multiplier"


def read(settings: Settings, contents: Contents) -> None:
    (groups, attention), tensors = _groups(settings), contents.tensors
    _take_zero_points(tensors)
    stacks.untranspose(tensors, "_scale")
    packed = [name for name in tensors if name.endswith("_packed") and tensors[name].dtype.itemsize == 1]
    packed = [
        name for name in packed if name.endswith(".weight_packed") or name.removesuffix("packed") + "scale" in tensors
    ]
    targets = {end: Targets(each for each in groups if _codes_suffix(each[0]) == end) for end in ("", "_packed")}
    for codes in packed + reading.narrow_weights(tensors, "_scale"):
        name = codes.removesuffix("_packed")
        if name != codes and name in tensors:
            raise CheckpointError(f"{reading.layer_of(name)} has both weight and weight_packed")
        if name == codes and reading.is_left_in_block_fp8(tensors, name):
            continue
        scheme = targets[codes.removeprefix(name)].scheme_of(reading.layer_of(name))
        if scheme is None:
            raise CheckpointError(f"{codes} is {tensors[codes].dtype}, but none of config.json's groups describes it")
        invert_divisors(contents, name)
        tensors[name] = reading.take_weight(tensors, scheme.weights, codes, f"{name}_scale", f"{name}_global_scale")
        scale_name = beside(name, "input_global_scale" if scheme.activations == "nvfp4" else "input_scale")
        reading.take_recipe(contents, name, scheme.activations, scale_name if scheme.is_static else None)
    reading.drop_input_scales(contents, "input_global_scale")
    if cache := settings.get("kv_cache_scheme") or attention:
        cache = table(cache, "kv_cache_scheme")
        bits = cache.get("num_bits") if word(cache.get("type")) == "float" else "int"
        reading.take_kv_scales(contents, "(kv?|v|q)_scale", bits)
    transforms.read(settings, contents)


def _take_zero_points(tensors: dict[str, Tensor]) -> None:
    """The exporter leaves some beside their scales, though a symmetric scheme's are all zero."""
    beside_scales = [name.removesuffix("scale") + "zero_point" for name in tensors if name.endswith(_SCALES)]
    for name in filter(tensors.__contains__, beside_scales):
        offsets = tensors.pop(name)
        if not offsets.is_meta and offsets.float().any():
            raise CheckpointError(f"{name} is not zero, but only symmetric schemes are read")


def invert_divisors(contents: Contents, weight: str) -> None:
    """Turn the global scales of a weight and of its input into multipliers."""
    tensors = contents.tensors
    for name in filter(tensors.__contains__, (f"{weight}_global_scale", beside(weight, "input_global_scale"))):
        tensors[name] = _multiplier(tensors[name], contents.metadata.pop(name + _EXACT, ""))


def _multiplier(divisor: Tensor, exact: str) -> Tensor:
    """What is not a positive float stays as it is, to be reported."""
    if divisor.is_meta or not divisor.is_floating_point():
        return divisor
    divisor = divisor.float()
    with contextlib.suppress(ValueError):
        noted = torch.tensor([float(each) for each in exact.split()])
        if torch.equal(noted.reciprocal(), divisor.flatten()):  # or else another tool has changed the tensor
            return noted.reshape(divisor.shape)
    return torch.where((divisor > 0) & divisor.isfinite(), divisor.reciprocal(), divisor)


def _divisor(name: str, multiplier: Tensor) -> Stored:
    multiplier = multiplier.flatten()
    divisor = torch.where(multiplier == 0, 0, multiplier.reciprocal())
    if torch.equal(_multiplier(divisor, ""), multiplier):
        return {name: divisor}
    return {name: divisor, name + _EXACT: " ".join(map(repr, multiplier.tolist()))}


def _codes_suffix(scheme: Scheme) -> str:
    return "" if FORMATS[scheme.weights].element.bits == 8 else "_packed"


def _groups(settings: Settings) -> tuple[list[tuple[Scheme, list[str]]], object]:
    """Each scheme with its targets, and the settings of a group without weights: that one is for attention."""
    reading.check_settings(settings, _KNOWN)
    storage = word(table(settings.get("sparsity_config") or {}, "sparsity_config").get("format", "dense"))
    if storage != "dense":
        raise CheckpointError(f"config.json has sparse weights ({storage}), which are not supported")
    groups, attention = [], None
    for name, group in table(settings.get("config_groups") or {}, "config_groups").items():
        reading.check_settings(table(group, name), _KNOWN_OF_GROUP)
        inputs = group.get("input_activations")
        if group.get("weights") is None and inputs:
            attention = inputs
            continue
        scheme = Scheme(_format(group.get("weights"), f"{name}'s weights"))
        if inputs:
            format = _format(inputs, f"{name}'s input_activations")
            is_static = word(inputs.get("dynamic")) != "true" and format in ("fp8_e4m3:tensor", "nvfp4")
            scheme = Scheme(scheme.weights, format, is_static)
        groups.append((scheme, [str(each) for each in reading.listed(group.get("targets") or "Linear")]))
    return groups, attention


def _format(settings: object, what: str) -> str:
    settings = {"type": "int", "num_bits": 8, "symmetric": True} | table(settings, what)
    reading.check_settings(settings, _KNOWN_OF_FORMAT)
    size = settings.get("group_size")
    strategy = word(settings.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group"))
    found = {
        "num_bits": settings["num_bits"],
        "strategy": "channel" if strategy == "token" else strategy,
        "group_size": None if size == -1 else size,
        "block_structure": [128, 128]
        if settings.get("block_structure") == "128x128"
        else settings.get("block_structure"),
    }
    if word(settings["type"]) == "float" and settings["symmetric"]:
        for format, known in _SETTINGS.items():
            if all(known.get(key) == value for key, value in found.items()):
                return format
    shown = {"symmetric": settings["symmetric"], **found}
    described = f"type {settings['type']}" + "".join(
        f", {k} {value!r}" for k, value in shown.items() if value is not None
    )
    raise CheckpointError(f"config.json gives {what} as {described}; those read are {', '.join(_SETTINGS)}")


def nearest_scheme(scheme: Scheme) -> Scheme:
    can_be_dynamic = scheme.activations in _SETTINGS and scheme.activations not in ("nvfp4", "fp8_e4m3:128x128")
    can_be_static = scheme.activations in ("fp8_e4m3:tensor", "nvfp4")
    return scheme if (can_be_static if scheme.is_static else can_be_dynamic) else Scheme(scheme.weights)


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> Stored:
    def stored(scale: Tensor) -> Tensor:
        """In the model's dtype, as this dialect has it, unless that would round."""
        narrow = scale.to(weight.dtype)
        return (narrow if torch.equal(narrow.float(), scale) else scale).reshape(scale.shape or 1)

    format, scales = FORMATS[weight.format], weight.scales
    codes = weight.codes.view(torch.float8_e4m3fn if format.element.bits == 8 else torch.uint8)
    parts: Stored = {name + _codes_suffix(scheme): codes}
    if format.scale_type == "float32":
        parts[f"{name}_scale"] = stored(scales)
    else:
        parts[f"{name}_scale"] = scales if format.has_global_scale else scales.view(torch.uint8)
    if weight.global_scale is not None:
        parts |= _divisor(f"{name}_global_scale", weight.global_scale)
    if input_scale is not None and scheme.activations == "nvfp4":
        parts |= _divisor(beside(name, "input_global_scale"), input_scale)
    elif input_scale is not None:
        parts[beside(name, "input_scale")] = stored(input_scale)
    return parts


def encode_kv_scale(name: str, scale: Tensor) -> Stored:
    if name.endswith(".prob_scale"):
        warn(f"{NAME} has no scale for attention's probabilities, so prob_scale is dropped")
        return {}
    return {name: scale.reshape(1) if scale.numel() == 1 else scale.reshape(-1, 1, 1)}


def describe(layers: Layers) -> Settings:
    groups: dict[str, Settings] = {}
    schemes, distinct = layers.schemes, list(dict.fromkeys(layers.schemes.values()))
    for index, scheme in enumerate(distinct):
        own = [layer for layer, its in schemes.items() if its == scheme]
        by_class = [*(layer for layer in own if layer in layers.embeddings or layer in layers.heads), "Linear"]
        groups[f"group_{index}"] = {
            "format": _COMPRESSORS.get(scheme.weights, "float-quantized"),
            "targets": by_class if len(distinct) == 1 else targets_of(own, schemes),
            "weights": _described(scheme.weights, dynamic=False),
            "input_activations": _described_inputs(scheme),
        }
    compressors = {group["format"] for group in groups.values()} or {"dense"}
    cache = _described("fp8_e4m3:tensor", dynamic=False)
    if any(scale.numel() > 1 for scale in layers.kv_scales.values()):
        cache["strategy"] = "attn_head"
    described = {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": compressors.pop() if len(compressors) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore_list(layers),
        "kv_cache_scheme": cache if layers.kv_scales else None,
        **transforms.describe(layers),
    }
    if layers.is_multimodal:
        allow_for_renaming(described, list(schemes))
    return described


def _described(format: str, dynamic: bool | str) -> Settings:
    return {"type": "float", "symmetric": True, "dynamic": dynamic, **_SETTINGS[format]}


def _described_inputs(scheme: Scheme) -> Settings | None:
    if scheme.activations is None:
        return None
    described = _described(scheme.activations, "local" if scheme.activations == "nvfp4" else not scheme.is_static)
    return described | {"strategy": "token"} if described["strategy"] == "channel" else described


DIALECT = Dialect(
    name=NAME,
    methods=(NAME,),
    read=read,
    transforms=ROTATIONS,
    writer=Writer(
        weight_formats=WEIGHT_FORMATS,
        nearest_scheme=nearest_scheme,
        encode=encode,
        encode_kv_scale=encode_kv_scale,
        encode_transform=transforms.encode,
        describe=describe,
        misreading=misreading.in_compressed_tensors,
        whole_blocks=(),
    ),
)
