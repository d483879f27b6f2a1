"""Intel AutoRound's dialect. It names tensors as compressed-tensors does, so its NVFP4 global scales are divisors."""

import re

import torch

from narrowcast.checkpoints import reading, rotations
from narrowcast.checkpoints.contents import INPUT_ROTATION, Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.dialects import auto_round_rotations
from narrowcast.checkpoints.dialects.compressed_tensors import invert_divisors
from narrowcast.checkpoints.limits import Patterns
from narrowcast.checkpoints.reading import beside, table, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import FORMATS

NAME = "auto-round"

_FLOAT_TYPE = re.compile(r"(mx_fp|nv_fp|fp)")
# By the start of data_type, bits and group_size.
_FORMATS = {
    "fp 8 0": "fp8_e4m3:tensor",
    "fp 8 -1": "fp8_e4m3:row",
    "fp 8 128": "fp8_e4m3:1x128",
    "fp 8 [128, 128]": "fp8_e4m3:128x128",
    "mx_fp 8 32": "mxfp8",
    "mx_fp 4 32": "mxfp4",
    "nv_fp 4 16": "nvfp4",
}
_KNOWN = (
    *(prefix + key for prefix in ("", "act_") for key in ("bits", "data_type", "group_size", "sym")),
    *("quant_method", "packing_format", "extra_config", "act_dynamic", "activation_scheme", "fmt", "weight_block_size"),
    *(f"static_{part}_{key}" for part in ("kv", "attention") for key in ("dtype", "granularity")),
    *("ignored_layers", "block_name_to_quantize", "to_quant_block_names", "autoround_version", "provider"),
    "rotation_config",
    # How it was tuned.
    *("amp", "batch_size", "dataset", "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "lr"),
    *("gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "minmax_lr", "nsamples", "scale_dtype", "seqlen"),
)


def integer_scheme(settings: Settings) -> str | None:
    overrides = settings.get("extra_config")
    for own in (settings, *(overrides.values() if isinstance(overrides, dict) else ())):
        entry = settings | table(own, "extra_config")
        if "int" in word(entry.get("data_type", "int")) and entry.get("bits") not in (16, 32):
            return f"{entry.get('bits')!s:.8}-bit {word(entry.get('data_type', 'int')):.40}"
    return None


def read(settings: Settings, contents: Contents) -> None:
    reading.check_settings(settings, _KNOWN)
    tensors, overrides = contents.tensors, table(settings.get("extra_config") or {}, "extra_config")
    patterns = Patterns(key for key in overrides if ".*" in key)
    for codes in [name for name in tensors if name.endswith(".weight_packed")] + reading.narrow_weights(tensors):
        name, layer = codes.removesuffix("_packed"), codes.rpartition(".")[0]
        if name != codes and name in tensors:
            raise CheckpointError(f"{layer} has both weight and weight_packed")
        scheme = _scheme(
            settings | (overrides.get(layer) or overrides.get(patterns.first_match(layer) or "", {})), layer
        )
        if name == codes and reading.is_left_in_block_fp8(tensors, name, scheme.weights):
            continue
        format, scales = scheme.weights, reading.spelling(tensors, f"{name}_scale", f"{name}_scale_inv")
        if format.startswith("fp8") and tensors[codes].dtype == torch.float8_e5m2:
            format = format.replace("e4m3", "e5m2")
        if format.endswith(":1x128") and scales in tensors and tensors[codes].ndim == 2:  # it flattens their grid
            rows, cols = FORMATS[format].scales_shape(tuple(tensors[codes].shape))
            if tensors[scales].shape == (rows * cols,):
                tensors[scales] = tensors[scales].view(rows, cols)
        invert_divisors(contents, name)
        tensors[name] = reading.take_weight(tensors, format, codes, scales, f"{name}_global_scale", ranks=(2,))
        input_scale = beside(name, "input_global_scale" if scheme.activations == "nvfp4" else "input_scale")
        reading.take_recipe(contents, name, scheme.activations, input_scale if scheme.is_static else None)
    for part in ("input_scale", "input_global_scale"):
        reading.drop_input_scales(contents, part)
    reading.take_kv_scales(contents, "([kvq])_scale")
    rotations.check_has_none(contents)
    if settings.get("rotation_config"):
        auto_round_rotations.take(table(settings["rotation_config"], "rotation_config"), contents)


def _scheme(entry: Settings, layer: str) -> Scheme:
    weights = _format(entry, "", f"the weight of {layer}")
    if entry.get("act_bits") in (None, 16, 32):
        return Scheme(weights)
    inputs = _format(entry, "act_", f"the input of {layer}")
    if inputs == "nvfp4":
        return Scheme(weights, inputs, is_static="static_gs" in word(entry.get("act_data_type")))
    return Scheme(weights, inputs, is_static=inputs.endswith(":tensor") and entry.get("act_dynamic") is False)


def _format(entry: Settings, prefix: str, what: str) -> str:
    kind, bits, size = (entry.get(prefix + key, entry.get(key)) for key in ("data_type", "bits", "group_size"))
    family = _FLOAT_TYPE.match(word(kind))
    if (format := _FORMATS.get(f"{family and family[1]} {bits} {size}")) is None:
        raise CheckpointError(
            f"config.json gives {what} as {kind!s:.40} of {bits!s:.8} bits in groups of {size!s:.20}; "
            f"those read are {', '.join(_FORMATS.values())}"
        )
    return format


DIALECT = Dialect(name=NAME, methods=(NAME,), transforms=(INPUT_ROTATION,), integer_scheme=integer_scheme, read=read)
