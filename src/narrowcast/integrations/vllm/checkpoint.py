"""The stream of a checkpoint's weights, as the named tensors that vLLM's models load. Packed ones are QTensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.checkpoints import stacks
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents, Recipe
from narrowcast.checkpoints.reading import layer_of
from narrowcast.errors import CheckpointError
from narrowcast.formats.surgery import take_rows
from narrowcast.tensor import QTensor, canonical_parts, stored_parts, wrap
from narrowcast.weights.sources import own_sources
from narrowcast.weights.stream import stream

# The names under which vLLM's gpt-oss takes one expert at a time.
_GPT_OSS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


class Inputs(NamedTuple):
    """What a checkpoint says of a layer's input."""

    recipe: Recipe | None = None
    factors: Tensor | None = None  # one a column, to multiply it by


def inputs_of(weight: Tensor) -> Inputs:
    return getattr(_memory(weight), "inputs", Inputs()) if isinstance(weight, QTensor) else Inputs()


def _attach(weight: QTensor, inputs: Inputs) -> None:
    """vLLM renames a weight and takes views of it on the way to its layer. Only its memory gets there unchanged."""
    vars(_memory(weight))["inputs"] = inputs


def _memory(weight: QTensor) -> torch.UntypedStorage:
    return stored_parts(weight).codes.untyped_storage()


def named_weights(contents: Contents) -> Iterator[tuple[str, Tensor]]:
    # vLLM's layers hold all the tensors at once, too many to map each one's file anew.
    contents = replace(contents, tensors=contents.tensors | contents.kv_scales, file_of={})
    factors = {name: contents.tensors.pop(layer_of(name) + INPUT_FACTORS, None) for name in contents.packed}
    is_gpt_oss = contents.config.get("model_type") == "gpt_oss"
    # In order, since vLLM holds back a layer that it reloads until all its tensors have come.
    for (name,), tensor, recipe, _ in stream(dict(sorted(own_sources(contents).items())), {}, with_recipes=True):
        if isinstance(tensor, QTensor):
            _attach(tensor, Inputs(recipe, factors[name]))
        experts, _, part = name.rpartition(".")
        if is_gpt_oss and experts.endswith(".experts") and part in _GPT_OSS:
            yield from ((f"{experts}.{index}.{_GPT_OSS[part]}", each) for index, each in enumerate(tensor.unbind()))
        elif isinstance(tensor, QTensor) and experts.endswith(".experts") and part in stacks.MATRICES:
            # Given a whole stack, some of vLLM's models would transpose it, as their dense checkpoints need.
            cuts = stacks.cuts((stacks.matrices_of(name, index) for index in range(len(tensor))), tensor.shape[1])
            yield from ((matrix, tensor[index][rows]) for matrix, index, rows in cuts)
        else:
            yield name, tensor


def with_rows_moved(move: Callable[[str, Tensor], tuple[str, Tensor]], name: str, weight: Tensor) -> tuple[str, Tensor]:
    """`move` reorders a plain matrix's rows, by views that a QTensor lacks. It shows us how, on their numbers."""
    if not isinstance(weight, QTensor):
        return move(name, weight)
    numbers = torch.arange(len(weight), device="cpu")[:, None]
    name, order = move(name, numbers)
    if order is numbers:
        return name, weight
    moved = wrap(take_rows(canonical_parts(weight), order.flatten().to(weight.device)), -1, weight.dtype)
    _attach(moved, inputs_of(weight))
    return name, moved


def outline(contents: Contents) -> dict[str, str]:
    """All that a model's buffers and compiled graphs depend on, by tensor."""
    described = {}
    for name, tensor in (contents.tensors | contents.kv_scales).items():
        described[name] = f"{getattr(tensor, 'format', 'unquantized')} {tuple(tensor.shape)}"
        if recipe := contents.recipes.get(name):
            described[name] += f" with {'dynamic' if recipe.scale is None else 'static'} {recipe.format} activations"
            described[name] += "" if recipe.bound is None else f" within {recipe.bound}"
    return described


def check_can_replace(old: dict[str, str], new: dict[str, str]) -> None:
    """vLLM cannot undo a reload that fails half way, so a checkpoint that does not fit is refused before it starts."""
    for name in sorted(old.keys() | new.keys()):
        if (was := old.get(name, "absent")) != (found := new.get(name, "absent")):
            raise CheckpointError(f"cannot reload in place: {name} is {found}, but the running model's is {was}")
