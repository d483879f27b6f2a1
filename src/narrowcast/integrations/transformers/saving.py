"""narrowcast.save, and the same tensors for save_pretrained."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from narrowcast.checkpoints import files, output, shards, stacks, writing
from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.checkpoints.dialects import DEFAULT_DIALECT
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.integrations.transformers.tensor_names import ToFiles, is_a, is_transformers
from narrowcast.integrations.transformers.ties import declared, have_same_parts
from narrowcast.models.experts import QuantizedExperts, scale_buffer
from narrowcast.models.packed import Origin, PackedModule
from narrowcast.models.smoothed import smoothing_metadata
from narrowcast.models.weights import weight_dims
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.training.aware import as_stored
from narrowcast.weights.parameters import is_input_scale, owner_of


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
        if is_transformers(model) and model.can_generate():  # type: ignore[operator]
            model.generation_config.to_json_file(draft / files.GENERATION_CONFIG)  # type: ignore[union-attr, operator]
        shards.write(draft, encoder, tensors.contents, tensors, tensors.facts)


def flattened(
    model: nn.Module, dialect: str | None = None, state: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any] | None, dict[str, str]]:
    """What `save` writes: plain tensors by their final names, the quantization_config, and the files' metadata.

    `state` stands in for the model's state dict. The config also needs `config_changes`.
    """
    tensors = ModelTensors(model, state)
    encoder = tensors.encoder(dialect)
    stored, metadata = writing.parted(encoder.encode_all(tensors.contents, tensors))
    config = encoder.finish(tensors.contents.config, tensors.facts)
    return shards.unshared(stored), config.get("quantization_config"), tensors.contents.metadata | metadata


def config_changes(model: nn.Module) -> dict[str, Any]:
    """For the saved config, and for its text_config if it has one."""
    return untying(model) if _has_broken_ties(model, model.state_dict(keep_vars=True)) else {}


def untying(model: Any) -> dict[str, Any]:
    """Encoder-decoders keep the setting, since in T5's family it also scales the decoder's output."""
    return {} if getattr(model.config, "is_encoder_decoder", False) else {"tie_word_embeddings": False}


def change_config(config: dict[str, Any], changes: dict[str, Any]) -> None:
    for holder in (config, config.get("text_config")):
        if isinstance(holder, dict):
            holder.update(changes)


class ModelTensors:
    """A model's tensors by their names in a file. Each weight's recipe is in `contents` by the time it comes."""

    def __init__(self, model: nn.Module, state: Mapping[str, Tensor] | None = None) -> None:
        self._keeps_stacks = False
        self.model = model = _checked(model)
        self._state = _saved_state(model, model.state_dict(keep_vars=True) if state is None else state)
        self._packed = {key: tensor for key, tensor in self._state.items() if isinstance(tensor, QTensor)}
        self._files = ToFiles(model, self._packed)
        self._carried: Contents = getattr(model, "carried_tensors", None) or Contents({})
        kv_scales = {
            _uncompiled(f"{path}.{part}"): scale
            for path, module in model.named_modules()
            for part, scale in getattr(module, "kv_scales", {}).items()
        }
        kv_scales = {name: kv_scales[key] for key, name in self._files.names(kv_scales).items()}
        self.contents = Contents({}, dict(self._carried.recipes), kv_scales | self._carried.kv_scales)
        self.contents.metadata = smoothing_metadata(model)
        self.contents.config, self.facts = _config(model), self._files.facts()

    def encoder(self, dialect: str | None) -> writing.Encoder:
        """For the dialect so named, or else the usual one for this model. The tensors will come as it needs them."""
        encoder = writing.Encoder(writing.dialect_to_write(dialect or self._usual_dialect()))
        self._keeps_stacks = 2 not in encoder.writer.ranks
        return encoder

    def _usual_dialect(self) -> str:
        recipes = [self._recipe_of(key) for key in self._packed]
        are_plain = not any(recipes) and not self.contents.kv_scales
        weights = (*self._packed.values(), *self._carried.packed.values())
        return writing.usual_dialect(self.contents.config, weights) if are_plain else DEFAULT_DIALECT

    def _recipe_of(self, key: str) -> Recipe | None:
        module, leaf = owner_of(self.model, key)
        return _recipe(module, leaf, getattr(module, "origins", {}).get(leaf, Origin(self._packed[key].format)))

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for key, name in self._files.names(self._packed).items():
            for own_name, weight, recipe in self._pieces(key, name):
                self.contents.recipes.update({own_name: recipe} if recipe else {})
                yield own_name, weight
        plain = {key: tensor.detach() for key, tensor in self._state.items() if key not in self._packed}
        yield from self._files.plain(plain).items()
        yield from self._carried.tensors.items()

    def _pieces(self, key: str, name: str) -> Iterator[tuple[str, QTensor, Recipe | None]]:
        """A parameter as the file has it: whole, or a matrix for each expert's gate, up and down."""
        (module, leaf), weight = owner_of(self.model, key), self._packed[key]
        if weight.block_dim != weight_dims(module).get(leaf, -1):
            raise UnsupportedError(f"{key} has its blocks along dim {weight.block_dim}, which no dialect can say")
        origin = getattr(module, "origins", {}).get(leaf, Origin(weight.format))
        recipe, weight = _recipe(module, leaf, origin), wrap(canonical_parts(weight), -1, weight.dtype)
        if self._keeps_stacks or not (cuts := self._files.cuts(key, name, tuple(weight.shape))):
            yield name, stacks.in_format(weight, origin.format), recipe
            return
        matrices = stacks.cut(weight, cuts, origin.format)
        for own_name, expert, _ in cuts:
            scale = None if recipe is None or recipe.scale is None else recipe.scale.expand(len(weight))[expert]
            yield own_name, matrices[own_name], recipe and recipe._replace(scale=scale)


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


