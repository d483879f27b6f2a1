"""narrowcast.save, and the same tensors for save_pretrained."""

import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from narrowcast.checkpoints import files, output, shards, stacks, writing
from narrowcast.checkpoints.contents import ROTATIONS, Contents, Recipe, Settings
from narrowcast.checkpoints.dialects import DEFAULT_DIALECT
from narrowcast.checkpoints.reading import beside
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.integrations.transformers import ties
from narrowcast.integrations.transformers.tensor_names import ToFiles, is_a, is_transformers
from narrowcast.models.experts import QuantizedExperts, scale_buffer
from narrowcast.models.packed import Origin, PackedModule
from narrowcast.models.smoothed import smoothing_metadata
from narrowcast.models.weights import is_input_scale, owner_of, weight_dims
from narrowcast.tensor import QTensor, stored_parts
from narrowcast.training.aware import as_stored

if TYPE_CHECKING:
    from diffusers import ConfigMixin


def save(
    model: nn.Module, path: str | os.PathLike[str], dialect: str | None = None, *, overwrite: bool = False
) -> None:
    """Write a model to a new folder, in a dialect that other tools read.

    The dialects are "compressed-tensors", "modelopt", "gpt-oss" and "comfyui"; for the last, `path` may be one
    .safetensors file. The default is the first, or gpt-oss's own for its MXFP4 experts. Nothing is requantized.
    The output appears whole or not at all. `overwrite` replaces an earlier checkpoint.
    """
    tensors = ModelTensors(as_stored(model))
    encoder = tensors.encoder(dialect)
    is_file, model = encoder.writes_one_file(path), tensors.model
    destination = output.checked_destination(path, overwrite, is_file=is_file)
    with output.drafted(destination, overwrite, is_file=is_file) as draft:
        if is_transformers(model) and model.can_generate():
            model.generation_config.to_json_file(draft / files.GENERATION_CONFIG)
        shards.write(draft, encoder, tensors.contents, tensors, tensors.facts)


