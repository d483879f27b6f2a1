"""Open PEFT's adapter folders, for `narrowcast.load` and the commands."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from narrowcast import extras
from narrowcast.checkpoints import files
from narrowcast.errors import ArgumentError, CheckpointError, NarrowcastError
from narrowcast.integrations.transformers.tokenizer import vocabulary_files

Place = str | os.PathLike[str]
Adapters = Place | Mapping[str, Place] | None  # one, or several by name

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OF_ONE_REPOSITORY = ("revision", "subfolder")


class Folders(NamedTuple):
    """Where a model and its adapters lie."""

    name: str  # the model's own, as it was given or as its adapter has it
    model: Path
    adapters: dict[str, Path]

    @property
    def tokenizer(self) -> Path:
        """Fine-tuning may add tokens or change the chat template, so a lone adapter's own tokenizer comes first."""
        own = [folder for folder in self.adapters.values() if len(self.adapters) == 1 and vocabulary_files(folder)]
        return own[0] if own else self.model


def by_name(entries: list[str] | None) -> Adapters:
    """From a command's options, each FOLDER or NAME=FOLDER."""
    named: dict[str, str] = {}
    for entry in entries or ():
        name, _, place = entry.partition("=")
        if not place or Path(entry).exists():
            name, place = "default", entry
        if name in named:
            raise ArgumentError(f"two adapters are called {name}; give each as NAME=FOLDER")
        named[name] = place
    return named or None


def locate(source: Place, adapter: Adapters = None, **hub_options: Any) -> Folders:
    """`source` is a model, or an adapter that names one. Hub ids are downloaded."""
    folder, name = files.locate(source, **hub_options), str(source)
    shared = {key: value for key, value in hub_options.items() if key not in _OF_ONE_REPOSITORY}
    named = {} if adapter is None else adapter if isinstance(adapter, Mapping) else {"default": adapter}
    adapters = {_checked_name(own): files.locate(place, **shared) for own, place in named.items()}
    if (folder / _CONFIG).exists() and not adapters:
        adapters = {"default": folder}
    settings = [_settings(each) for each in adapters.values()]  # before a download that may be long
    if not (folder / _CONFIG).exists() or files.find_weights(folder):
        return Folders(name, folder, adapters)
    if named:
        raise ArgumentError(f"{source} is itself an adapter; name the model that the adapters are for")
    base, revision = settings[0].get("base_model_name_or_path"), settings[0].get("revision")
    if not base or not isinstance(base, str):
        raise CheckpointError(f"{folder / _CONFIG} names no base model; give that model, and this as its adapter")
    try:
        return Folders(base, files.locate(base, revision=revision, **shared), adapters)
    except CheckpointError as error:
        raise CheckpointError(f"{source} is an adapter for {base}: {error}. Give the model and the adapter") from error


def attach(model: nn.Module, adapters: Mapping[str, Path]) -> nn.Module:
    """A PeftModel in eval mode, in which the first adapter is active. With no adapters, the model itself."""
    adapted: Any = model
    for name, folder in adapters.items():
        peft = extras.require("peft", "peft")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The PEFT config's `base_model_name_or_path` was renamed")
                warnings.filterwarnings("ignore", "Adapter name .* should not be contained in the prefix")
                config = peft.PeftConfig.from_peft_type(**_settings(folder) | {"inference_mode": True})
                if adapted is model:
                    adapted = peft.get_peft_model(model, config, name)
                else:
                    adapted.add_adapter(name, config)
            report = adapted.load_adapter(str(folder), name, torch_device="cpu", strict_adapter_check="ignore")
        except NarrowcastError:
            raise
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise CheckpointError(f"the adapter in {folder} does not fit this model: {error!s:.400}") from error
        # PEFT also lists the keys that merely hold this name, as those of "chat2" hold "chat".
        missing = [key for key in report.missing_keys if name in key.split(".")]
        for keys, fault in ((missing, "it lacks"), (report.unexpected_keys, "the model has no place for")):
            if keys:
                raise CheckpointError(f"the adapter in {folder} does not fit this model: {fault} {min(keys)}")
    return adapted.eval() if adapters else model


def _checked_name(name: object) -> str:
    """It becomes a module's name."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or hasattr(nn.ModuleDict(), name):
        raise ArgumentError(f"{name!r} cannot name an adapter; use letters, digits, - and _, and no method's name")
    return name


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / _CONFIG).exists():
        raise CheckpointError(f"{folder} is no adapter: it has no {_CONFIG}")
    if not (folder / _WEIGHTS).exists():
        raise CheckpointError(f"{folder} has no {_WEIGHTS}; a pickled adapter is never opened, since it can run code")
    settings = files.read_json(folder / _CONFIG)
    if not isinstance(settings.get("peft_type"), str):
        raise CheckpointError(f"{folder / _CONFIG} has no peft_type")
    if settings.get("megatron_config"):
        raise CheckpointError(
            f"{folder / _CONFIG} has a megatron_config, with which PEFT imports a module that it names"
        )
    files.read_file(folder / _WEIGHTS)  # maps it, and names the damage if there is any
    return settings | {"peft_type": settings["peft_type"].upper()}
