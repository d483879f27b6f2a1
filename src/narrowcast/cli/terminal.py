"""Output that is safe for text from a file or a model: no markup, no control characters."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise drive the terminal."""
    return "".join(repr(char)[1:-1] if _is_control(char) else char for char in text)


def _is_control(char: str) -> bool:
    return (char < " " or "\x7f" <= char <= "\x9f") and char not in "\n\t"


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    console(stderr=True).print(one_line(text), soft_wrap=True)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the count done and the total."""
    errors = console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def show_log() -> None:
    logger = logging.getLogger("narrowcast")
    logger.handlers, logger.propagate = [_NoteHandler()], False
    logger.setLevel(logging.INFO)
