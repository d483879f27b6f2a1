"""An output that appears whole or not at all."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from narrowcast.checkpoints import files
from narrowcast.errors import ArgumentError, OutputExistsError
from narrowcast.printable import warn

DRAFT_NAME = re.compile(r".*\.partial-[0-9a-f]{8}(-replaced)?")
_OWN_FILE = re.compile(
    rf"({files.STEM}|{files.DIFFUSERS_STEM})(-\d+-of-\d+)?\.safetensors(\.index\.json)?|hf_quant_config\.json"
)
_MOST_LINKS = 40  # as Linux


def checked_destination(
    path: str | os.PathLike[str], overwrite: bool, sources: Iterable[Path] = (), *, is_file: bool = False
) -> Path:
    """`sources` are the files and folders that must survive."""
    destination = Path(os.path.realpath(Path(path).expanduser()))
    files.check_is_utf8(destination)
    for source in sources if destination.exists() else ():
        if any(step.is_relative_to(destination) for step in _steps(source)):
            raise ArgumentError(f"{destination} holds the source, {source}; write somewhere else")
    # The finished folder takes its place, which would fail at the very end, or strand the user's shell.
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise ArgumentError(f"{destination} holds the current folder or is a mount point; name a new folder inside it")
    if not destination.exists() or (not is_file and destination.is_dir() and not any(destination.iterdir())):
        return destination
    if not (destination.is_file() if is_file else files.find_weights(destination) or files.denoisers(destination)):
        raise OutputExistsError(f"{destination} exists and is not a checkpoint, so it is never replaced; name another")
    if not overwrite:
        raise OutputExistsError(f"{destination} exists; --overwrite or overwrite=True replaces it, with all it holds")
    return destination


def _steps(path: Path) -> Iterator[Path]:
    """Every place that opening `path` relies on: each link on the way, and the end."""
    place, parts, links = Path.cwd(), list(path.parts), 0
    while parts and links < _MOST_LINKS:
        step = Path(os.path.normpath(place / parts.pop(0)))
        if step.is_symlink():
            yield step
            parts, links = [*step.readlink().parts, *parts], links + 1
        else:
            place = step
    yield place


@contextlib.contextmanager
def drafted(destination: Path, overwrite: bool, *, is_file: bool = False) -> Iterator[Path]:
    """Yields a folder beside `destination`. If the block ends well, it or its one file of weights takes that name."""
    draft = destination.with_name(f"{destination.name}.partial-{secrets.token_hex(4)}")
    draft.mkdir(0o700 if destination.exists() else 0o777, parents=True)
    try:
        yield draft
        checked_destination(destination, overwrite, is_file=is_file)  # it may have appeared meanwhile
        finished = files.weights_of(draft) if is_file else draft
        earlier = draft.with_name(f"{draft.name}-replaced")
        try:
            if destination.exists():
                _copy_access(destination, finished)
                if not is_file:
                    _warn_of_what_goes(destination, finished)
                    destination.rename(earlier)
            finished.replace(destination)
        finally:
            if earlier.exists() and not destination.exists():
                earlier.rename(destination)
        shutil.rmtree(earlier, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _warn_of_what_goes(earlier: Path, new: Path) -> None:
    if lost := [path.relative_to(earlier).as_posix() for path in _without_successor(earlier, new)]:
        warn(f"replacing {earlier} also removes {', '.join(lost)}")


def _without_successor(earlier: Path, new: Path) -> Iterator[Path]:
    """The old weights and their settings are not counted, since the new ones may be cut and named differently."""
    for path in sorted(earlier.iterdir()):
        successor = new / path.name
        if path.is_dir() and successor.is_dir():
            yield from _without_successor(path, successor)
        elif not successor.exists() and not (_OWN_FILE.fullmatch(path.name) and files.find_weights(new)):
            yield path


def _copy_access(earlier: Path, new: Path) -> None:
    """Who could read what is replaced, and nobody else, can read what replaces it."""
    for own in [*new.rglob("*"), new]:
        counterpart = earlier / own.relative_to(new)
        if own.suffix == files.SUFFIX and not counterpart.exists():  # the shards may be cut differently now
            counterpart = next(counterpart.parent.glob(f"*{files.SUFFIX}"), counterpart)
        if counterpart.exists() and counterpart.is_dir() == own.is_dir():
            if hasattr(os, "chown"):  # Windows has none, and a file inherits its access from its folder there
                with contextlib.suppress(PermissionError):  # only root may give a file away
                    os.chown(own, -1, counterpart.stat().st_gid)
                    os.chown(own, counterpart.stat().st_uid, -1)
            shutil.copymode(counterpart, own)
