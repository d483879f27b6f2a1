"""The FP8 dialect of DeepSeek and transformers. Despite its name, weight_scale_inv multiplies."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.reading import narrow_layers, take_kv_scales, take_recipe, take_weight, word
from narrowcast.errors import CheckpointError

NAME = "fp8"

# The block size comes from the config: with partial blocks at the edges, shape / grid would be wrong.
_FORMATS_BY_BLOCK = [
    (None, "fp8_e4m3:tensor", "fp8_e4m3:tensor"),
    ([128, 128], "fp8_e4m3:128x128", "fp8_e4m3:1x128"),
    ([1, 128], "fp8_e4m3:1x128", "fp8_e4m3:1x128"),
    ([1, 32], "mxfp8", "mxfp8"),
]


def read(settings: dict[str, Any], contents: Contents) -> None:
    tensors = contents.tensors
    weights, dynamic = _formats(settings, has_inverse=any(name.endswith("_scale_inv") for name in tensors))
    scheme = word(settings.get("activation_scheme", "dynamic"))
    if scheme not in ("dynamic", "static"):
        raise CheckpointError(f"config.json has activation_scheme {scheme!r}, which is neither dynamic nor static")
    for layer in narrow_layers(tensors):
        name, format = f"{layer}.weight", weights
        if word(settings.get("expert_dtype")) == "fp4" and tensors[name].dtype in (torch.int8, torch.uint8):
            tensors[name], format = tensors[name].view(torch.uint8), "mxfp4"
        scales_name = _spelling(tensors, layer, "weight_scale_inv", "weight_scale")
        tensors[name] = take_weight(tensors, format, name, scales_name)
        if scheme == "static":
            take_recipe(
                contents, layer, "fp8_e4m3:tensor", _spelling(tensors, layer, "activation_scale", "input_scale")
            )
        else:
            take_recipe(contents, layer, dynamic, None)
    take_kv_scales(contents, "(kv?|v)_scale")


def _formats(settings: dict[str, Any], has_inverse: bool) -> tuple[str, str]:
    if word(settings.get("fmt") or "e4m3") != "e4m3":
        raise CheckpointError(f"config.json has fmt {settings['fmt']!r}; only e4m3 is read")
    # transformers' default is 128x128. Older files, with a weight_scale a tensor, have no such key.
    block = settings.get("weight_block_size", [128, 128] if has_inverse else None)
    for size, weights, activations in _FORMATS_BY_BLOCK:
        if block == size:
            return weights, activations
    raise CheckpointError(f"config.json has weight_block_size {block!r}; those read are 128x128, 1x128, 1x32 and null")


def _spelling(tensors: dict[str, Tensor], layer: str, usual: str, older: str) -> str:
    return f"{layer}.{older if f'{layer}.{older}' in tensors else usual}"
