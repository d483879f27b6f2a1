"""Drafts from a smaller model, which runs in an engine of its own."""

from collections.abc import Hashable, Iterable, Mapping

from narrowcast.engine.drafts import LONGEST_DRAFT, Tally, cumulative
from narrowcast.engine.loop import Engine
from narrowcast.engine.runner import Pass
from narrowcast.engine.sequence import Chunk, Sampling, Sequence

_EXPECTED = 0.7
_FADING = 0.98  # for each token without a draft, so that a drafter that was given up is tried again


class Acceptance:
    """The chances of a drafter that only a pass can score."""

    def __init__(self, most: int = LONGEST_DRAFT) -> None:
        self._most = min(most, LONGEST_DRAFT)
        self._tallies: dict[Sequence, Tally] = {}

    def chances(self, sequence: Sequence) -> list[float]:
        if sequence not in self._tallies:
            self._tallies[sequence] = Tally(_EXPECTED)
        return cumulative([self._tallies[sequence].chance] * self._most)

    def learn(self, chunk: Chunk, tokens: list[int]) -> None:
        if (tally := self._tallies.get(chunk.sequence)) is None:
            return
        tally.fade(1 if chunk.drafted else _FADING)
        for guess, token in zip(chunk.draft, tokens, strict=False):
            tally.note(guess == token)

    def forget(self, sequence: Sequence) -> None:
        self._tallies.pop(sequence, None)


def run_twins(engine: Engine, twins: Iterable[Sequence]) -> None:
    engine.scheduler.together = True
    for twin in twins:
        engine.add(twin)
    while engine.is_busy:
        engine.step()


class Assistant(Acceptance):
    """The two models must have one vocabulary."""

    def __init__(self, engine: Engine, cost: float, most: int = LONGEST_DRAFT) -> None:
        super().__init__(most)
        self.name: Hashable = id(engine.model)
        self.cost, self._engine = cost, engine
        self._twins: dict[Sequence, Sequence] = {}

    def chances(self, sequence: Sequence) -> list[float]:
        return super().chances(sequence)[: max(self._engine.model.context - len(sequence.tokens), 0)]

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        twins = {each: self._twin_of(each, length) for each, length in lengths.items()}
        run_twins(self._engine, twins.values())
        return {each: twin.tokens[len(each.tokens) :].tolist() for each, twin in twins.items()}

    def watch(self, done: Pass) -> None:
        return None

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        if (twin := self._twins.pop(sequence, None)) is not None:
            self._engine.cache.trim(twin.text, 0)

    def _twin_of(self, sequence: Sequence, length: int) -> Sequence:
        """The same text in the assistant's cache, without what was wrong of its last draft."""
        if sequence not in self._twins:
            rule, noise, _, penalized, *_ = sequence.sampling
            # With the model's own noise, the two mostly draw the same token. Without, the likeliest is the best bet.
            sampling = Sampling(rule if noise else rule._replace(temperature=0.0), noise, penalized=penalized)
            twin = Sequence(sequence.tokens[: sequence.prompt_length], 0, sampling, keeps_text=True)
            twin.text = self._engine.cache.new_text()
            self._twins[sequence] = twin
        twin = self._twins[sequence]
        end = min(len(twin.tokens), len(sequence.tokens) - 1)
        recent = range(max(len(twin.tokens) - LONGEST_DRAFT, 0), end)
        self._engine.cache.trim(twin.text, next((at for at in recent if twin.tokens[at] != sequence.tokens[at]), end))
        twin.tokens, twin.returns_to = sequence.tokens[:], len(sequence.tokens)
        twin.most_new_tokens = len(twin.tokens) - twin.prompt_length + length
        return twin
