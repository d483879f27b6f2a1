"""Which tokens of which sequences go into the next pass, and who waits when pages run out."""

import bisect
import sys
from array import array
from collections import deque
from collections.abc import Mapping

from narrowcast.engine.cache import Cache, Text
from narrowcast.engine.sequence import Chunk, Sequence
from narrowcast.formats.catalog import ceil_div

LONGEST_STEP = 16  # tokens of one sequence: the last one chosen, and a draft. Such a step never waits for a prompt.
_MOST_SCORED = 512  # tokens of a prompt in one pass, since each gets a row of logits
_SHARED_PASS = 256  # tokens; the fewest with which a GPU multiplies at its full rate
_PASSES_A_BACKLOG = 12  # with more waiting than so many such passes take, they grow
_MOST_RETAINED, _MOST_RETAINED_WITH_STATES = 128, 16


class Scheduler:
    """A pass takes every sequence's step, and of prompts what `budget` tokens allow: short ones, then the oldest."""

    def __init__(self, cache: Cache, budget: int, most_rows: int, shares_prefixes: bool) -> None:
        self.cache, self.model, self.budget, self._most_rows = cache, cache.model, budget, most_rows
        self.shares_prefixes = shares_prefixes and self.model.resumes
        self.together = False  # whether every sequence gets its next token in the same pass
        self.spreads = False  # whether prompts are spread over the passes that answers need anyway
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._retained: dict[Text, array[int]] = {}  # finished texts, the least recently used first

    def schedule(self, drafts: Mapping[Sequence, list[int]], in_flight: Mapping[Sequence, int]) -> list[Chunk]:
        """`in_flight` has the sequences whose next token is being chosen, with their places among the picks."""
        self._admit()
        for sequence in self.running:
            self._follow_horizon(sequence, sequence in in_flight)
        queue = deque(sorted(self.running, key=lambda each: (each.unread > LONGEST_STEP, each.unread > self.budget)))
        holds_back, budget, chunks = self.together and not self._can_all_finish(), self._budget_now(), []
        while queue:
            sequence = queue.popleft()
            if sequence in in_flight:
                chunk = self._step_ahead(sequence, in_flight[sequence])
            else:
                chunk = self._chunk(sequence, budget, drafts.get(sequence, []), holds_back)
            if chunk is not None and self._make_room(chunk, queue):
                chunks.append(chunk)
                budget -= 0 if chunk.is_prefill else len(chunk.tokens)
        return chunks

    def most_drafted(self, sequence: Sequence) -> int:
        """A draft ends before the answer must, and before anything that changes how tokens are read."""
        most = min(self._stretch(sequence), LONGEST_STEP) - sequence.unread
        most = min(most, sequence.room - 1, LONGEST_STEP if sequence.most_drafted is None else sequence.most_drafted)
        most = min(most, self.model.context - 1 - sequence.last_position)
        while most > 0 and self.model.horizon(sequence.last_position + most) != sequence.text.horizon:
            most -= 1
        return max(most, 0)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        sequence.is_done = True
        if sequence.keeps_text:
            return
        text, sequence.text = sequence.text, self.cache.new_text()
        self.cache.trim(text, len(sequence.tokens) if self._may_share(sequence) else 0)
        if text.length:
            self._retain(text, sequence.tokens[: text.length])

    def evict(self) -> bool:
        """The oldest finished text, if there is one."""
        for text in self._retained:
            self._drop(text)
            return True
        return False

    def _budget_now(self) -> int:
        """A GPU's step waits for the weights, and a prompt for arithmetic. In one pass, each hides the other."""
        prompts = [each.unread for each in self.running if each.unread > LONGEST_STEP]
        if not self.spreads or not 0 < len(prompts) < len(self.running):
            return self.budget
        steps = sum(max(each.unread, 1) for each in self.running if each.unread <= LONGEST_STEP)
        tokens = steps + ceil_div(sum(prompts), _PASSES_A_BACKLOG)
        return min(ceil_div(tokens, _SHARED_PASS) * _SHARED_PASS, self.budget)

    def _step_ahead(self, sequence: Sequence, source: int) -> Chunk | None:
        """For a token that is not known yet. If it ends the answer, the step is wasted and nothing sees it."""
        if sequence.room <= 1 or sequence.unread or sequence.last_position + 1 >= self.model.context:
            return None
        return Chunk(sequence, sequence.text.length, [0], 0, 1, source)

    def _chunk(self, sequence: Sequence, budget: int, draft: list[int], holds_back: bool) -> Chunk | None:
        start, unread = sequence.text.length, sequence.unread
        count = min(unread, self._stretch(sequence))
        if unread > LONGEST_STEP and not self._goes_whole(sequence):
            count = min(count, budget)
        if holds_back and count == unread:
            count = 0 if start == 0 and sequence.prefill else count - 1
        if count <= 0:
            return None
        is_whole = count == unread and sequence.finish_reason is None
        draft = draft if is_whole else []
        tokens = [*sequence.tokens[start : start + count], *draft]
        return Chunk(sequence, start, tokens, len(draft), is_whole + len(draft))

    def _stretch(self, sequence: Sequence) -> int:
        """How many tokens one pass can read from where its text ends."""
        start, size, vectors = sequence.text.length, self.model.attention_chunk, sequence.vectors
        if start == 0 and sequence.prefill is not None:
            return sequence.prefill.length
        limits = (
            size and size - start % size,
            vectors and max(vectors.length - start, 0),
            start < sequence.prompt_length - 1 and sequence.chunk_size,
            start < sequence.prompt_length - 1 and sequence.sampling.scores_prompt and _MOST_SCORED,
        )
        return min(filter(None, limits), default=sys.maxsize)

    def _goes_whole(self, sequence: Sequence) -> bool:
        return not self.model.resumes or (sequence.text.length == 0 and sequence.prefill is not None)

    def _can_all_finish(self) -> bool:
        cut = [each.unread for each in self.running if not self._goes_whole(each)]
        is_in_budget = sum(cut) <= self.budget or max(cut) <= LONGEST_STEP
        return len(self.running) == 1 or (is_in_budget and all(s.unread <= self._stretch(s) for s in self.running))

    def _follow_horizon(self, sequence: Sequence, is_in_flight: bool) -> None:
        horizon = self.model.horizon(sequence.last_position + is_in_flight)
        if horizon != sequence.text.horizon and self.model.restarts:
            self.cache.trim(sequence.text, 0)
        sequence.text.horizon = horizon

    def _make_room(self, chunk: Chunk, others: deque[Sequence]) -> bool:
        """Finished texts go first, then the newest sequences that are not in this pass yet, and then its own."""
        sequence = chunk.sequence
        while not self.cache.append(sequence.text, len(chunk.tokens), chunk.is_prefill and not sequence.keeps_all):
            if self.evict():
                continue
            victim = max([sequence, *others], key=self.running.index)
            self.cache.trim(victim.text, 0)
            self.running.remove(victim)
            self.waiting.appendleft(victim)
            if victim is sequence:
                return False
            others.remove(victim)
        return True

    def _admit(self) -> None:
        """In order, while all that have begun could read what they have so far."""
        while self.waiting and len(self.running) < self._most_rows:
            sequence = self.waiting[0]
            if not self._share_prefix(sequence):
                return
            if self.running and not self._has_room_for([*self.running, sequence]):
                self.cache.trim(sequence.text, 0)
                return
            sequence.reused = sequence.reused if sequence.passes else sequence.text.length
            self.running.append(self.waiting.popleft())

    def _has_room_for(self, sequences: list[Sequence]) -> bool:
        pages_for = self.cache.pages_for
        for window, pool in self.cache.pools.items() if self.cache.is_bounded else ():
            held = {page for each in sequences for page in each.text.pages[window]} - {0}
            to_come = (
                max(pages_for(len(each.tokens) + 1) - each.text.length // self.cache.page_size, 0) for each in sequences
            )
            if len(held) + sum(to_come) > pool.size:
                return False
        return True

    def _may_share(self, sequence: Sequence) -> bool:
        """Whether its tokens alone decide what is in its pages."""
        is_plain = sequence.prefill is None and sequence.vectors is None and not sequence.position_shift
        return self.shares_prefixes and is_plain and sequence.finish_reason != "error"

    def _share_prefix(self, sequence: Sequence) -> bool:
        """False if it had better wait, since a running sequence is about to read much of its prompt."""
        if not self._may_share(sequence) or sequence.sampling.scores_prompt:
            return True
        wanted, horizon = sequence.tokens[:-1], self.model.horizon(sequence.last_position)
        donors = self._retained | {each.text: each.tokens for each in self.running if self._may_share(each)}
        best, usable = None, 0
        for text, tokens in donors.items():
            if text.horizon != horizon or tokens[: usable + 1] != wanted[: usable + 1]:
                continue
            common = _common_length(wanted, tokens)
            if common - text.length >= self.cache.page_size:
                return False
            if (length := self.cache.usable_length(text, common)) > usable:
                best, usable = text, length
        if best is not None:
            sequence.text = self.cache.fork(best, usable)
            if best in self._retained:
                self._retained[best] = self._retained.pop(best)
        return True

    def _retain(self, text: Text, tokens: "array[int]") -> None:
        for other, theirs in list(self._retained.items()):
            if tokens[: len(theirs)] == theirs and self.cache.usable_length(text, len(theirs)) == len(theirs):
                self._drop(other)
        self._retained[text] = tokens
        if len(self._retained) > (_MOST_RETAINED_WITH_STATES if self.model.states else _MOST_RETAINED):
            self.evict()

    def _drop(self, text: Text) -> None:
        self.cache.trim(text, 0)
        del self._retained[text]


def _common_length(a: "array[int]", b: "array[int]") -> int:
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda length: a[:length] != b[:length])