class ModelTensors:
    """A model's tensors by their names in a file. Each weight's recipe is in `contents` by the time it comes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model = _checked(model)
        state, config = _saved_state(model), _config(model)
        self._origins = {key: _origin(model, key, each) for key, each in state.items() if isinstance(each, QTensor)}
        self.config_changes: Settings = {}  # from the model's own config, and from its text_config
        if is_transformers(model):  # one of each tied pair is saved, unless any pair has come apart
            tied = {key: to for key, to in ties.declared(model).items() if key != to and {key, to} <= state.keys()}
            with_recipes = {key for key, origin in self._origins.items() if origin.recipe}
            if any(key in with_recipes or ties.differ(state[key], state[to]) for key, to in tied.items()):
                self.config_changes, tied = ties.untie(model, config), {}
            state = {key: tensor for key, tensor in state.items() if key not in tied}
        self._packed = {key: tensor for key, tensor in state.items() if isinstance(tensor, QTensor)}
        self._state, self._files, self._keeps_stacks = state, ToFiles(model, self._packed), False
        self._carried: Contents = getattr(model, "carried_tensors", None) or Contents({})
        kv_scales = {
            _uncompiled(f"{path}.{part}"): scale
            for path, module in model.named_modules()
            for part, scale in getattr(module, "kv_scales", {}).items()
        }
        kv_scales = {name: kv_scales[key] for key, name in self._files.names(kv_scales).items()}
        self.contents = Contents({}, dict(self._carried.recipes), kv_scales | self._carried.kv_scales, config=config)
        self.contents.metadata, self.facts = smoothing_metadata(model), self._files.facts()

    def encoder(self, dialect: str | None) -> writing.Encoder:
        """For the dialect so named, or else the usual one for this model. The tensors will come as it needs them."""
        are_plain = not any(origin.recipe for origin in self._origins.values()) and not self.contents.kv_scales
        weights = (*self._packed.values(), *self._carried.packed.values())
        usual = writing.usual_dialect(self.contents.config, weights) if are_plain else DEFAULT_DIALECT
        encoder = writing.Encoder(writing.dialect_to_write(dialect or usual))
        self._keeps_stacks = 2 not in encoder.writer.ranks
        return encoder

    def flattened(self) -> tuple[dict[str, Tensor], Settings | None, dict[str, str]]:
        """For save_pretrained: plain tensors by their final names, the quantization_config, and the files' metadata."""
        encoder, contents = self.encoder(None), self.contents
        stored, metadata = writing.parted(encoder.encode_all(contents, self))
        settings = encoder.finish(contents.config, self.facts).get("quantization_config")
        return shards.unshared(stored), settings, contents.metadata | metadata

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        plain = {key: tensor.detach() for key, tensor in self._state.items() if key not in self._packed}
        for key, name in self._files.names(self._packed).items():
            (module, leaf), weight = owner_of(self.model, key), self._packed[key]
            if weight.block_dim != weight_dims(module).get(leaf, -1):
                raise UnsupportedError(f"{key} has its blocks along dim {weight.block_dim}, which no dialect can say")
            cuts = [] if self._keeps_stacks else self._files.cuts(key, name, stored_parts(weight).shape)
            format, recipe, _ = self._origins[key]
            yield from stacks.as_stored(self.contents, name, weight, cuts, format, recipe).items()
            for end in (end for end in ROTATIONS if weight.ndim == 3 and beside(key, end[1:]) in plain):
                if not cuts:
                    raise UnsupportedError(f"{key} is rotated as it runs, which no dialect can say of a whole stack")
                rotation = plain.pop(beside(key, end[1:]))
                yield from ((beside(matrix, end[1:]), rotation) for matrix, _, _ in cuts)
        yield from self._files.plain(plain).items()
        yield from self._carried.tensors.items()


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if any(hasattr(weight, "placements") for weight in model.parameters()):
        raise UnsupportedError("the model is sharded; load its full state dict into an unsharded one, and save that")
    if any(isinstance(weight, QTensor) for weight in model.parameters(recurse=False)):
        raise ArgumentError("dialects name a layer by its path; put a bare layer in a container such as nn.Sequential")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ArgumentError("the model holds PEFT adapters; save those with save_pretrained, or merge them first")
    return model


def _uncompiled(key: str) -> str:
    return key.replace("._orig_mod.", ".")


def _saved_state(model: nn.Module) -> dict[str, Tensor]:
    """Without what a recipe holds."""
    state = model.state_dict(keep_vars=True)
    if odd := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise UnsupportedError(f"{odd[0]} is a {type(state[odd[0]]).__name__}, but safetensors holds only tensors")
    return {_uncompiled(key): tensor for key, tensor in state.items() if not is_input_scale(model, key)}


def _config(model: nn.Module) -> Settings:
    if is_transformers(model):
        config: Settings = json.loads(model.config.to_json_string())
        config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    else:
        config = json.loads(cast("ConfigMixin", model).to_json_string()) if is_a(model, "ConfigMixin") else {}
    for holder in filter(None, (config, config.get("text_config"))):
        holder.pop("quantization_config", None)
    return config


def _origin(model: nn.Module, key: str, weight: QTensor) -> Origin:
    """With the recipe that runs, or else the checkpoint's."""
    module, name = owner_of(model, key)
    origin: Origin = getattr(module, "origins", {}).get(name, Origin(weight.format))
    if (format := module.activations_of(name) if isinstance(module, PackedModule) else None) is None:
        return origin
    scale = getattr(module, scale_buffer(name) if isinstance(module, QuantizedExperts) else "activation_scale")
    known = origin.recipe if origin.recipe and origin.recipe.format == format else Recipe(format, None)
    return origin._replace(recipe=known if scale is None else known._replace(scale=scale))
