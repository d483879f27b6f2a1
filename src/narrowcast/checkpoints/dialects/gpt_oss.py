"""The MXFP4 dialect of gpt-oss: experts only, all of a layer's in one [E, N, K] tensor."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Scheme
from narrowcast.checkpoints.reading import take_weight
from narrowcast.errors import CheckpointError
from narrowcast.tensor import QTensor

NAME = "gpt-oss"
WEIGHT_FORMATS = ("mxfp4",)
_BLOCK_BYTES = 16


def read(settings: dict[str, Any], contents: Contents) -> None:
    tensors = contents.tensors
    for name in [name for name in tensors if name.endswith("_blocks")]:
        stem, blocks = name.removesuffix("_blocks"), tensors[name]
        if stem in tensors:
            raise CheckpointError(f"{stem} is there both quantized and unquantized")
        if blocks.ndim != 4 or blocks.shape[-1] != _BLOCK_BYTES:
            raise CheckpointError(f"{name} must have shape [experts, N, K/32, 16], not {tuple(blocks.shape)}")
        tensors[name] = blocks.flatten(-2)
        tensors[stem] = take_weight(tensors, "mxfp4", name, f"{stem}_scales", rank=3)


def nearest_scheme(scheme: Scheme) -> Scheme:
    return Scheme("mxfp4")


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> dict[str, Tensor]:
    blocks = torch.unflatten(weight.codes, -1, (-1, _BLOCK_BYTES))
    return {f"{name}_blocks": blocks, f"{name}_scales": weight.scales.view(torch.uint8)}


def encode_kv_scale(name: str, scale: Tensor) -> dict[str, Tensor]:
    raise CheckpointError(f"the {NAME} dialect has no place for {name}")


def describe(schemes: dict[str, Scheme], ignore: list[str], has_kv_scales: bool) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
