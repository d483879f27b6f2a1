"""A model may garble a tool call, or run out of tokens in one. transformers' parser then raises; we give the text."""

from collections.abc import Callable
from typing import Any

from transformers.cli.serving.utils import response_events_to_chunks

_GARBLED = (ValueError, KeyError, TypeError)  # no JSON; no name or arguments; not an object
Events = list[dict[str, Any]]


def lenient_parse(parse: Callable[..., Any], tokenizer: Any, ids: list[int], *args: Any, **kwargs: Any) -> Any:
    """Stands in for a tokenizer's `parse_response`."""
    try:
        parsed = parse(ids, *args, **kwargs)
        _check(
            [{"type": "region_close", "field": "tool_calls", "value": each} for each in parsed.get("tool_calls", ())]
        )
    except _GARBLED:
        return {"content": tokenizer.decode(ids, skip_special_tokens=True)}
    return parsed


class LenientParser:
    """Stands in for a stream's parser. From a garbled call on, everything is text."""

    def __init__(self, parser: Any, tokenizer: Any) -> None:
        self._parser, self._tokenizer = parser, tokenizer
        self._unshown: list[int] = []
        self.initial_events = parser.initial_events

    def feed(self, ids: list[int]) -> Events:
        self._unshown += ids
        return self._events(lambda: self._parser.feed(ids))

    def finalize(self) -> tuple[None, Events]:
        return None, self._events(lambda: self._parser.finalize()[1])

    def _events(self, parse: Callable[[], Events]) -> Events:
        if self._parser is not None:
            try:
                if _check(events := parse()):
                    self._unshown = []
                return events
            except _GARBLED:
                self._parser = None
        text = self._tokenizer.decode(self._unshown, skip_special_tokens=True)
        if text.endswith("\ufffd"):  # half a character
            return []
        self._unshown = []
        return [{"type": "region_chunk", "field": "content", "text": text}]


def _check(events: Events) -> bool:
    """Whether a client would see any of them. Raises if one is a garbled call."""
    chunks = response_events_to_chunks(events)
    if not all(isinstance(getattr(each, "name", ""), str) for each in chunks):
        raise TypeError("a tool's name is not text")
    return bool(chunks)
