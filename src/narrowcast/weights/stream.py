"""The one way from a checkpoint, or a dense model, to packed weights: read one, round it, hand it on, drop it.

`quantize_model`, `load_into`, `load`, `from_pretrained`, `convert` and vLLM's plugin each say where the weights come
from (sources.py) and which are to be rounded (planning.py). They then install them, or write them to files.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import Recipe
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import set_origin
from narrowcast.models.weights import Rounding, owner_of, quantized_weights
from narrowcast.tensor import QTensor, stored_parts, wrap
from narrowcast.weights.packing import attach_bound, pack_weight, warn_of_plain_inputs
from narrowcast.weights.recipes import RecipeChooser
from narrowcast.weights.sources import Source


class Place(NamedTuple):
    """Where a weight is to be. None leaves it as its source has it."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    running_device: torch.device | None = None  # where it is rounded and multiplied, if it is kept elsewhere


class Weight(NamedTuple):
    keys: list[str]  # several if they are tied
    tensor: Tensor  # in the parameter's shape; a QTensor if it was packed, or has been rounded
    recipe: Recipe | None  # the checkpoint's, for the layer's input
    rounding: Rounding | None


def stream(
    sources: Mapping[str, Source],
    roundings: Mapping[str, Rounding],
    place_of: Callable[[str], Place] = lambda key: Place(),
    with_recipes: bool = False,
    are_fused: bool = False,
) -> Iterator[Weight]:
    """In the order of `sources`. Keys with one source, rounding and device come as one weight.

    Weights that `are_fused` into one matrix share NVFP4's global scale; otherwise their keys tell which do.
    """
    alike: dict[tuple[Source, Rounding | None, torch.device | None], list[str]] = {}
    for key, source in sources.items():
        alike.setdefault((source, roundings.get(key), place_of(key).device), []).append(key)
    tied = {keys[0]: keys for keys in alike.values()}

    def read(key: str) -> Tensor | Iterator[Tensor]:
        device, dtype, running_device = place_of(key)
        return sources[key].dense(running_device or device, dtype)

    to_round = {key: roundings[key] for key in tied if key in roundings and not sources[key].format}
    rounded = quantized_weights(to_round, read, are_fused)
    for key, keys in tied.items():
        source, (device, dtype, _) = sources[key], place_of(key)
        tensor: Tensor
        if key in to_round or source.format:
            tensor = _placed(next(rounded)[1] if key in to_round else source.packed(), device, dtype)
        else:
            values = source.dense(device, dtype)
            tensor = values if isinstance(values, Tensor) else torch.stack(list(values))
        yield Weight(keys, tensor, source.recipe() if with_recipes else None, roundings.get(key))


def _placed(weight: QTensor, device: torch.device | None, dtype: torch.dtype | None) -> QTensor:
    if dtype not in (None, weight.dtype):  # `to` would copy the codes
        weight = wrap(stored_parts(weight), weight.block_dim, dtype or weight.dtype)
    return cast(QTensor, weight.to(device))


def install(
    model: nn.Module, weight: Weight, chooser: RecipeChooser, running_device: torch.device | None = None
) -> None:
    """Make it the model's parameter, under each of its keys."""
    tensor, recipe, rounding = weight.tensor, weight.recipe, weight.rounding
    for key in weight.keys:
        module, name = owner_of(model, key)
        if isinstance(tensor, QTensor):
            op, format = "linear" if input_dim(module) else "grouped_linear", (rounding or tensor).format
            activations, scale = chooser.running(recipe, op, format, running_device or tensor.device)
            if activations is not None and recipe is not None:
                warn_of_plain_inputs({key.rpartition(".")[0]: module})
            pack_weight(module, name, tensor, activations, scale)
            set_origin(module, name, format, recipe, rounding.rule if rounding else None)
            if activations is not None and recipe is not None and recipe.bound is not None:
                attach_bound(module)
        elif isinstance(own := getattr(module, name), nn.Parameter) and not isinstance(tensor, nn.Parameter):
            setattr(module, name, nn.Parameter(tensor, own.requires_grad))
        else:
            setattr(module, name, tensor)
        tensor = getattr(module, name)  # for the next key to share
