"""The compressed-tensors dialect, which llm-compressor writes. Its NVFP4 global scales are divisors."""

import bisect
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Scheme
from narrowcast.checkpoints.reading import narrow_layers, table, take_kv_scales, take_recipe, take_weight, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS
from narrowcast.tensor import QTensor

NAME = "compressed-tensors"

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_SETTINGS: dict[str, dict[str, Any]] = {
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


class _Group(NamedTuple):
    scheme: Scheme
    targets: list[str]


def read(settings: dict[str, Any], contents: Contents) -> None:
    groups, tensors = _groups(settings), contents.tensors
    packed = [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]
    for layer in packed + narrow_layers(tensors):
        is_packed = f"{layer}.weight_packed" in tensors
        if is_packed and f"{layer}.weight" in tensors:
            raise CheckpointError(f"{layer} has both weight and weight_packed")
        scheme = _scheme_of(layer, is_packed, groups)
        if scheme is None:
            name = f"{layer}.weight_packed" if is_packed else f"{layer}.weight"
            raise CheckpointError(f"{name} is {tensors[name].dtype}, but none of config.json's groups describes it")
        names = (f"{layer}.{part}" for part in (_codes_name(scheme), "weight_scale", "weight_global_scale"))
        tensors[f"{layer}.weight"] = take_weight(tensors, scheme.weights, *names, is_divisor=True)
        is_global = scheme.activations == "nvfp4"
        scale_name = f"{layer}.input_global_scale" if is_global else f"{layer}.input_scale"
        take_recipe(contents, layer, scheme.activations, scale_name if scheme.is_static else None, is_divisor=is_global)
        if scheme.activations is None:
            tensors.pop(f"{layer}.input_global_scale", None)  # a W4A4 file whose config was edited to W4A16
    if cache := settings.get("kv_cache_scheme"):
        cache = table(cache, "kv_cache_scheme")
        take_kv_scales(
            contents, "(kv?|v)_scale", cache.get("num_bits") if word(cache.get("type")) == "float" else "int"
        )


def _codes_name(scheme: Scheme) -> str:
    return "weight" if FORMATS[scheme.weights].element.bits == 8 else "weight_packed"


def _groups(settings: dict[str, Any]) -> list[_Group]:
    if settings.get("transform_config"):
        raise CheckpointError("config.json has a transform_config (rotated weights), which is not supported")
    storage = word(table(settings.get("sparsity_config") or {}, "sparsity_config").get("format", "dense"))
    if storage != "dense":
        raise CheckpointError(f"config.json has sparse weights ({storage}), which are not supported")
    groups = []
    for name, group in table(settings.get("config_groups") or {}, "config_groups").items():
        scheme = Scheme(_format(table(group, name).get("weights"), f"{name}'s weights"))
        if inputs := group.get("input_activations"):
            format = _format(inputs, f"{name}'s input_activations")
            is_static = word(inputs.get("dynamic")) != "true" and format in ("fp8_e4m3:tensor", "nvfp4")
            scheme = Scheme(scheme.weights, format, is_static)
        targets = group.get("targets")
        groups.append(_Group(scheme, [str(each) for each in (targets if isinstance(targets, list) else [targets])]))
    return groups


def _format(settings: Any, what: str) -> str:
    settings = {"type": "int", "num_bits": 8, "symmetric": True} | table(settings, what)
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
    raise CheckpointError(f"config.json gives {what} as {described}; only FP8, MX and NVFP4 floats are read")


def _scheme_of(layer: str, is_packed: bool, groups: list[_Group]) -> Scheme | None:
    """Targets only choose between schemes that store a weight this way: by name first, then regex, then class."""
    fitting = [group for group in groups if (_codes_name(group.scheme) == "weight_packed") == is_packed]
    if len({group.scheme for group in fitting}) == 1:
        return fitting[0].scheme
    if named := [group.scheme for group in fitting if layer in group.targets]:
        return named[-1]
    targets = {target: group.scheme for group in fitting for target in group.targets}
    for target in sorted(target for target in targets if target.startswith("re:")):
        try:
            if re.match(target.removeprefix("re:"), layer):
                return targets[target]
        except re.error as error:
            raise CheckpointError(f"config.json has the target {target!r}, which is no regex: {error}") from error
    return targets.get("Linear")


def nearest_scheme(scheme: Scheme) -> Scheme:
    can_be_dynamic = scheme.activations in _SETTINGS and scheme.activations not in ("nvfp4", "fp8_e4m3:128x128")
    can_be_static = scheme.activations in ("fp8_e4m3:tensor", "nvfp4")
    return scheme if (can_be_static if scheme.is_static else can_be_dynamic) else Scheme(scheme.weights)


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> dict[str, Tensor]:
    def stored(scale: Tensor) -> Tensor:
        """In the model's dtype, as this dialect has it, unless that would round."""
        narrow = scale.to(weight.dtype)
        return (narrow if torch.equal(narrow.float(), scale) else scale).reshape(scale.shape or 1)

    format, scales = FORMATS[weight.format], weight.scales
    parts = {_codes_name(scheme): weight.codes.view(torch.float8_e4m3fn if format.element.bits == 8 else torch.uint8)}
    if format.scale_type == "float32":
        parts["weight_scale"] = stored(scales)
    else:
        parts["weight_scale"] = scales if format.has_global_scale else scales.view(torch.uint8)
    if weight.global_scale is not None:
        parts["weight_global_scale"] = weight.global_scale.reciprocal().reshape(1)
    if input_scale is not None and scheme.activations == "nvfp4":
        parts["input_global_scale"] = torch.where(input_scale == 0, 0, input_scale.reciprocal()).reshape(1)
    elif input_scale is not None:
        parts["input_scale"] = stored(input_scale)
    return {f"{name.removesuffix('.weight')}.{part}": tensor for part, tensor in parts.items()}


def encode_kv_scale(name: str, scale: Tensor) -> dict[str, Tensor]:
    return {name: scale.reshape(1)}


def describe(schemes: dict[str, Scheme], ignore: list[str], has_kv_scales: bool) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    distinct = list(dict.fromkeys(schemes.values()))
    for index, scheme in enumerate(distinct):
        layers = [layer for layer, its in schemes.items() if its == scheme]
        groups[f"group_{index}"] = {
            "format": _COMPRESSORS.get(scheme.weights, "float-quantized"),
            "targets": ["Linear"] if len(distinct) == 1 else _targets(layers, schemes),
            "weights": _described(scheme.weights, dynamic=False),
            "input_activations": _described_inputs(scheme),
        }
    compressors = {group["format"] for group in groups.values()}
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": compressors.pop() if len(compressors) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignore,
        "kv_cache_scheme": _described("fp8_e4m3:tensor", dynamic=False) if has_kv_scales else None,
    }


