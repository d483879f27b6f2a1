"""What the commands share. Their output is safe for text from a file: no markup, no control characters."""

import contextlib
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from narrowcast import extras
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.printable import printable

_SECONDS_BETWEEN_NOTES = 5  # a log gets lines in place of a bar

Revision = Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")]
Subfolder = Annotated[str | None, typer.Option(help="The part of the folder or hub model to take.")]


def formats_by_layer(entries: list[str] | None) -> dict[str, str | None]:
    """Each is LAYER=FORMAT, or several of those with commas between. The format `none` leaves a layer as it is."""
    pairs = [entry.partition("=") for listed in entries or () for entry in listed.split(",")]
    if bad := [layer for layer, _, format in pairs if not (layer.strip() and format.strip())]:
        raise ArgumentError(f"--formats takes LAYER=FORMAT, such as lm_head=fp8_e4m3:row, not {bad[0]!r}")
    return {layer.strip(): None if format.strip().lower() == "none" else format.strip() for layer, _, format in pairs}


def plain_dtype(name: str) -> torch.dtype:
    if name.lower() not in PLAIN_DTYPES:
        raise ArgumentError(f"--dtype must be one of {', '.join(PLAIN_DTYPES)}, not {name!r}")
    return PLAIN_DTYPES[name.lower()]


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    console(stderr=True).print(one_line(text), soft_wrap=True)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the count done and the total."""
    errors, last_note = console(stderr=True), time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal last_note
        progress.update(task, completed=done, total=total)
        if not errors.is_terminal and time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
            note(f"{title}: {done} of {total}")
            last_note = time.monotonic()

    with Progress(console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=None)
        yield update


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """They can quote a file, and a line of our source means nothing to the user."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        yield


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def quiet_transformers() -> None:
    transformers = extras.require("transformers", "transformers")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def show_log() -> None:
    logger = logging.getLogger("narrowcast")
    logger.handlers, logger.propagate = [_NoteHandler()], False
    logger.setLevel(logging.INFO)
