"""One safetensors file under its authors' names, as ComfyUI has it. diffusers' own function renames and splits it."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.loaders import single_file_model, single_file_utils
from torch import Tensor

from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents
from narrowcast.errors import CheckpointError
from narrowcast.integrations.config import LoadConfig, QuantizationConfig
from narrowcast.printable import warn
from narrowcast.tensor import QTensor

_CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_DOWNLOAD_OPTIONS = ("force_download", "proxies", "token", "cache_dir", "local_files_only", "revision")
# ComfyUI keeps the main model under this, beside the text encoders and the autoencoder if the file has them.
_PREFIX = "model.diffusion_model."


def arguments(source: object, options: dict[str, Any]) -> tuple[object, dict[str, Any]]:
    """For from_single_file, with a quantized file read by us. The file's header holds part of its settings."""
    contents = _read(source, options)
    if contents is None or not contents.packed:
        return source, options
    config = options.get("quantization_config") or QuantizationConfig()
    request = LoadConfig(**vars(config), contents=contents)
    return without_factors(contents.tensors), options | {"quantization_config": request}


def _read(source: object, options: dict[str, object]) -> Contents | None:
    if isinstance(source, dict):  # a pipeline has read the file, and hands it to each of its models
        has_codes = any(getattr(tensor, "dtype", None) in _CODE_DTYPES for tensor in source.values())
        return interpreted(source) if has_codes else None
    if not str(source).lower().endswith(files.SUFFIX):
        return None
    if single_file_utils.is_valid_url(str(source)):
        repository, name = single_file_utils._extract_repo_id_and_weights_name(source)
        download = {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
        source = single_file_utils._get_model_file(repository, weights_name=name, **download)
    return dialects.read(files.locate(Path(str(source)), may_be_file=True))


def interpreted(tensors: dict[str, Tensor]) -> Contents:
    return dialects.interpret(Path(), {}, None, dict(tensors), may_be_unmarked=True)


def converted(model: ModelMixin, contents: Contents, tensors: dict[str, Tensor]) -> Contents:
    """`tensors` is what diffusers has made of `contents`. Give each the recipe and the factors that its source had."""
    result = Contents(
        {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}, dialect=contents.dialect
    )
    sources = _sources(model, without_factors(contents.tensors))
    for key, name in sources.items():
        key = key.removeprefix(_PREFIX)
        if name in contents.recipes:
            result.recipes[key] = contents.recipes[name]
        if (factors := contents.tensors.get(name.removesuffix(".weight") + INPUT_FACTORS)) is not None:
            result.tensors[key.removesuffix(".weight") + INPUT_FACTORS] = factors
    if sources and (unused := contents.packed.keys() - sources.values()):
        if own := [name for name in unused if name.startswith(_PREFIX) or not _has_other_models(contents)]:
            raise CheckpointError(f"{min(own)} is in the file, but {type(model).__name__} has no such layer")
        warn(f"{type(model).__name__} does not use {min(unused)} and its like")
    return dataclasses.replace(result, config=dict(model.config))


def _has_other_models(contents: Contents) -> bool:
    return any(name.startswith(_PREFIX) for name in contents.tensors)


def without_factors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(INPUT_FACTORS)}


def _sources(model: ModelMixin, tensors: dict[str, Tensor]) -> dict[str, str]:
    """The file's name for each of the model's packed weights, found by converting numbers in their place."""
    names = [name for name, tensor in tensors.items() if isinstance(tensor, QTensor)]
    numbered = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    numbered |= {name: torch.full((len(tensors[name]), 1), at) for at, name in enumerate(names)}
    if single_file_model._should_convert_state_dict_to_diffusers(model.state_dict(), numbered):
        kind = single_file_model._get_single_file_loadable_mapping_class(type(model))
        convert = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"]
        numbered = convert(config=dict(model.config), checkpoint=numbered)
    return {key: names[int(numbers[0])] for key, numbers in numbered.items() if not numbers.is_meta}
