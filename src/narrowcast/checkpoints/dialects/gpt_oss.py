"""The MXFP4 dialect of gpt-oss: experts only, all of a layer's in one [E, N, K] tensor."""

import torch
from torch import Tensor

from narrowcast.checkpoints import stacks
from narrowcast.checkpoints.contents import Contents, Scheme, Settings
from narrowcast.checkpoints.dialect import Dialect, Layers, Stored, Writer
from narrowcast.checkpoints.reading import beside, check_settings, take, take_weight
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.surgery import take_rows
from narrowcast.tensor import QTensor, canonical_parts, wrap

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


def stack_experts(contents: Contents) -> None:
    """AutoRound gives each expert three linear layers. The model has stacks, where gate's and up's rows take turns."""
    tensors = contents.tensors
    for stack, found in stacks.separate_experts(list(tensors)).items():
        if stack in tensors or f"{stack}_bias" in tensors:
            raise CheckpointError(f"{stack} or its bias is there whole, beside {found[0]}")
        count = ceil_div(len(found), len(stacks.matrices_of(stack, 0)))
        weights = [stacks.matrices_of(stack, expert) for expert in range(count)]
        whole = _in_turns(tensors, weights)
        tensors[stack] = whole if isinstance(whole, QTensor) else whole.mT
        tensors[f"{stack}_bias"] = _in_turns(tensors, [[beside(name, "bias") for name in own] for own in weights])
        recipes = [[contents.recipes.pop(name, None) for name in own] for own in weights]
        if recipe := stacks.joined_recipe(stack, recipes):
            contents.recipes[stack] = recipe


def _in_turns(tensors: dict[str, Tensor], by_expert: list[list[str]]) -> Tensor:
    named = {name: take(tensors, name) for own in by_expert for name in own}
    kinds = {name: (each.shape, each.dtype, getattr(each, "format", None)) for name, each in named.items()}
    if others := [name for name in kinds if kinds[name] != kinds[by_expert[0][0]]]:
        raise CheckpointError(f"{by_expert[0][0]} and {others[0]} differ in shape or format, but run as one matmul")
    rows = torch.cat(list(named.values()))
    order = torch.arange(len(rows), device=rows.device).view(len(by_expert), len(by_expert[0]), -1).mT.flatten()
    moved = wrap(take_rows(canonical_parts(rows), order), -1, rows.dtype) if isinstance(rows, QTensor) else rows[order]
    return moved.view(len(by_expert), -1, *rows.shape[1:])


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
