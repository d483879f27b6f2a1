"""What `convert` starts from: a folder, a pipeline or one file, and the model that each stands for."""

import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from narrowcast.checkpoints import files, hub, side_files
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.dialects.modelopt import SETTINGS_FILE
from narrowcast.integrations.skeleton import meta_model
from narrowcast.integrations.transformers import fitting
from narrowcast.integrations.transformers.tensor_names import FromFiles
from narrowcast.printable import warn
from narrowcast.weights.sources import Source

_EMBEDDING = re.compile(r"(emb(ed(ding)?s?)?(_table)?|embed_(tokens|positions)|shared|wte|wpe|attention_bias)$")


@dataclass
class SourceFiles:
    root: Path
    models: list[Path]  # itself, or a pipeline's denoisers

    @classmethod
    def at(cls, source: str | os.PathLike[str], revision: str | None, subfolder: str | None) -> "SourceFiles":
        if files.is_hub_id(source):
            source, revision = _downloaded(str(source), revision, subfolder), None
        root = files.locate(source, may_be_file=True, revision=revision, subfolder=subfolder)
        if root == files.find_weights(root.parent) and (root.parent / files.CONFIG).exists():
            root = root.parent
        return cls(root, files.denoisers(root) or [root])

    def own_files(self) -> list[Path]:
        """The weights and settings, which are written anew."""
        weights = [files.weights_of(model) for model in self.models]
        settings = [each.parent / name for each in weights for name in (files.CONFIG, SETTINGS_FILE)]
        return [
            *weights,
            *(shard for each in weights for shard in files.shards_of(each)),
            *filter(Path.exists, settings),
        ]

    def side_files(self, destination: Path, is_one_file: bool) -> list[Path]:
        """The files to copy. Any others are named in a warning."""
        if not self.root.is_dir():
            return []
        carried, copies = side_files.find(self.root, self.models, set(self.own_files()), destination)
        if copies:
            warn(f"other copies of the weights are left behind: {self._listed(copies)}")
        if is_one_file and (lost := [*carried, *(path for path in self.own_files() if path.name == files.CONFIG)]):
            warn(f"one file has no place for {self._listed(lost)}")
        return [] if is_one_file else carried

    def _listed(self, paths: list[Path]) -> str:
        return ", ".join(str(path.relative_to(self.root)) for path in paths)


def _downloaded(hub_id: str, revision: str | None, subfolder: str | None) -> Path:
    """All of it but other copies of the weights."""
    at = f"{subfolder.strip('/')}/" if subfolder else ""
    folder = hub.download(hub_id, [at + files.PIPELINE, at + files.CONFIG], revision=revision) / at
    places = [f"{at}{name}/" for name in files.DENOISERS] if (folder / files.PIPELINE).exists() else [at]
    unwanted = [place + pattern for place in places for pattern in side_files.OTHER_COPIES]
    return files.download(hub_id, at, ["*"], unwanted, revision=revision)


def fitting_model(path: Path, contents: Contents) -> tuple[FromFiles, dict[str, Source]] | None:
    """The checkpoint's model on the meta device, and its parameters' sources. A quantized one can do without."""
    config = contents.config
    library, classes = ("diffusers", [config["_class_name"]]) if "_class_name" in config else ("transformers", None)
    is_described = "_class_name" in config or "model_type" in config
    if contents.packed and not (is_described and _has_class(library, classes or config.get("architectures"))):
        return None
    names = FromFiles(meta_model(path, contents) if is_described else _guessed_model(contents))
    return names, fitting.fit(names, contents) if is_described else names.sources(contents)


def _has_class(library: str, names: object) -> bool:
    if not isinstance(names, list) or importlib.util.find_spec(library) is None:
        return False
    return any(hasattr(importlib.import_module(library), str(name)) for name in names)


def _guessed_model(contents: Contents) -> nn.Module:
    """With no config, every matrix called `weight` counts as a linear layer's, or by its name as an embedding's."""
    model = nn.Module()
    for name, tensor in contents.tensors.items():
        if name.endswith(".weight") and tensor.ndim == 2:
            *path, leaf = name.removesuffix(".weight").split(".")
            owner = model
            for part in path:
                owner = _with_child(owner, part, owner._modules.get(part) or nn.Module())
            layer = nn.Embedding(1, 1) if _EMBEDDING.search(leaf) else nn.Linear(1, 1, bias=False, device="meta")
            layer.weight = nn.Parameter(tensor.to("meta"))
            layer._modules.update(getattr(owner._modules.get(leaf), "_modules", {}))
            _with_child(owner, leaf, layer)
    return model


def _with_child(owner: nn.Module, name: str, child: nn.Module) -> nn.Module:
    """Returns the child. `add_module` would refuse the name of a method, such as "to"."""
    owner._modules[name] = vars(owner)[name] = child
    return child