def _targets(layers: list[str], schemes: dict[str, Scheme]) -> list[str]:
    """transformers finds the experts' scheme by a regex that names them, so whole sets of experts get one."""
    chosen = set(layers)
    owners = {layer: layer.rpartition(".experts.")[0] for layer in schemes}
    split = {owner for layer, owner in owners.items() if layer not in chosen} | {""}
    targets = (layer if owners[layer] in split else rf"re:{re.escape(owners[layer])}\.experts\." for layer in layers)
    return list(dict.fromkeys(targets))


def allow_for_renaming(described: dict[str, Any], quantized: list[str]) -> None:
    """transformers gives a multimodal model's parts other prefixes, and matches these lists against those.

    So each name gets a regex beside it: its shortest ending that no layer outside its list has.
    """
    everything = {*quantized, *described["ignore"]}
    for names in (described["ignore"], *(group["targets"] for group in described["config_groups"].values())):
        others = sorted(other[::-1] for other in everything - set(names))
        endings = dict.fromkeys(_own_ending(name, others) for name in names if name in everything)
        names += [f"re:.*{re.escape(ending)}$" for ending in endings if ending]


def _own_ending(name: str, reversed_others: list[str]) -> str | None:
    parts = name.split(".")
    for count in range(1, len(parts) + 1):
        backwards = ".".join(parts[-count:])[::-1]
        at = bisect.bisect_left(reversed_others, backwards)
        if at == len(reversed_others) or not reversed_others[at].startswith(backwards):
            return backwards[::-1]
    return None


def _described(format: str, dynamic: bool | str) -> dict[str, Any]:
    return {"type": "float", "symmetric": True, "dynamic": dynamic, **_SETTINGS[format]}


def _described_inputs(scheme: Scheme) -> dict[str, Any] | None:
    if scheme.activations is None:
        return None
    described = _described(scheme.activations, "local" if scheme.activations == "nvfp4" else not scheme.is_static)
    return described | {"strategy": "token"} if described["strategy"] == "channel" else described
