"""The model that a checkpoint's config describes, on the meta device, where it takes no memory."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from narrowcast import extras
from narrowcast.checkpoints import files, limits
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.errors import CheckpointError

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedConfig, PreTrainedModel


def meta_model(folder: Path, contents: Contents) -> nn.Module:
    """Of transformers or of diffusers."""
    path, settings = folder / files.CONFIG, contents.config
    if "_class_name" in settings:
        named = _diffusers_class(path, settings)
        with _building(path, contents):
            return cast(nn.Module, named.from_config(settings))
    config, model_class = architecture(path, settings)
    initialization = extras.require("transformers.initialization", "transformers")
    with _building(path, contents), initialization.meta_device_safe_creation_ops():
        return model_class(config)


@contextlib.contextmanager
def _building(path: Path, contents: Contents) -> Iterator[None]:
    """Stops this thread's building of a model that has far more modules than its files have tensors."""
    tensors, hooks = len(contents.tensors), nn.modules.module
    thread, left = threading.get_ident(), limits.SPARE_MODULES + limits.MODULES_A_TENSOR * tensors

    def count(*_: object) -> None:
        nonlocal left
        if threading.get_ident() == thread and (left := left - 1) < 0:
            raise CheckpointError(f"config.json describes a far larger model than the {tensors} tensors beside it")

    try:
        with (
            torch.device("meta"),
            hooks.register_module_module_registration_hook(count),
            hooks.register_module_parameter_registration_hook(count),
        ):
            yield
    except CheckpointError:
        raise
    except Exception as error:  # constructors raise whatever a bad value leads to
        raise CheckpointError(f"{path} describes no model: {error!r}") from error


def _diffusers_class(path: Path, settings: Settings) -> "type[ModelMixin]":
    diffusers = extras.require("diffusers", "diffusers")
    named = getattr(diffusers, str(settings["_class_name"]), None)
    if not (isinstance(named, type) and issubclass(named, diffusers.ModelMixin)):
        raise CheckpointError(
            f"{path} has _class_name {settings['_class_name']!r}, which is no model of diffusers "
            f"{diffusers.__version__}; a checkpoint's own code is never run"
        )
    return named


def architecture(path: Path, settings: Settings) -> "tuple[PreTrainedConfig, type[PreTrainedModel]]":
    """transformers' config object for the settings in that config.json, and the class of its model."""
    transformers = extras.require("transformers", "transformers")
    if not path.exists():
        raise CheckpointError(f"{path} is missing")
    model_type = str(settings.get("model_type")).lower()
    if model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{path} has model_type {model_type!r}, which transformers {transformers.__version__} "
            "does not know; a checkpoint's own code is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings) | {"model_type": model_type})
    except Exception as error:  # its validators raise types of their own
        raise CheckpointError(f"{path} is not a valid {model_type} config: {error}") from error
    if not isinstance(config.architectures, list | None):
        raise CheckpointError(f"{path} must give its architectures as a list of names")
    for name in config.architectures or ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return config, named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{path} names no architecture that transformers has")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
