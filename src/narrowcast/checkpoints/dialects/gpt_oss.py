"""The MXFP4 dialect of gpt-oss: experts only, all of a layer's in one [E, N, K] tensor."""

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect, Layers, Stored, Writer
from narrowcast.checkpoints.reading import check_settings, take_weight
from narrowcast.errors import CheckpointError
from narrowcast.tensor import QTensor

MODEL_TYPE = "gpt_oss"
_BLOCK_BYTES = 16


def read(settings: Settings, contents: Contents) -> None:
    check_settings(settings, ("quant_method", "modules_to_not_convert", "dequantize"))
    tensors = contents.tensors
    for name in [name for name in tensors if name.endswith("_blocks")]:
        stem, blocks = name.removesuffix("_blocks"), tensors[name]
        if stem in tensors:
            raise CheckpointError(f"{stem} is there both quantized and unquantized")
        if blocks.ndim != 4 or blocks.shape[-1] != _BLOCK_BYTES:
            raise CheckpointError(f"{name} must have shape [experts, N, K/32, 16], not {tuple(blocks.shape)}")
        tensors[name] = blocks.flatten(-2)
        tensors[stem] = take_weight(tensors, "mxfp4", name, f"{stem}_scales", ranks=(3,))


def encode(name: str, weight: QTensor, scheme: Scheme, input_scale: Tensor | None) -> Stored:
    blocks = torch.unflatten(weight.codes, -1, (-1, _BLOCK_BYTES))
    return {f"{name}_blocks": blocks, f"{name}_scales": weight.scales.view(torch.uint8)}


def describe(layers: Layers) -> Settings:
    return {"quant_method": "mxfp4", "modules_to_not_convert": layers.ignore + layers.dense_experts}


DIALECT = Dialect(
    name="gpt-oss",
    methods=("mxfp4",),
    read=read,
    writer=Writer(
        weight_formats=("mxfp4",),
        nearest_scheme=lambda scheme: Scheme("mxfp4"),
        encode=encode,
        describe=describe,
        ranks=(3,),
        model_type=MODEL_TYPE,
    ),
)
