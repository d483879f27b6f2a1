"""The engine: schedule, run, sample.

    engine.add(sequence := Sequence(prompt, most_new_tokens=32))
    while engine.is_busy:
        engine.step()
    sequence.answer

One thread uses it at a time.
"""

import sys
import time
from collections.abc import Callable

from narrowcast.engine.cache import PAGE_SIZE, Cache
from narrowcast.engine.drafts import Drafter, Pace
from narrowcast.engine.model import Model
from narrowcast.engine.runner import Pass, Runner
from narrowcast.engine.sampler import Choice, Picker, Sampler
from narrowcast.engine.scheduler import Scheduler
from narrowcast.engine.sequence import Chunk, FinishReason, Sequence
from narrowcast.errors import ArgumentError
from narrowcast.ops.step import NO_TOKEN

BUDGET = 4096  # tokens in one pass; enough to fill a GPU


class Engine:
    """With `cache_tokens`, sequences take turns when the cache is full. Without, it grows.

    `shares_prefixes` keeps finished texts for later ones that begin alike, so the weights must then not change.
    """

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int | None = None,
        budget: int = BUDGET,
        most_rows: int = sys.maxsize,
        shares_prefixes: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> None:
        self.model, self.cache = model, Cache(model, cache_tokens, page_size)
        self.scheduler, self.runner = Scheduler(self.cache, budget, most_rows, shares_prefixes), Runner(self.cache)
        self.pace = Pace(self.scheduler, self.runner)
        self.picker: Picker = Sampler()
        self.drafter: Drafter | None = None
        self.watcher: Callable[[Pass], None] | None = None  # sees each pass once it is queued, as a drafter does
        # The next pass is queued before Python sees the last one's tokens, so that a GPU never waits for it.
        self.runs_ahead = model.device.type == "cuda" and model.can_capture
        self._ahead: Pass | None = None
        self._clock = 0.0  # when the device could start on the pass that is waited for

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, sequence: Sequence) -> None:
        if not sequence.tokens:
            raise ArgumentError("the prompt is empty")
        if self.cache.is_bounded and (length := len(sequence.tokens) + sequence.room) > self.cache.capacity:
            raise ArgumentError(f"the prompt and answer may take {length} tokens; the cache has {self.cache.capacity}")
        sequence.finish_reason, sequence.is_done = None if sequence.room > 0 else "length", False
        if not sequence.text.length:
            sequence.text = self.cache.new_text()
        self.scheduler.waiting.append(sequence)
        self._let_go_if_read(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason = "cancelled") -> None:
        """End it from outside, as for a stop string or a client that hung up."""
        if not sequence.is_done:
            sequence.finish_reason = reason
            self._let_go_if_read(sequence)

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        """Go on with tokens that need not be chosen, as those that a grammar forces. One pass reads them all."""
        self.cache.trim(sequence.text, len(sequence.tokens))  # of a draft that is being checked
        self._append(Chunk(sequence, len(sequence.tokens), [], 0, 0), tokens)
        self._let_go_if_read(sequence)

    def step(self) -> list[Sequence]:
        """One pass. Returns the sequences that were in it."""
        current, self._ahead = self._ahead, None
        if current is None:
            self._clock = time.perf_counter()
            if (current := self._run(self.scheduler.schedule(self._drafts(), {}))) is None:
                return []
        chunks = [chunk for chunk in current.chunks if not chunk.sequence.is_done]
        pickers = [chunk for chunk in current.chunks if chunk.picks]
        if isinstance(self.picker, Sampler):
            self.picker.begin_masks(pickers)
        following = self._schedule_ahead(pickers)
        choice = self.picker.pick(current.chunks, current.logits)
        self._ahead = self._run(following, choice)
        new_tokens = choice.wait()
        self._time(current)
        for chunk, tokens in zip(pickers, new_tokens, strict=True):
            if chunk.is_awaited:
                self._accept(chunk, tokens)
        for sequence in (chunk.sequence for chunk in chunks if not chunk.sequence.is_done):
            keeps_all = sequence.keeps_all or self.scheduler.shares_prefixes
            self.cache.settle(sequence.text, min(len(sequence.tokens) - 1, sequence.returns_to), keeps_all)
            self._let_go_if_read(sequence)
        # The caller may yet end a sequence whose next position the model does not have.
        may_go_on = self.runs_ahead and all(each.last_position < self.model.context for each in self.scheduler.running)
        if may_go_on and self._ahead is None and self.scheduler.running and not self.picker.in_lockstep:
            self._ahead = self._run(self.scheduler.schedule(self._drafts(), {}))  # the caller's work is then hidden
        return [chunk.sequence for chunk in chunks]

    def _run(self, chunks: list[Chunk], choice: Choice | None = None) -> Pass | None:
        if not chunks:
            return None
        done = self.runner.run(chunks, choice and choice.picks)
        for watch in filter(None, (self.watcher, self.drafter.watch if self.drafter else None)):
            watch(done)
        return done

    def _draft_lengths(self, ahead: int) -> dict[Sequence, int]:
        if self.drafter is None or not self.model.resumes or not self.scheduler.running:
            return {}
        return self.pace.lengths(self.drafter, self.picker.in_lockstep, ahead)

    def _drafts(self) -> dict[Sequence, list[int]]:
        if self.drafter is None or not (lengths := self._draft_lengths(0)):
            return {}
        drafts = self.drafter.draft({each: length for each, length in lengths.items() if length})
        if self.model.rows != "ragged":  # wrong tokens cost less than a pass of its own for each length
            longest = max(each.unread + len(draft) for each, draft in drafts.items())
            for each in lengths:
                length = min(longest - each.unread, self.scheduler.most_drafted(each))
                drafts[each] = (drafts.get(each, []) + [0] * longest)[: max(length, 0)]
        return drafts

    def _schedule_ahead(self, pickers: list[Chunk]) -> list[Chunk]:
        """Nothing if the next pass should check a draft, which needs the tokens first."""
        if not self.runs_ahead or any(chunk.drafted for chunk in pickers) or self._draft_lengths(1):
            return []
        in_flight = {chunk.sequence: place for place, chunk in enumerate(pickers) if chunk.is_awaited}
        return self.scheduler.schedule({}, in_flight)

    def _time(self, done: Pass) -> None:
        started, self._clock = self._clock, time.perf_counter()
        if self.drafter is not None and done.is_warm and (self._ahead is None or self._ahead.is_warm):
            self.pace.note(done.chunks, self.drafter, self._clock - started)

    def _accept(self, chunk: Chunk, tokens: list[int]) -> None:
        sequence = chunk.sequence
        sequence.passes += 1
        self._append(chunk, tokens)
        if chunk.drafted:
            self.cache.trim(sequence.text, len(sequence.tokens) - 1)
        for index in range(len(sequence.tokens), chunk.end + 1):
            sequence.logprobs.pop(index, None)

    def _append(self, chunk: Chunk, tokens: list[int]) -> None:
        sequence, before = chunk.sequence, len(chunk.sequence.tokens)
        for token in tokens:
            if token == NO_TOKEN:
                sequence.finish_reason = "error"
                break
            sequence.tokens.append(token)
            if token in sequence.stop_tokens or not sequence.room:
                sequence.finish_reason = "stop" if token in sequence.stop_tokens else "length"
                break
        if self.drafter is not None:
            self.drafter.learn(chunk, sequence.tokens[before:].tolist())

    def _let_go_if_read(self, sequence: Sequence) -> None:
        if sequence.finish_reason is None:
            return
        ahead = [] if self._ahead is None else [chunk.sequence for chunk in self._ahead.chunks]
        if sequence.keeps_text:
            self.cache.trim(sequence.text, len(sequence.tokens) - 1)
        is_unscored = sequence.sampling.scores_prompt and sequence.prompt_length - 1 not in sequence.logprobs
        has_more = (is_unscored and sequence in ahead) or ((is_unscored or sequence.keeps_text) and sequence.unread > 0)
        if has_more and sequence.finish_reason in ("stop", "length"):
            return
        self.scheduler.remove(sequence)
        if all(each.is_done for each in ahead):
            self._ahead = None
        if self.drafter is not None:
            self.drafter.forget(sequence)
