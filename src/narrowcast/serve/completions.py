"""POST /v1/completions"""

from typing import Annotated

from pydantic import BeforeValidator, Field, TypeAdapter

from narrowcast.serve.answer import Answer, Piece, Scored, Text
from narrowcast.serve.errors import RequestError
from narrowcast.serve.fields import MOST_CHOICES, MOST_LOGPROBS, Body, only
from narrowcast.serve.markup import Json
from narrowcast.serve.model import Prompt, ServedModel
from narrowcast.serve.reply import ChoicesReply, Target
from narrowcast.serve.vocabulary import name_of

MOST_ANSWERS = 1024  # for all of a request's prompts
_TOKENS = TypeAdapter(Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)])


def _prompts(given: object) -> list[str | list[int]]:
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if isinstance(given, list) and is_several else [given]
    return [each if isinstance(each, str) else _TOKENS.validate_python(each, strict=True) for each in prompts]


class CompletionBody(Body):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts)] = Field([""])
    max_tokens: int = Field(16, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    best_of: int | None = None
    echo: bool = False
    logprobs: Annotated[int | None, BeforeValidator(lambda it: None if it is False else it)] = Field(
        None, ge=0, le=MOST_LOGPROBS
    )
    suffix: Annotated[object, only("")] = None


class Completion(ChoicesReply):
    def __init__(self, target: Target, body: CompletionBody) -> None:
        if body.best_of not in (None, 1, body.n):
            raise RequestError("best_of: this server supports it only equal to n", "best_of", "unsupported_parameter")
        if len(body.prompt) * body.n > MOST_ANSWERS:
            raise RequestError(f"a request may ask for {MOST_ANSWERS} answers, over all its prompts", "prompt")
        model, self._body = target.model, body
        settings = body.settings(body.max_tokens, body.n, body.logprobs)
        settings = settings._replace(scores_prompt=body.echo and body.logprobs is not None, adapter=target.adapter)
        answers = [each for prompt in body.prompt for each in model.answers(Prompt(_encoded(model, prompt)), settings)]
        super().__init__("cmpl-", ("text_completion",) * 2, target, body, answers, body.n)
        self._vocabulary = model.vocabulary
        self._offsets: dict[int, int] = {}  # the length of each answer's prompt, in characters

    def events(self, index: int, pieces: list[Piece]) -> list[Json]:
        reason, begun = self.answers[index].finish_reason, self._begin(index)
        chunks = [self.chunk(index, **self._fields(index, [each])) for each in begun + pieces]
        return chunks if reason is None else [*chunks, self.chunk(index, reason, text="")]

    def choice(self, index: int) -> Json:
        return self._fields(index, self._begin(index) + self.answers[index].pieces)

    def _begin(self, index: int) -> list[Piece]:
        """The echo, if it is due. Its tokens' offsets count back from the answer's start."""
        if index in self._offsets:
            return []
        self._offsets[index] = 0
        if not self._body.echo and self._body.logprobs is None:
            return []
        given = self._body.prompt[index // self._body.n]
        text, scored = (
            self._read(given, self.answers[index]) if self._body.echo or isinstance(given, list) else ("", [])
        )
        text = given if isinstance(given, str) else text
        self._offsets[index] = len(text)
        scored = [each._replace(start=min(each.start - len(text), 0)) for each in scored]
        return [Piece("content", text, tuple(scored))] if self._body.echo else []

    def _read(self, given: str | list[int], answer: Answer) -> tuple[str, list[Scored]]:
        """A special token that the tokenizer put before a text has no characters in it."""
        text, special, logprobs = Text(self._vocabulary, False), self._vocabulary.special, answer.prompt_logprobs
        read = []
        for at, token in enumerate(answer.job.prompt):
            is_shown = token not in special or isinstance(given, list) or given.startswith(special[token], text.length)
            read.append(text.add(token, is_shown, logprobs[at - 1] if at and logprobs else None))
        return "".join(piece for piece, _ in read) + text.end(), [scored for _, scored in read]

    def _fields(self, index: int, pieces: list[Piece]) -> Json:
        scored = [each for piece in pieces for each in piece.scored]
        logprobs = self._body.logprobs is not None and {
            "tokens": [name_of(each.token) for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": list(map(_likeliest, scored)),
            "text_offset": [self._offsets[index] + each.start for each in scored],
        }
        return {"text": "".join(piece.text for piece in pieces), "logprobs": logprobs or None}


def _encoded(model: ServedModel, prompt: str | list[int]) -> list[int]:
    """An empty text is the start of a document."""
    if isinstance(prompt, list):
        return prompt
    tokens: list[int] = model.tokenizer(prompt, verbose=False)["input_ids"]
    return tokens or ([] if prompt or model.tokenizer.bos_token_id is None else [model.tokenizer.bos_token_id])


def _likeliest(scored: Scored) -> dict[str, float] | None:
    """With the chosen token. Of tokens that are spelled alike, the likeliest stands."""
    if scored.logprob is None:
        return None
    likeliest: dict[str, float] = {}
    for token, logprob in (*scored.likeliest, (scored.token, scored.logprob)):
        likeliest.setdefault(name_of(token), logprob)
    return likeliest
