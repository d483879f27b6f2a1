"""An output folder that appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from narrowcast.checkpoints import files
from narrowcast.checkpoints.dialects import modelopt
from narrowcast.errors import ArgumentError, OutputExistsError

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json")


def checked_destination(path: str | os.PathLike[str], overwrite: bool, source: Path | None = None) -> Path:
    destination = Path(path).expanduser().resolve()
    if source is not None and source.resolve().is_relative_to(destination):
        raise ArgumentError(f"{destination} holds the source; write to another folder")
    # The finished folder takes its place, which would fail at the very end, or strand the user's shell.
    if destination.is_mount() or destination == Path.cwd():
        raise ArgumentError(f"{destination} is the current folder or a mount point; name a new folder inside it")
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return destination
    if not ((destination / files.SINGLE).is_file() or (destination / files.INDEX).is_file()):
        raise OutputExistsError(
            f"{destination} exists and is not a checkpoint, so it is never replaced; name a new folder"
        )
    if not overwrite:
        raise OutputExistsError(f"{destination} exists; --overwrite or overwrite=True replaces it, with all it holds")
    return destination


@contextlib.contextmanager
def drafted(destination: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a folder beside `destination`, which takes its name if the block ends well."""
    draft = destination.with_name(f"{destination.name}.partial-{secrets.token_hex(4)}")
    draft.mkdir(parents=True)
    try:
        yield draft
        checked_destination(destination, overwrite)  # it may have appeared meanwhile
        earlier = draft.with_name(f"{draft.name}-replaced")
        try:
            if destination.exists():
                destination.rename(earlier)
            draft.rename(destination)
        finally:
            if earlier.exists() and not destination.exists():
                earlier.rename(destination)
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def companions(source: Path) -> list[Path]:
    """The tokenizer and whatever else goes with the weights. A subfolder with weights is another copy of the model."""
    found = []
    for folder, subfolders, names in os.walk(source):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if Path(folder) != source and any(name.lower().endswith(_WEIGHTS) for name in names):
            subfolders.clear()
        else:
            found += [Path(folder, name) for name in names if not name.lower().endswith(_WEIGHTS)]
    return [path for path in found if path not in (source / files.CONFIG, source / modelopt.SETTINGS_FILE)]
