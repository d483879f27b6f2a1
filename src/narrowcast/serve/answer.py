"""One answer, from its tokens: the text up to a stop string, reasoning, calls and log-probabilities."""

import codecs
import secrets
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from narrowcast.engine.sequence import Logprobs
from narrowcast.serve.parser import Kind, Parser, Span
from narrowcast.serve.vocabulary import Vocabulary
from narrowcast.serve.worker import Job, Update

_UNLIKELY = -9999.0  # JSON has no infinity, and OpenAI writes this


class Scored(NamedTuple):
    """A token, with the characters of the text that it ends."""

    token: bytes
    start: int
    end: int
    logprob: float | None  # None for a prompt's first
    likeliest: list[tuple[bytes, float]]


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its arguments
    scored: tuple[Scored, ...] = ()
    name: str = ""  # of a call, like the next
    id: str = ""


class Text:
    """Decodes tokens one at a time. If it `continues` another, its first space is one."""

    def __init__(self, vocabulary: Vocabulary, continues: bool) -> None:
        self._vocabulary, self._continues, self.length = vocabulary, continues, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, is_shown: bool, logprobs: Logprobs | None) -> tuple[str, Scored]:
        vocabulary, start = self._vocabulary, self.length
        own = vocabulary.bytes_of(token) if self._continues else vocabulary.first_bytes_of(token)
        text = self._decoder.decode(own) if is_shown else ""
        self._continues |= is_shown and token not in vocabulary.special
        self.length += len(text)
        if logprobs is None:
            return text, Scored(own, start, self.length, None, [])
        likeliest = [
            (own if each == token else vocabulary.bytes_of(each), _finite(value)) for each, value in logprobs.likeliest
        ]
        return text, Scored(own, start, self.length, _finite(logprobs.chosen), likeliest)

    def end(self) -> str:
        return self._decoder.decode(b"", final=True)


def _finite(logprob: float) -> float:
    return logprob if logprob > _UNLIKELY else _UNLIKELY


class Answer:
    """Stop strings end only the text for the user: they are not sought in the prompt, reasoning or calls."""

    def __init__(
        self,
        job: Job,
        vocabulary: Vocabulary,
        parser: Parser,
        stops: Collection[str],
        is_completion: bool,
        has_one_call: bool = False,
    ) -> None:
        self.job, self._special, self._parser = job, vocabulary.special, parser
        self._stops, self._is_completion, self._has_one_call = stops, is_completion, has_one_call
        self._text = Text(vocabulary, is_completion and any(each not in self._special for each in job.prompt))
        self._held = Span("content", "", 0)  # text that may begin a stop string
        self._scored: deque[Scored] = deque()  # the tokens whose text has not gone out
        self.pieces: list[Piece] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"
        self.tokens = self.reasoning_tokens = self.reused = self.calls = 0

    def joined(self, kind: Kind) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def take(self, update: Update) -> list[Piece]:
        """Returns the new pieces. It may finish before its job does."""
        if update.error is not None:
            raise update.error
        known, self.reused = len(self.pieces), update.reused
        self.prompt_logprobs = update.prompt_logprobs or self.prompt_logprobs
        for index, token in enumerate(update.tokens):
            if self.finish_reason is None:
                self._add(token, update.logprobs[index] if update.logprobs else None)
        if update.finish_reason is not None and self.finish_reason is None:
            self._end(update.finish_reason)
        return self.pieces[known:]

    def _end(self, reason: str) -> None:
        """Lets go of all that is held back."""
        self._read(self._text.end(), is_last=True)
        if self.finish_reason is None:
            self._release(len(self._held.text))
            if self._scored and self._is_completion:  # harnesses count on an entry for the end token
                self.pieces.append(Piece("content", "", tuple(self._scored)))
            self._finish(reason)

    def _add(self, token: int, logprobs: Logprobs | None) -> None:
        special = self._special.get(token)
        is_shown = token not in self.job.end_tokens and (special is None or self._parser.sees(special))
        text, scored = self._text.add(token, is_shown, logprobs)
        if logprobs is not None and (is_shown or self._is_completion):
            self._scored.append(scored)
        was_reasoning = self._parser.is_reasoning
        self._read(text, is_last=False)
        self.tokens += 1
        self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
        if not is_shown and special in self._stops and self.finish_reason is None:
            self._end("stop")

    def _read(self, text: str, is_last: bool) -> None:
        for span in self._parser.feed(text, is_last):
            if span.kind != "content" or span.start != self._held.start + len(self._held.text):
                self._release(len(self._held.text))
                self._held = Span("content", "", span.start)
            if span.kind == "content":
                self._hold(span.text)
            elif span.kind == "reasoning":
                self.pieces.append(Piece("reasoning", span.text))
            else:
                self.pieces.append(Piece("call", span.text, (), span.name, f"call_{secrets.token_hex(12)}"))
                self.calls += 1
                if self._has_one_call:
                    self._finish("stop")
            if self.finish_reason is not None:
                return

    def _hold(self, more: str) -> None:
        text, stops = self._held.text + more, self._stops
        self._held = Span("content", text, self._held.start)
        if not stops:
            return self._release(len(text))
        # The one that is complete first counts, so that the text does not depend on where tokens end.
        if found := [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]:
            self._release(min(found)[1])
            return self._finish("stop")
        starts = range(max(len(text) - max(map(len, stops), default=0), 0), len(text))
        self._release(next((at for at in starts if any(stop.startswith(text[at:]) for stop in stops)), len(text)))

    def _release(self, count: int) -> None:
        if not count:
            return
        _, text, start, _ = self._held
        own = []
        while self._scored and self._scored[0].start < start + count:
            if (scored := self._scored.popleft()).end > start or scored.start >= start:
                own.append(scored)
        self.pieces.append(Piece("content", text[:count], tuple(own)))
        self._held = Span("content", text[count:], start + count)

    def _finish(self, reason: str) -> None:
        self.finish_reason = "tool_calls" if self.calls and reason == "stop" else reason
