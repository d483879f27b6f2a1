"""The FP8 dialect of DeepSeek, Mistral, MiniMax and transformers. Despite its name, weight_scale_inv multiplies."""

import torch

from narrowcast.checkpoints import reading, stacks
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.checkpoints.reading import beside, spelling, word
from narrowcast.errors import CheckpointError

_BY_TENSOR = "fp8_e4m3:tensor"
# The block size comes from the config: with partial blocks at the edges, shape / grid would be wrong.
_FORMATS_BY_BLOCK = [
    (None, _BY_TENSOR, _BY_TENSOR),
    ([128, 128], "fp8_e4m3:128x128", "fp8_e4m3:1x128"),
    ([1, 128], "fp8_e4m3:1x128", "fp8_e4m3:1x128"),
    ([1, 32], "mxfp8", "mxfp8"),
    ([32, 32], "mxfp8", "mxfp8"),
]
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_OF_LAYOUT = ("activation_scheme", "weight_block_size", "fmt", "scale_fmt", "expert_dtype")
KNOWN = (
    *(*_OF_LAYOUT, "quant_method", "dequantize"),
    *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "kv_cache_scheme"),
)


def read(settings: Settings, contents: Contents) -> None:
    reading.check_settings(settings, KNOWN)
    tensors = contents.tensors
    stacks.untranspose(tensors, *_SCALE_SUFFIXES)
    scales = {
        name: spelling(
            tensors, *(name + end for end in _SCALE_SUFFIXES), beside(name, "scale"), beside(name, "qscale_weight")
        )
        for name in reading.narrow_weights(tensors, *_SCALE_SUFFIXES)
    }
    block = _block_size(settings, any(scale.endswith(("_inv", ".scale")) for scale in scales.values()))
    weights, dynamic = _formats(settings, block)
    scheme = word(settings.get("activation_scheme", "dynamic"))
    if scheme not in ("dynamic", "static"):
        raise CheckpointError(f"config.json has activation_scheme {scheme!r}, which is neither dynamic nor static")
    has_fp4 = word(settings.get("expert_dtype") or contents.config.get("expert_dtype")) == "fp4"
    for name, scale in scales.items():
        if block and scale.endswith(".weight_scale") and tensors[scale].ndim < 2:  # an embedding, in transformers
            tensors[name] = reading.take_weight(tensors, _BY_TENSOR, name, scale)
            continue
        format, rows = weights, reading.listed(block)[0] if block else 1
        if has_fp4 and tensors[name].dtype in (torch.int8, torch.uint8):
            tensors[name], format, rows = tensors[name].view(torch.uint8), "mxfp4", 1
        if format.startswith("mx"):
            reading.as_mx_scales(tensors, name, scale, rows)
        tensors[name] = reading.take_weight(tensors, format, name, scale)
        if scheme == "static":
            names = (beside(name, part) for part in ("activation_scale", "input_scale", "qscale_act"))
            reading.take_recipe(contents, name, _BY_TENSOR, spelling(tensors, *names))
        else:
            reading.take_recipe(contents, name, dynamic, None)
    for part in ("activation_scale", "qscale_act"):
        reading.drop_input_scales(contents, part)
    reading.take_kv_scales(contents, "(kv?|v|q|prob)_scale")


def read_what_is_left(settings: Settings, contents: Contents) -> None:
    """The layers that another dialect's writer copied from a model in this one."""
    tensors = contents.tensors
    if any(reading.is_left_in_block_fp8(tensors, name) for name in reading.narrow_weights(tensors, "_scale_inv")):
        read({key: settings[key] for key in ("quant_method", *_OF_LAYOUT) if key in settings}, contents)


def _block_size(settings: Settings, has_inverse: bool) -> object:
    """transformers' default is 128x128. Older files, with a weight_scale a tensor, have no such key."""
    default = [1, 32] if word(settings.get("quant_method")) == "mxfp8" else [128, 128] if has_inverse else None
    return settings.get("weight_block_size", default)


def _formats(settings: Settings, block: object) -> tuple[str, str]:
    if word(settings.get("fmt") or "e4m3") not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise CheckpointError(f"config.json has fmt {settings['fmt']!r}; only e4m3 is read")
    for size, weights, activations in _FORMATS_BY_BLOCK:
        if repr(block) == repr(size):
            return weights, activations
    raise CheckpointError(
        f"config.json has weight_block_size {block!r:.80}; those read are 128x128, 1x128, 32x32, 1x32 and null"
    )


def mistral_settings(params: Settings) -> object:
    """What the params.json of Mistral's own layout says, as config.json would."""
    if not params.get("quantization"):
        return params.get("quantization_config")
    own = reading.table(params["quantization"], "quantization")
    if "qformat_weight" not in own:
        return own
    is_block = word(own.get("qscheme_weight")) == "block"
    return {
        "quant_method": "fp8",
        "fmt": word(own["qformat_weight"]).removeprefix("fp8_"),
        "activation_scheme": "dynamic" if word(own.get("qscheme_act")) in ("no_scales", "block") else "static",
        "weight_block_size": [own.get("block_size_out"), own.get("block_size_in")] if is_block else None,
    }


DIALECT = Dialect(name="fp8", methods=("fp8", "mxfp8"), read=read)
