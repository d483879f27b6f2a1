"""Text from a file stays text: no control character in it reaches a terminal."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # the last range stands for bytes that are no UTF-8
_STYLE = re.compile("\x1b\\[[0-9;]*m")  # transformers colours its own reports


def printable(text: str) -> str:
    """Spell out control characters, but for line breaks and tabs."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def warn(message: str) -> None:
    """For a warning that quotes a file."""
    warnings.warn(printable(message), stacklevel=3)


@contextlib.contextmanager
def printable_logs() -> Iterator[None]:
    """Other libraries log a config's values as they are, each through a handler of its own."""
    usual = logging.getLogRecordFactory()

    def escaped(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = usual(*args, **kwargs)
        with contextlib.suppress(TypeError, ValueError):  # the handler reports a malformed call
            record.msg, record.args = printable(_STYLE.sub("", record.getMessage())), ()
        return record

    logging.setLogRecordFactory(escaped)
    try:
        yield
    finally:
        logging.setLogRecordFactory(usual)
