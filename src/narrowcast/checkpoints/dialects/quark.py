"""AMD Quark's dialect."""

from fnmatch import fnmatchcase
from typing import Any

from narrowcast.checkpoints.contents import Contents, Scheme
from narrowcast.checkpoints.reading import narrow_layers, table, take_kv_scales, take_recipe, take_weight, word
from narrowcast.errors import CheckpointError

NAME = "quark"

# By dtype, qscheme and group_size.
_FORMATS = {
    "fp8_e4m3 per_tensor": "fp8_e4m3:tensor",
    "fp8_e5m2 per_tensor": "fp8_e5m2:tensor",
    "fp8_e4m3 per_channel": "fp8_e4m3:row",
    "fp8_e5m2 per_channel": "fp8_e5m2:row",
    "fp8_e4m3 per_group 128": "fp8_e4m3:1x128",
    "fp8_e4m3 per_group 32": "mxfp8",
    "fp8_e5m2 per_group 32": "mxfp8_e5m2",
    "fp6_e2m3 per_group 32": "mxfp6_e2m3",
    "fp6_e3m2 per_group 32": "mxfp6_e3m2",
    "fp4 per_group 32": "mxfp4",
    "fp4 per_group 16": "nvfp4",
}


def read(settings: dict[str, Any], contents: Contents) -> None:
    stored_as = word(table(settings.get("export") or {}, "export").get("weight_format", "real_quantized"))
    if stored_as != "real_quantized":
        raise CheckpointError(f"config.json has weight_format {stored_as!r}; only real_quantized is read")
    by_name = table(settings.get("layer_quant_config") or {}, "layer_quant_config")
    by_type = table(settings.get("layer_type_quant_config") or {}, "layer_type_quant_config")
    usual, tensors = by_type.get("Linear") or settings.get("global_quant_config"), contents.tensors
    if table(usual, "global_quant_config").get("weight"):
        _scheme(usual, "global_quant_config")  # integer weights are not held in bytes, so no layer would report them
    for layer in narrow_layers(tensors):
        matches = (entry for pattern, entry in by_name.items() if fnmatchcase(layer, pattern))
        scheme = _scheme(by_name.get(layer) or next(matches, usual), layer)
        names = (f"{layer}.{part}" for part in ("weight", "weight_scale", "weight_scale_2"))
        tensors[f"{layer}.weight"] = take_weight(tensors, scheme.weights, *names)
        scale_name = f"{layer}.input_scale_2" if scheme.activations == "nvfp4" else f"{layer}.input_scale"
        take_recipe(contents, layer, scheme.activations, scale_name if scheme.is_static else None)
    take_kv_scales(contents, r"([kv])_proj\.output_scale")


def _scheme(entry: Any, owner: str) -> Scheme:
    weights, _ = _format(table(entry, owner).get("weight"), f"the weight of {owner}")
    # A square weight with a scale for each column would fit the shapes, and be wrong.
    if weights.endswith(":row") and isinstance(entry["weight"], dict) and entry["weight"].get("ch_axis") in (1, -1):
        raise CheckpointError(f"config.json gives the weight of {owner} a scale for each input, which is not supported")
    if not entry.get("input_tensors"):
        return Scheme(weights)
    return Scheme(weights, *_format(entry["input_tensors"], f"the input of {owner}"))


def _format(settings: Any, what: str) -> tuple[str, bool]:
    """The format, and whether its scale is stored. NVFP4 comes as two stages: the elements', then the scales'."""
    stages = [table(stage, what) for stage in (settings if settings and isinstance(settings, list) else [settings])]
    first = stages[0]
    described = f"{word(first.get('dtype'))} {word(first.get('qscheme'))}"
    if described.endswith("per_group"):
        described += f" {first.get('group_size')}"
    format = _FORMATS.get(described)
    if format is None or (len(stages) > 1 and format != "nvfp4"):
        staged = f" in {len(stages)} stages" if len(stages) > 1 else ""
        raise CheckpointError(f"config.json gives {what} as {described}{staged}; only FP8, MX and NVFP4 are read")
    return format, not stages[-1].get("is_dynamic") and (format == "nvfp4" or format.endswith(":tensor"))
