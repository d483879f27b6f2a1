"""AMD Quark's dialect."""

import fnmatch

from narrowcast.checkpoints import reading
from narrowcast.checkpoints.contents import Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.limits import Patterns
from narrowcast.checkpoints.reading import beside, table, word
from narrowcast.errors import CheckpointError

# By dtype, qscheme and group_size or block_size.
_FORMATS = {
    "fp8_e4m3 per_tensor": "fp8_e4m3:tensor",
    "fp8_e5m2 per_tensor": "fp8_e5m2:tensor",
    "fp8_e4m3 per_channel": "fp8_e4m3:row",
    "fp8_e5m2 per_channel": "fp8_e5m2:row",
    "fp8_e4m3 per_group 128": "fp8_e4m3:1x128",
    "fp8_e4m3 per_block [128, 128]": "fp8_e4m3:128x128",
    "fp8_e4m3 per_block [1, 128]": "fp8_e4m3:1x128",
    "fp8_e4m3 per_group 32": "mxfp8",
    "fp8_e5m2 per_group 32": "mxfp8_e5m2",
    "fp6_e2m3 per_group 32": "mxfp6_e2m3",
    "fp6_e3m2 per_group 32": "mxfp6_e3m2",
    "fp4 per_group 32": "mxfp4",
    "fp4 per_group 16": "nvfp4",
}
_KNOWN = (
    *("quant_method", "quant_mode", "version", "export", "exclude", "global_quant_config"),
    *("layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config", "kv_cache_post_rope"),
    *("kv_cache_group", "softmax_quant_spec"),
)


def read(settings: Settings, contents: Contents) -> None:
    reading.check_settings(settings, _KNOWN)
    _check_is_not_rotated(contents)
    stored_as = word(table(settings.get("export") or {}, "export").get("weight_format", "real_quantized"))
    if stored_as != "real_quantized":
        raise CheckpointError(f"config.json has weight_format {stored_as!r}; only real_quantized is read")
    by_name = table(settings.get("layer_quant_config") or {}, "layer_quant_config")
    by_type = table(settings.get("layer_type_quant_config") or {}, "layer_type_quant_config")
    usual, tensors = by_type.get("Linear") or settings.get("global_quant_config"), contents.tensors
    if table(usual, "global_quant_config").get("weight"):
        _scheme(usual, "global_quant_config")  # integer weights are not held in bytes, so no layer would report them
    wildcards = {fnmatch.translate(key): entry for key, entry in by_name.items() if set(key) & set("*?[")}
    patterns = Patterns(wildcards)
    for name in reading.narrow_weights(tensors):
        layer = reading.layer_of(name)
        scheme = _scheme(by_name.get(layer) or wildcards.get(patterns.first_match(layer) or "", usual), layer)
        if reading.is_left_in_block_fp8(tensors, name, scheme.weights):
            continue
        scales = reading.spelling(tensors, f"{name}_scale", f"{name}_scale_inv")
        tensors[name] = reading.take_weight(tensors, scheme.weights, name, scales, f"{name}_scale_2")
        scale_name = beside(name, "input_scale_2" if scheme.activations == "nvfp4" else "input_scale")
        reading.take_recipe(contents, name, scheme.activations, scale_name if scheme.is_static else None)
    reading.take_kv_scales(contents, r"([kvq]|prob)_(?:proj\.)?output_scale")


def _check_is_not_rotated(contents: Contents) -> None:
    if found := [name for name in contents.tensors if "input_rotation" in name or name.endswith(".input_prescale")]:
        raise CheckpointError(f"{found[0]} transforms a layer's input as the model runs, which is not supported")


def _scheme(entry: object, owner: str) -> Scheme:
    entry = table(entry, owner)
    weights, _ = _format(entry.get("weight"), f"the weight of {owner}")
    # A square weight with a scale for each column would fit the shapes, and be wrong.
    if weights.endswith(":row") and isinstance(entry["weight"], dict) and entry["weight"].get("ch_axis") in (1, -1):
        raise CheckpointError(f"config.json gives the weight of {owner} a scale for each input, which is not supported")
    if not entry.get("input_tensors"):
        return Scheme(weights)
    return Scheme(weights, *_format(entry["input_tensors"], f"the input of {owner}"))


def _format(settings: object, what: str) -> tuple[str, bool]:
    """The format, and whether its scale is stored. NVFP4 comes as two stages: the elements', then the scales'."""
    stages = [table(stage, what) for stage in (settings if settings and isinstance(settings, list) else [settings])]
    first = stages[0]
    described = f"{word(first.get('dtype'))} {word(first.get('qscheme'))}"
    if described.endswith("per_group"):
        described += f" {first.get('group_size')}"
    elif described.endswith("per_block"):
        described += f" {first.get('block_size')}"
    format = _FORMATS.get(described)
    if format is None or (len(stages) > 1 and format != "nvfp4"):
        staged = f" in {len(stages)} stages" if len(stages) > 1 else ""
        raise CheckpointError(f"config.json gives {what} as {described}{staged}; only FP8, MX and NVFP4 are read")
    return format, not stages[-1].get("is_dynamic") and (format == "nvfp4" or format.endswith(":tensor"))


DIALECT = Dialect(name="quark", methods=("quark",), read=read)
