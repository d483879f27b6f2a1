"""Text from a file stays text: no control character in it reaches a terminal."""

import re
import warnings

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # the last range stands for bytes that are no UTF-8


def printable(text: str) -> str:
    """Spell out control characters, but for line breaks and tabs."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def warn(message: str) -> None:
    """For a warning that quotes a file."""
    warnings.warn(printable(message), stacklevel=3)
