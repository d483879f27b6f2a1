"""Find a checkpoint, and read its JSON and safetensors files. Nothing is unpickled or run."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrowcast import extras
from narrowcast.errors import ArgumentTypeError, CheckpointError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_OTHER_COPIES = ["*/*", "consolidated*"]  # the same weights again, for other runtimes
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
}


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or source.startswith((".", "~")) or source.endswith(".safetensors"):
        return False
    return not (Path(source).exists() or Path(source).is_absolute() or source.count("/") > 1)


def locate(source: str | os.PathLike[str], *, may_be_file: bool = False) -> Path:
    """Where a checkpoint lies, downloaded first if `source` is a hub id."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"a checkpoint is named by a path or a hub id, not by a {type(source).__name__}")
    if is_hub_id(source):
        with _hub(str(source)) as hub:
            return Path(hub.snapshot_download(source, allow_patterns=_HUB_FILES, ignore_patterns=_OTHER_COPIES))
    path = Path(source).expanduser()
    if not path.exists():
        raise CheckpointError(f"there is no {'file or ' if may_be_file else ''}folder {path}")
    if not path.is_dir() and not may_be_file:
        raise CheckpointError(f"{path} is a file; give the folder that holds it and its config.json")
    return path


def hub_headers(hub_id: str) -> tuple[Path, dict[str, Tensor]]:
    """A folder with a hub model's configs, and its tensors as meta tensors. No weight is downloaded."""
    with _hub(hub_id) as hub:
        folder = Path(hub.snapshot_download(hub_id, allow_patterns=[CONFIG, "hf_quant_config.json"]))
        shards = hub.get_safetensors_metadata(hub_id).files_metadata.values()
    headers = {name: header for shard in shards for name, header in shard.tensors.items()}
    if odd := [name for name, header in headers.items() if header.dtype not in _DTYPES]:
        raise CheckpointError(f"{odd[0]} is {headers[odd[0]].dtype}, which no dialect uses")
    return folder, {name: torch.empty(h.shape, dtype=_DTYPES[h.dtype], device="meta") for name, h in headers.items()}


@contextlib.contextmanager
def _hub(hub_id: str) -> Iterator[Any]:
    hub = extras.require("huggingface_hub", "transformers")
    try:
        yield hub
    except Exception as error:  # its HTTP client, which changes between versions, raises types of its own
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{hub_id!r} is not a folder, and the hub does not serve it: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    _check_is_no_pointer(data, name)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{name} must hold a JSON object")
    return content


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor of every shard, mapped rather than copied."""
    if (folder / SINGLE).exists():
        return read_file(folder / SINGLE)[0]
    tensors: dict[str, Tensor] = {}
    weight_map = _weight_map(folder)
    for shard in sorted(set(weight_map.values())):
        content, _ = read_file(folder / shard)
        if repeated := content.keys() & tensors.keys():
            raise CheckpointError(f"{min(repeated)} is in {folder / shard} and in another shard")
        tensors |= content
    if absent := weight_map.keys() - tensors.keys():
        raise CheckpointError(f"{min(absent)} is missing from {folder / weight_map[min(absent)]}, despite the index")
    return tensors


def _weight_map(folder: Path) -> dict[str, str]:
    if not (folder / INDEX).exists():
        names, hint = sorted(path.name for path in folder.iterdir()), ""
        if others := [name for name in names if name.endswith(".safetensors")]:
            hint = f"; to read one file such as {others[0]}, give its path to load_tensors, load_into or inspect"
        elif any(name.endswith(_PICKLES) for name in names):
            hint = "; pickled weights (.bin, .pt) are never read"
        raise CheckpointError(f"{folder} has no {SINGLE} or {INDEX}{hint}")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(n, str) for n in weight_map.values()):
        raise CheckpointError(f"{folder / INDEX} has no weight_map from tensor names to file names")
    for name in set(weight_map.values()):
        if Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"{folder / INDEX} points outside its folder, to {name!r}")
    return weight_map


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """One safetensors file's tensors, mapped, and its metadata."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    if path.suffix.lower() in _PICKLES:
        raise CheckpointError(f"{path} is not a safetensors file; pickled weights are never read")
    with path.open("rb") as start:
        _check_is_no_pointer(start.read(64), str(path))
    try:
        with safe_open(path, "pt") as file:
            return file.get_tensors(), file.metadata() or {}
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or not a safetensors file: {error}") from error


def _check_is_no_pointer(data: bytes, name: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer; run `git lfs pull` to fetch it")
