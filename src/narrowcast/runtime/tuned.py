"""The tiles that `narrowcast tune` found faster than a kernel's own choice: one JSON file for each card.

A file maps a call, then the versions that it was timed with, to a tile.
"""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from narrowcast.environment import describe_environment
from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Entry, Tile, dotted
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.stores import remembered
from narrowcast.targets import Target, target_of

VARIABLE = "NARROWCAST_TUNING"
_MOST_BYTES = 16 << 20

Choices = dict[str, dict[str, list[Any]]]


def tile_for(entry: Entry, call: Call, target: Target) -> Tile | None:
    """None leaves the choice to the kernel."""
    choices = _stored(call.device)
    # A tile that follows M would change the order of a batch-invariant sum.
    if not choices or not isinstance(variant := call.variant, LinearVariant) or variant.batch_invariant:
        return None
    by_versions = choices.get(key_of(entry, variant, call.rows))
    if not by_versions:
        return None
    fields = by_versions.get(_versions(entry))
    tile = next((each for each in entry.tiles_for(variant, target) if list(each) == fields), None)
    if tile is None and fields != []:
        _warn_of_stale(call.device)
    return tile


def key_of(entry: Entry, variant: LinearVariant, rows: int) -> str:
    """A choice serves the rows from above one power of two up to the next."""
    shape = "x".join(map(str, filter(None, (variant.experts, variant.n, variant.k))))
    request = " ".join(filter(None, (*variant.formats, shape, variant.epilogue)))
    return f"{entry.name} {request} rows<={1 << (rows - 1).bit_length()}"


def save(device: torch.device, tiles: dict[tuple[Entry, str], Tile | None]) -> Path:
    """Add to the card's file, by entry and key. None records that the kernel's own choice is best."""
    path, choices = path_of(device), {}
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        choices = _read(path)
    except ValueError:
        path.replace(path.with_suffix(".damaged"))
    for (entry, key), tile in tiles.items():
        choices.setdefault(key, {})[_versions(entry)] = list(tile or ())
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(choices, sort_keys=True))
    draft.replace(path)
    return path


def path_of(device: torch.device) -> Path:
    target = target_of(device)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else " ".join(sorted(target.features))
    return _folder() / f"{'-'.join(re.findall(r'[A-Za-z0-9_]+', f'{target.name} {card} {target.processors}'))}.json"


def _folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or f"{cache}/narrowcast/tuning"))


@remembered
def _versions(entry: Entry) -> str:
    ours = describe_environment().get("narrowcast", "from source")
    return f"narrowcast {ours}, {entry.backend.name} {dotted(entry.backend.version() or (0, 0))}"


@remembered
def _stored(device: torch.device) -> Choices:
    if not os.path.isdir(_folder()):
        return {}
    try:
        return _read(path_of(device))
    except (OSError, ValueError) as error:
        warnings.warn(f"{path_of(device)} is set aside: {error}. Run `narrowcast tune` again", stacklevel=2)
        return {}


def _read(path: Path) -> Choices:
    if not path.exists():
        return {}
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
    try:
        choices = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(choices, dict) or not all(isinstance(each, dict) for each in choices.values()):
        raise ValueError("it does not hold tiles")
    return choices


@remembered
def _warn_of_stale(device: torch.device) -> None:
    """Once."""
    warnings.warn(
        f"{path_of(device)} holds tiles for other versions of our kernels or their compiler, which are set aside. "
        "Run `narrowcast tune` again, or delete it",
        stacklevel=2,
    )
