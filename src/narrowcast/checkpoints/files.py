"""Find a checkpoint, and read its JSON and safetensors files. Nothing is unpickled or run."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from narrowcast import extras
from narrowcast.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_OTHER_COPIES = ["*/*", "consolidated*"]  # the same weights again, for other runtimes


def locate(source: str | os.PathLike[str]) -> Path:
    """The folder that holds a checkpoint, downloaded first if `source` is a hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file; give the folder that holds it and its config.json")
    if not isinstance(source, str) or source.startswith((".", "~")) or path.is_absolute() or source.count("/") > 1:
        raise CheckpointError(f"there is no folder {path}")
    hub = extras.require("huggingface_hub", "transformers")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=_HUB_FILES, ignore_patterns=_OTHER_COPIES))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{source!r} is not a folder, and the hub does not serve it: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor of every shard, mapped rather than copied."""
    tensors: dict[str, Tensor] = {}
    for shard in _shards(folder):
        content = _read_shard(shard)
        if repeated := tensors.keys() & content.keys():
            raise CheckpointError(f"{min(repeated)} is in {shard} and in another shard")
        tensors |= content
    return tensors


def _shards(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise CheckpointError(f"{folder} has no {_SINGLE} or {_INDEX}; pickled weights (.bin, .pt) are never read")
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{folder / _INDEX} has no weight_map from tensor names to file names")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"{folder / _INDEX} points outside its folder, to {name!r}")
    return [folder / name for name in names]


def _read_shard(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull` to fetch the weights")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or not a safetensors file: {error}") from error
