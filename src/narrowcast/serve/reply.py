"""What a route makes of a request: the answers that it needs, and how they are written."""

import secrets
import time
from typing import NamedTuple

from narrowcast.serve.answer import Answer, Piece
from narrowcast.serve.errors import RequestError
from narrowcast.serve.fields import Body
from narrowcast.serve.grammar import Grammars
from narrowcast.serve.markup import Json
from narrowcast.serve.model import ServedModel


class Target(NamedTuple):
    """The model as a request names it."""

    name: str
    model: ServedModel
    adapter: str | None
    grammars: Grammars


class Usage(NamedTuple):
    prompt: int
    cached: int
    answer: int
    reasoning: int


class Reply:
    """A stream has `opening`, then `events` as the answers grow, then `closing`. Each prompt has `n` answers."""

    names_events = False  # if not, a stream ends with [DONE]

    def __init__(self, prefix: str, target: Target, body: Body, answers: list[Answer], n: int) -> None:
        self.answers, self.is_streamed, self._n = answers, body.stream, n
        self.id, self.created, self.name = prefix + secrets.token_hex(16), int(time.time()), target.name

    @property
    def usage(self) -> Usage:
        firsts = self.answers[:: self._n]
        return Usage(
            sum(len(each.job.prompt) for each in firsts),
            sum(each.reused for each in firsts),
            sum(each.tokens for each in self.answers),
            sum(each.reasoning_tokens for each in self.answers),
        )

    def opening(self) -> list[Json]:
        return []

    def events(self, index: int, pieces: list[Piece]) -> list[Json]:
        """For an answer's new pieces. The last call for it comes once it has a finish reason."""
        raise NotImplementedError

    def closing(self) -> list[Json]:
        raise NotImplementedError

    def failure(self, error: RequestError) -> list[Json]:
        """In place of `closing`."""
        return [{"error": error.fields}]

    def whole(self) -> Json:
        raise NotImplementedError


class ChoicesReply(Reply):
    """As both kinds of completions are written. `kinds` names the whole object and a stream's."""

    def __init__(
        self, prefix: str, kinds: tuple[str, str], target: Target, body: Body, answers: list[Answer], n: int
    ) -> None:
        super().__init__(prefix, target, body, answers, n)
        self._head = {"id": self.id, "object": kinds[body.stream], "created": self.created, "model": self.name}
        self._head |= {"service_tier": "default"} if body.service_tier else {}
        self._streams_usage = body.stream and body.stream_options.include_usage

    def chunk(
        self, index: int, finish_reason: str | None = None, logprobs: Json | None = None, **fields: object
    ) -> Json:
        choice = {"index": index, **fields, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice], **({"usage": None} if self._streams_usage else {})}

    def choice(self, index: int) -> Json:
        """A whole answer's own fields."""
        raise NotImplementedError

    def closing(self) -> list[Json]:
        return [self._with_usage([])] if self._streams_usage else []

    def whole(self) -> Json:
        answers = enumerate(self.answers)
        return self._with_usage(
            [{"index": at, **self.choice(at), "finish_reason": it.finish_reason} for at, it in answers]
        )

    def _with_usage(self, choices: list[Json]) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.answer,
            "total_tokens": usage.prompt + usage.answer,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
        return {**self._head, "choices": choices, "usage": counts}