def _saved_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without what a recipe holds, and with one of each tied pair unless any pair has come apart."""
    if odd := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise UnsupportedError(f"{odd[0]} is a {type(state[odd[0]]).__name__}, but safetensors holds only tensors")
    repeated = () if _has_broken_ties(model, state) else _ties(model, state)
    kept = {_uncompiled(key): tensor for key, tensor in state.items() if not is_input_scale(model, key)}
    return {key: tensor for key, tensor in kept.items() if key not in repeated}


def _ties(model: Any, state: Mapping[str, Tensor]) -> dict[str, str]:
    """The source of each tied tensor, as the config will make transformers see them."""
    if not is_transformers(model):
        return {}
    ties = declared(model)
    return {key: source for key, source in ties.items() if key != source and {key, source} <= state.keys()}


def _has_broken_ties(model: nn.Module, state: Mapping[str, Tensor]) -> bool:
    for key, source in _ties(model, state).items():
        own, shared = state[key], state[source]
        if isinstance(own, QTensor) and isinstance(shared, QTensor):
            module, leaf = owner_of(model, key)
            has_recipe = _recipe(module, leaf, getattr(module, "origins", {}).get(leaf, Origin(own.format))) is not None
            if has_recipe or not have_same_parts(own, shared):
                return True
        elif own is not shared and (type(own) is not type(shared) or own.data_ptr() != shared.data_ptr()):
            return True
    return False


def _config(model: Any) -> dict[str, Any]:
    if is_transformers(model):
        config: dict[str, Any] = json.loads(model.config.to_json_string())
        config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
        change_config(config, config_changes(model))
    else:
        config = json.loads(model.to_json_string()) if is_a(model, "ConfigMixin") else {}  # diffusers'
    for holder in filter(None, (config, config.get("text_config"))):
        holder.pop("quantization_config", None)
    return config


def _recipe(module: nn.Module, name: str, origin: Origin) -> Recipe | None:
    """The one that runs, or else the checkpoint's."""
    format = module.activations_of(name) if isinstance(module, PackedModule) else None
    if format is None:
        return origin.recipe
    scale = getattr(module, scale_buffer(name) if isinstance(module, QuantizedExperts) else "activation_scale")
    if origin.recipe is not None and origin.recipe.format == format:
        return origin.recipe if scale is None else origin.recipe._replace(scale=scale)
    return Recipe(format, scale)
