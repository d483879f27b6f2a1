"""Fetch a checkpoint, or only its headers, from the Hugging Face hub."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from narrowcast import extras
from narrowcast.errors import CheckpointError
from narrowcast.printable import warn

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
}


def download(hub_id: str, wanted: Sequence[str], unwanted: Sequence[str] = (), **options: object) -> Path:
    """The cached folder, with the files that match a wildcard of `wanted` and none of `unwanted`."""
    with _hub(hub_id) as hub:
        try:
            return Path(hub.snapshot_download(hub_id, allow_patterns=wanted, ignore_patterns=unwanted, **options))
        except FileNotFoundError as error:
            if not hasattr(error, "snapshot_path"):
                raise
            warn(f"only the cached files are used: {error}")
            return Path(error.snapshot_path)


def headers(hub_id: str, shards: Sequence[str], revision: str | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of these files, as meta tensors, and their metadata."""
    with _hub(hub_id) as hub, ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda at: hub.parse_safetensors_file_metadata(hub_id, at, revision=revision), shards))
    tensors = {name: header for shard in found for name, header in shard.tensors.items()}
    if odd := [name for name, header in tensors.items() if header.dtype not in _DTYPES]:
        raise CheckpointError(f"{odd[0]} is {tensors[odd[0]].dtype}, which no dialect uses")
    empty = {name: torch.empty(h.shape, dtype=_DTYPES[h.dtype], device="meta") for name, h in tensors.items()}
    return empty, {key: value for shard in found for key, value in shard.metadata.items()}


@contextlib.contextmanager
def _hub(hub_id: str) -> Iterator[ModuleType]:
    hub = extras.require("huggingface_hub", "transformers")
    try:
        yield hub
    except Exception as error:  # its HTTP client, which changes between versions, raises types of its own
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{hub_id!r} is not a folder, and the hub does not serve it: {cause}") from error
