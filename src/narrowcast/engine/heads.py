"""Drafts from a head that reads the model's hidden states, as a checkpoint's own for multi-token prediction does."""

import dataclasses
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from narrowcast.engine.assistant import Acceptance, run_twins
from narrowcast.engine.drafts import LONGEST_DRAFT
from narrowcast.engine.loop import Engine
from narrowcast.engine.runner import Pass
from narrowcast.engine.sequence import Sequence, Vectors


@dataclasses.dataclass
class Rows:
    """The hidden states of a sequence's tokens from the index `start` on, as far as they have not been used up."""

    start: int
    pieces: list[Tensor] = dataclasses.field(default_factory=list)
    length: int = 0

    def put(self, index: int, rows: Tensor) -> None:
        """In place of any from that index on."""
        rows, kept = rows[max(self.start - index, 0) :], max(index - self.start, 0)
        if len(rows) and kept <= self.length:
            while self.length > kept:
                last = self.pieces.pop()
                self.length -= len(last)
                self.pieces += [last[: kept - self.length]] if self.length < kept else []
            self.pieces.append(rows.clone())
            self.length = kept + len(rows)

    def read(self, start: int, end: int) -> Tensor:
        self.pieces = [torch.cat(self.pieces)] if len(self.pieces) > 1 else self.pieces
        return self.pieces[0][start - self.start : end - self.start]

    def drop_before(self, index: int) -> None:
        self.pieces = [self.read(index, self.start + self.length)]
        self.start, self.length = index, len(self.pieces[0])


class Reader(Acceptance):
    """A drafter that keeps the hidden states which the model's passes give. It has none for what a cache brought."""

    def __init__(self, most: int = LONGEST_DRAFT) -> None:
        super().__init__(most)
        self.rows: dict[Sequence, Rows] = {}

    def watch(self, done: Pass) -> None:
        for chunk, hidden in zip(done.chunks, done.hidden, strict=True):
            if hidden is not None:
                self.rows.setdefault(chunk.sequence, Rows(chunk.start)).put(chunk.start, hidden)

    def chances(self, sequence: Sequence) -> list[float]:
        rows = self.rows.get(sequence)
        is_ready = rows is not None and rows.start < len(sequence.tokens) - 1 <= rows.start + rows.length
        return super().chances(sequence) if is_ready else []

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self.rows.pop(sequence, None)


class Head(Reader):
    """The engine's model takes each token with the hidden state before it. Its own stands in for those to come."""

    def __init__(self, engine: Engine, cost: float) -> None:
        super().__init__()
        self.name: Hashable = id(engine.model)
        self.cost, self._engine = cost, engine
        self._twins: dict[Sequence, tuple[Sequence, int]] = {}  # with the index of the first hidden state

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        twins = {each: self._twin_of(each, length) for each, length in lengths.items()}
        owners = {twin: each for each, twin in twins.items()}

        def keep_guesses(done: Pass) -> None:
            for chunk, hidden in zip(done.chunks, done.hidden, strict=True):
                if chunk.picks and hidden is not None:
                    owner = owners[chunk.sequence]
                    self.rows[owner].put(self._twins[owner][1] + chunk.end, hidden[-1:])

        self._engine.watcher = keep_guesses
        run_twins(self._engine, twins.values())
        for each, twin in twins.items():  # what rests on a guess is read again, from the model's own state
            self._engine.cache.trim(twin.text, twin.prompt_length)
            self.rows[each].drop_before(self._twins[each][1] + twin.text.length)
        return {each: twin.answer for each, twin in twins.items()}

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        if sequence in self._twins:
            self._engine.cache.trim(self._twins.pop(sequence)[0].text, 0)

    def _twin_of(self, sequence: Sequence, length: int) -> Sequence:
        rows = self.rows[sequence]
        earlier, first = self._twins.get(sequence, (None, rows.start))
        twin = Sequence(sequence.tokens[first + 1 :], length, keeps_text=True)
        twin.vectors = Vectors(len(twin.tokens) + length, lambda start, end: rows.read(first + start, first + end))
        twin.position_shift, twin.returns_to = first + 1 + sequence.position_shift, len(twin.tokens)
        twin.text = self._engine.cache.new_text() if earlier is None else earlier.text
        self._twins[sequence] = twin, first
        return twin
