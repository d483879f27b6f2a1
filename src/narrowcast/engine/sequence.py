"""One text in the making, and its part in one pass."""

import sys
from array import array
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from narrowcast.engine.cache import Cache, Text
from narrowcast.ops.step import Rule

# "error": its scores held NaN, or left no token to draw.
FinishReason = Literal["stop", "length", "cancelled", "error"]


class Constraint(Protocol):
    """Limits one answer, as a grammar does. Its owner keeps it up with the answer."""

    @classmethod
    def masks(cls, places: list[tuple[Self, int, list[int]]], rows: int) -> Future[np.ndarray]:
        """For a whole pass: [rows, bytes] with a bit for each token, the lowest first, which is set if that is allowed.

        Each constraint comes with its first row and its draft, as for `Sampling.adjust`. Other rows allow everything.
        """


class Sampling(NamedTuple):
    rule: Rule = Rule()
    # Fills a vector with exponential noise for the answer's token of that index, the same each time it is asked.
    # Without it, the noise comes from torch's own generator.
    noise: Callable[[int, Tensor], object] | None = None
    # Changes float32 logits in place. Row 0 is for the token after all that the sequence has,
    # and each further row for that after one more token of the draft, which is the second argument.
    adjust: Callable[[Tensor, list[int]], object] | None = None
    penalized: "array[int] | None" = None  # the prompt as penalties see it, if that is not the sequence's
    logprobs: int | None = None  # note each new token's log-probability, and those of so many likeliest ones
    scores_prompt: bool = False  # and those of the prompt's tokens after the first
    constraint: Constraint | None = None


class Logprobs(NamedTuple):
    """By the model's own logits, before any rule."""

    chosen: float
    likeliest: list[tuple[int, float]]


class Prefill(NamedTuple):
    """The start of a text that someone else reads, as for images or a caller's cache."""

    length: int
    # Writes it into the pages and newest slots of the sequences that have this function and begin now. If it is their
    # whole prompt, it returns the logits that follow.
    write: Callable[[Cache, list["Sequence"]], Tensor | None]


class Vectors(NamedTuple):
    """What the model takes beside the first `length` tokens."""

    length: int
    read: Callable[[int, int], Tensor]  # of the tokens from one index to another: [tokens, size]


@dataclass(eq=False)
class Sequence:
    prompt: InitVar[Iterable[int]]
    most_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: Collection[int] = ()  # each ends the answer, and is its last token
    _: KW_ONLY
    prefill: Prefill | None = None
    vectors: Vectors | None = None
    position_shift: int = 0  # a token's position less its index
    horizon_shift: int = 0  # the same for the batch's longest text, where that decides the horizon
    padding: int = 0  # masked tokens before the text, which some models count
    chunk_size: int | None = None  # the most tokens for one pass
    most_drafted: int | None = None
    keeps_all: bool = False  # even the pages behind a window
    returns_to: int = sys.maxsize  # a length to which its owner may yet trim it
    keeps_text: bool = False  # once it is done: all tokens but the last are then in `text`, for the caller to trim

    tokens: "array[int]" = field(init=False)  # the prompt, then the answer
    prompt_length: int = field(init=False)
    logprobs: dict[int, Logprobs] = field(init=False, default_factory=dict)  # by index in `tokens`
    finish_reason: FinishReason | None = field(init=False, default=None)
    is_done: bool = field(init=False, default=False)  # the engine has let go of it
    reused: int = field(init=False, default=0)  # tokens of the prompt that the cache had already
    passes: int = field(init=False, default=0)  # that gave it tokens
    text: Text = field(init=False, default_factory=lambda: Text({}))

    def __post_init__(self, prompt: Iterable[int]) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    @property
    def room(self) -> int:
        """For more tokens."""
        return self.prompt_length + self.most_new_tokens - len(self.tokens)

    @property
    def unread(self) -> int:
        """Tokens that have yet to pass through the model. The last of a finished text need not."""
        return len(self.tokens) - self.text.length - (self.finish_reason is not None)

    @property
    def last_position(self) -> int:
        """As its horizon goes by it."""
        return len(self.tokens) - 1 + self.horizon_shift


class Chunk(NamedTuple):
    """Consecutive tokens of a sequence, from the index `start`."""

    sequence: Sequence
    start: int
    tokens: list[int]  # they end with the draft
    drafted: int
    picks: int  # for how many of the last tokens a successor is chosen
    source: int | None = None  # if its only token is still being chosen: its place among the last pass's picks

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]

    @property
    def is_awaited(self) -> bool:
        """Whether its picks still count. Its sequence may have ended, or got tokens, while the pass was queued."""
        return self.sequence.finish_reason is None and len(self.sequence.tokens) <= self.end - self.drafted

    @property
    def is_prefill(self) -> bool:
        return self.start == 0 and self.sequence.prefill is not None

    @property
    def has_vectors(self) -> bool:
        return self.sequence.vectors is not None and self.start < self.sequence.vectors.length

    @property
    def wanted(self) -> int:
        """For how many of the last tokens logits are needed."""
        is_scored = self.sequence.sampling.scores_prompt and self.start < self.sequence.prompt_length - 1
        return len(self.tokens) if is_scored and not self.is_prefill else self.picks
