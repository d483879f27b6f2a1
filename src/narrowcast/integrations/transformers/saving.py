"""narrowcast.save"""

import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.checkpoints import output, writing
from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.surgery import scaled_by_row
from narrowcast.models.experts import QuantizedExperts, scale_buffer
from narrowcast.models.packed import Origin, PackedModule
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.transforms.parameters import owner_of


def save(
    model: nn.Module, path: str | os.PathLike[str], dialect: str = "compressed-tensors", *, overwrite: bool = False
) -> None:
    """Write a model to a new folder, in a dialect that other tools read: "compressed-tensors", "modelopt" or "gpt-oss".

    Nothing is requantized. The folder appears whole or not at all. `overwrite` replaces an earlier checkpoint.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if any(hasattr(weight, "placements") for weight in model.parameters()):
        raise UnsupportedError("the model is sharded; load its full state dict into an unsharded one, and save that")
    if any(isinstance(weight, QTensor) for weight in model.parameters(recurse=False)):
        raise ArgumentError("dialects name a layer by its path; put a bare layer in a container such as nn.Sequential")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ArgumentError("the model holds PEFT adapters; save those with save_pretrained, or merge them first")
    writer, destination = writing.writer_for(dialect), output.checked_destination(path, overwrite)
    kv_scales = {
        f"{name}.{part}": scale
        for name, module in model.named_modules()
        for part, scale in getattr(module, "kv_scales", {}).items()
    }
    contents = Contents({}, kv_scales=_as_in_files(model, kv_scales), config=_config(model))
    with output.drafted(destination, overwrite) as draft:
        if _is_transformers(model) and model.can_generate():  # type: ignore[operator]
            model.generation_config.to_json_file(draft / "generation_config.json")  # type: ignore[union-attr, operator]
        writing.write(draft, writer, contents, _tensors(model, contents.recipes))


def _is_transformers(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def _config(model: Any) -> dict[str, Any]:
    if not _is_transformers(model):
        return {}
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    head = model.get_output_embeddings()
    if head is not None and isinstance(head.weight, QTensor):
        config["tie_word_embeddings"] = False
    return config | {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}


def _as_in_files(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames some tensors, and stacks experts, as it loads."""
    tensors = {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}  # compiled blocks
    if not _is_transformers(model) or not tensors:
        return tensors
    loading = extras.require("transformers.core_model_loading", "transformers")
    return dict(loading.revert_weight_conversion(model, tensors))


def _tensors(model: nn.Module, recipes: dict[str, Recipe]) -> Iterator[tuple[str, Tensor]]:
    """By their names in the file. Each weight's recipe is in `recipes` by the time it is yielded."""
    state = model.state_dict(keep_vars=True)
    tied = getattr(model, "all_tied_weights_keys", {})
    plain = {}
    for key, tensor in state.items():
        if isinstance(tensor, QTensor):
            for name, weight, recipe in _pieces(model, key, tensor):
                recipes.update({name: recipe} if recipe else {})
                yield name, weight
        elif not key.endswith("activation_scale") and state.get(tied.get(key, "")) is not tensor:
            plain[key] = tensor.detach()
    yield from _as_in_files(model, plain).items()


def _pieces(model: nn.Module, key: str, weight: QTensor) -> Iterator[tuple[str, QTensor, Recipe | None]]:
    """A parameter as the file has it: whole, or a matrix for each expert's gate, up and down."""
    module, name = owner_of(model, key)
    origin = getattr(module, "origins", {}).get(name, Origin(weight.format))
    recipe = _recipe(module, name, origin)
    if isinstance(module, QuantizedExperts) and module.is_transposed:
        weight = weight.transpose(1, 2)  # type: ignore[assignment]
    weight = wrap(canonical_parts(weight), weight.block_dim, weight.dtype)
    # Undoing transformers' conversions on the rows' numbers tells which rows go where.
    rows = weight.shape[-2]
    numbers = torch.arange(weight.shape[:-1].numel()).view(*weight.shape[:-1], 1).expand(*weight.shape[:-1], 2)
    pieces = _as_in_files(model, {key: numbers})
    for piece_name, piece in pieces.items():
        if piece.shape == numbers.shape and torch.equal(piece, numbers):
            yield piece_name, _in_format(weight, origin.format), recipe
            continue
        expert, start = divmod(int(piece.flatten()[0]), rows)
        if weight.ndim != 3 or not torch.equal(piece, numbers[expert, start : start + len(piece)]):
            raise UnsupportedError(f"{key} is quantized, but transformers has to rearrange it as it saves")
        own = recipe if recipe is None or recipe.scale is None else Recipe(recipe.format, recipe.scale[expert])
        yield piece_name, _in_format(weight[expert][start : start + len(piece)], origin.format), own  # type: ignore[arg-type]


def _recipe(module: nn.Module, name: str, origin: Origin) -> Recipe | None:
    """The one that runs, or else the checkpoint's."""
    format = module.activations_of(name) if isinstance(module, PackedModule) else None
    if format is None:
        return origin.recipe
    scale = getattr(module, scale_buffer(name) if isinstance(module, QuantizedExperts) else "activation_scale")
    if scale is None and origin.recipe is not None and origin.recipe.format == format:
        return origin.recipe
    return Recipe(format, scale)


def _in_format(weight: QTensor, format: str) -> QTensor:
    """Undo the repeating of FP8 scales that joining needed, if they are repeats still."""
    parts, wanted = canonical_parts(weight), FORMATS[format]
    if parts.format == wanted or parts.format.element != wanted.element or weight.ndim != 2:
        return weight
    scales = parts.scales[:: wanted.block_rows] if wanted.reach == "block" else parts.scales.flatten()[0]
    coarse = parts._replace(format=wanted, scales=scales)
    fits = scales.shape == wanted.scales_shape(parts.shape) and torch.equal(scaled_by_row(coarse).scales, parts.scales)
    return wrap(coarse, weight.block_dim, weight.dtype) if fits else weight
