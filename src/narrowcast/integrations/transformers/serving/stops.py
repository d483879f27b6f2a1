"""transformers ends an answer with its stop string. OpenAI's clients expect it to end just before."""

from collections.abc import Callable, Sequence
from typing import Any


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class StopFilter:
    """Passes a stream's items on, and holds text back while it may be the beginning of a stop string."""

    def __init__(self, put: Callable[[Any], None], stops: Sequence[str]) -> None:
        self._put, self._stops = put, stops
        self._held, self._has_stopped = "", False

    def __call__(self, item: Any) -> None:
        if type(item) is not str:  # the end, an error, reasoning or a tool call
            self._release(len(self._held))
            self._put(item)
        elif not self._has_stopped:
            text = self._held + item
            self._held = before_stop(text, self._stops)
            self._has_stopped = self._held != text
            ends = range(len(self._held) + 1)
            self._release(next(at for at in ends if any(stop.startswith(self._held[at:]) for stop in self._stops)))

    def _release(self, count: int) -> None:
        if count:
            self._put(self._held[:count])
            self._held = self._held[count:]
