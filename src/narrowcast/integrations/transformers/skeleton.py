"""A checkpoint's model on the meta device, and where in it each of the file's tensors belongs."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowcast import extras
from narrowcast.checkpoints import files
from narrowcast.errors import CheckpointError
from narrowcast.models.experts import expert_weights
from narrowcast.transforms.parameters import owner_of
from narrowcast.transforms.quantize_model import weight_names

# What transformers does to make one parameter of separate experts: stack each projection, then join gate and up.
_EXPERT_MERGES = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


@dataclass
class Source:
    """The tensors of a file that make one parameter."""

    names: list[str] = field(default_factory=list)
    experts: dict[int, dict[int, str]] = field(default_factory=dict)  # separate experts: by index, then gate or up
    is_converted: bool = False  # transformers splits or reorders them in some other way

    def names_by_expert(self) -> list[list[str]]:
        return [[name for _, name in sorted(parts.items())] for _, parts in sorted(self.experts.items())]


class Skeleton:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        transformers = extras.require("transformers", "transformers")
        self.config, self.model_class = _architecture(transformers, folder / files.CONFIG, settings)
        initialization = extras.require("transformers.initialization", "transformers")
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            try:
                self.model = self.model_class(copy.deepcopy(self.config))
            except (ValueError, RuntimeError, ArithmeticError, KeyError) as error:
                raise CheckpointError(f"{folder / files.CONFIG} describes no model: {error!r}") from error
        self.state = self.model.state_dict()
        self._loading = extras.require("transformers.core_model_loading", "transformers")
        mapping = extras.require("transformers.conversion_mapping", "transformers")
        self._transforms = mapping.get_model_conversion_mapping(self.model)
        self._renamings = [each for each in self._transforms if isinstance(each, self._loading.WeightRenaming)]
        self._converters = [each for each in self._transforms if isinstance(each, self._loading.WeightConverter)]

    def sources(self, names: Iterable[str]) -> dict[str, Source]:
        """By the name that the model has for them, if it has one: see `state`."""
        sources: dict[str, Source] = {}
        converters = {pattern: each for each in self._converters for pattern in each.source_patterns}
        for name in names:
            key, pattern = self.rename(name)
            source = sources.setdefault(key, Source())
            source.names.append(name)
            if pattern is None or key not in self.state:
                continue
            converter, indices = converters[pattern], re.findall(r"\.(\d+)(?=\.)", name)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            if steps in _EXPERT_MERGES and indices and self.is_expert_weight(key):
                source.experts.setdefault(int(indices[-1]), {})[converter.source_patterns.index(pattern)] = name
            else:
                source.is_converted = True
        return sources

    def rename(self, name: str) -> tuple[str, str | None]:
        """As transformers' loader does. The second value is the pattern of the converter that takes the tensor."""
        prefix = self.model.base_model_prefix
        key, pattern = self._loading.rename_source_key(name, self._renamings, self._converters, prefix, self.state)
        return (name, None) if key not in self.state and name in self.state else (key, pattern)

    def used_transforms(self) -> list[Any]:
        return [transform for transform in self._transforms if transform.was_used()]

    def is_expert_weight(self, key: str) -> bool:
        module, name = owner_of(self.model, key)
        return name in expert_weights(module)

    def is_optional(self, key: str) -> bool:
        """Such as DeepSeek's extra layer for speculative decoding, which transformers leaves out."""
        return any(re.search(pattern, key) for pattern in self.model._keys_to_ignore_on_load_unexpected or ())

    def own_weights(self, layers: dict[str, nn.Module]) -> set[str]:
        """The keys of these layers' weights, less the tied ones."""
        return {f"{path}.{name}" for path, layer in layers.items() for name in weight_names(layer)} - self.tied_keys()

    def tied_keys(self) -> set[str]:
        return {key for pair in self.model.all_tied_weights_keys.items() for key in pair}


def _architecture(transformers: Any, path: Path, settings: dict[str, Any]) -> tuple[Any, Any]:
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
    for name in config.architectures or ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return config, named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{path} names no architecture that transformers has")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
