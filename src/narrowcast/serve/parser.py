"""Split an answer into reasoning, text and tool calls while it is being written. It never sees the prompt."""

import functools
import json
from typing import Any, Literal, NamedTuple, Protocol

import regex

from narrowcast.serve.markup import Calls, Markup, Tools

Kind = Literal["content", "reasoning", "call"]

_SPACE = r"\s{0,8}"  # before a mark, where it is no part of the text


class Span(NamedTuple):
    kind: Kind
    text: str  # of a call, its arguments
    start: int  # among all characters that were fed
    name: str = ""


class Parser(Protocol):
    is_reasoning: bool

    def sees(self, special_token: str) -> bool:
        """Whether it must be fed that token's text."""

    def feed(self, text: str, is_last: bool) -> list[Span]:
        """What may be the beginning of a mark is held back until that is known."""


class PlainParser:
    """For a completion, which has no parts."""

    is_reasoning = False

    def __init__(self) -> None:
        self._at = 0

    def sees(self, special_token: str) -> bool:
        return False

    def feed(self, text: str, is_last: bool) -> list[Span]:
        self._at += len(text)
        return [Span("content", text, self._at - len(text))] if text else []


class MarkupParser:
    """Reasoning counts only before any text. A call that is garbled, cut short or to none of `tools` is text."""

    def __init__(self, markup: Markup, tools: Tools, is_reasoning: bool) -> None:
        self._markup, self._tools, self.is_reasoning = markup, tools, is_reasoning
        self._text, self._at = "", 0  # what is held back, and where that begins
        self._has_content, self._skips_space = False, is_reasoning
        self._body: int | None = None  # within a call: where in the held text its body begins
        self._searched = 0  # and how far it has no closing that fits

    def sees(self, special_token: str) -> bool:
        markup = self._markup
        calls = (markup.opening, *markup.body, markup.closing, *markup.block) if self._tools else ()
        return any(special_token in each for each in (*markup.reasoning, markup.answer, markup.other_tokens, *calls))

    def feed(self, text: str, is_last: bool) -> list[Span]:
        self._text += text
        spans: list[Span] = []
        while self._read_text(spans, is_last) if self._body is None else self._read_call(spans, is_last):
            pass
        return spans

    def _read_text(self, spans: list[Span], is_last: bool) -> bool:
        """Up to and with the next mark. False if there is none yet."""
        if self._skips_space:
            self._take(len(self._text) - len(self._text.lstrip()))
        marks = _marks(self._markup, self.is_reasoning, self._has_content, bool(self._tools))
        found = marks and marks.search(self._text, partial=not is_last)
        if end := found.start() if found else len(self._text):
            spans.append(Span("reasoning" if self.is_reasoning else "content", self._text[:end], self._at))
            self._has_content |= not self.is_reasoning and not self._text[:end].isspace()
            self._skips_space = False
            self._take(end)
        if not found or found.partial:
            return False
        length = found.end() - found.start()
        if found.lastgroup == "call":
            self._body = self._searched = length
        else:
            self._take(length)
            if found.lastgroup == "reasoning":
                self.is_reasoning, self._skips_space = not self.is_reasoning, True
        return True

    def _read_call(self, spans: list[Span], is_last: bool) -> bool:
        """The closing may also stand in an argument, so each is tried."""
        closing, calls = self._markup.closing, Calls()
        while closing and not calls and (end := self._text.find(closing, self._searched)) >= 0:
            calls, self._searched = self._calls(self._text[self._body : end]), end + len(closing)
        if not calls and not is_last:
            return False
        if not calls:
            calls, self._searched = self._calls(self._text[self._body :]), len(self._text)
        spans += [Span("call", arguments, self._at, name) for name, arguments in calls]
        if not calls:
            spans.append(Span("content", self._text, self._at))
        self._take(self._searched)
        self._body, self._skips_space = None, not self._has_content
        return True

    def _calls(self, body: str) -> Calls:
        try:
            calls = self._markup.read(body, self._tools)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return []
        return calls if all(name in self._tools for name, _ in calls) else []

    def _take(self, count: int) -> None:
        self._text, self._at = self._text[count:], self._at + count


@functools.cache
def _marks(markup: Markup, is_reasoning: bool, has_content: bool, has_tools: bool) -> Any:
    if is_reasoning:
        return regex.compile(f"(?P<reasoning>{_SPACE}{regex.escape(markup.reasoning[1])})")
    marks = {"skipped": markup.skipped_pattern}
    if not has_content:
        marks["reasoning"] = rf"\A{_SPACE}{regex.escape(markup.reasoning[0])}"
    if has_tools and any(markup.block):
        marks["block"] = _SPACE + f"(?:{'|'.join(regex.escape(each.strip()) for each in markup.block)})"
    if has_tools and markup.opening:
        marks["call"] = _SPACE + (markup.opening_pattern or regex.escape(markup.opening))
    elif has_tools and not has_content:  # a call without an opening is the whole answer
        marks["call"] = rf"\A{_SPACE}{markup.opening_pattern}"
    pattern = "|".join(f"(?P<{name}>{each})" for name, each in marks.items() if each)
    return regex.compile(pattern) if pattern else None


class TokenizersParser:
    """For a tokenizer that describes its model's answers itself, in a `response_template`."""

    def __init__(self, tokenizer: Any, generation_prompt: str, tools: Tools) -> None:
        described = [{"type": "function", "function": {"name": name, "parameters": tools[name]}} for name in tools]
        self._parser = tokenizer.get_response_parser(prefix=generation_prompt, tools=described)
        self._tools, self._template = tools, json.dumps(tokenizer.response_template, ensure_ascii=False)
        self._text, self._at = "", 0  # what has been fed and not shown, and where that begins
        self.is_reasoning = False

    def sees(self, special_token: str) -> bool:
        return json.dumps(special_token, ensure_ascii=False)[1:-1] in self._template.replace("\\\\", "")

    def feed(self, text: str, is_last: bool) -> list[Span]:
        self._text += text
        spans: list[Span] = []
        try:
            events = [] if self._parser is None else self._parser.feed(text)
            for event in events + (self._parser.finalize()[1] if is_last and self._parser is not None else []):
                spans += self._spans(event)
        except (ValueError, KeyError, TypeError):  # from a garbled call on, everything is text
            self._parser, self.is_reasoning = None, False
        if self._parser is None and self._text:
            spans.append(self._shown("content", self._text))
        return spans

    def _spans(self, event: dict[str, Any]) -> list[Span]:
        is_reasoning = event["field"] in ("reasoning_content", "reasoning", "thinking")
        self.is_reasoning = is_reasoning and event["type"] != "region_close"
        if event["type"] == "region_chunk" and (is_reasoning or event["field"] == "content"):
            return [self._shown("reasoning" if is_reasoning else "content", event["text"])]
        if event["type"] != "region_close" or event["field"] != "tool_calls":
            return []
        value = event["value"]
        calls = [each["function"] for each in (value if isinstance(value, list) else [value])]
        if not all(each["name"] in self._tools and isinstance(each["arguments"], dict) for each in calls):
            raise ValueError("not a call of these tools")
        self._text, self._at = "", self._at + len(self._text)
        return [Span("call", json.dumps(each["arguments"]), self._at, each["name"]) for each in calls]

    def _shown(self, kind: Kind, text: str) -> Span:
        start = max(self._text.find(text), 0)
        span = Span(kind, text, self._at + start)
        self._text, self._at = self._text[start + len(text) :], span.start + len(text)
        return span
