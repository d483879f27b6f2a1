"""Guesses at a sequence's next tokens, which one pass then checks; and how long a guess is worth its cost."""

import itertools
import math
import operator
import statistics
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

from narrowcast.engine.runner import Pass, Runner
from narrowcast.engine.scheduler import LONGEST_STEP, Scheduler
from narrowcast.engine.sequence import Chunk, Sequence

LONGEST_DRAFT = LONGEST_STEP - 1
_LENGTHS = (1, 2, 3, 4, 5, 7, 11, LONGEST_DRAFT)
_LEAST_CHANCE = 0.05  # of a token that is worth drafting
_LEAST_GAIN = 1.04
_LEAST_GAIN_TO_TRY = 1.25  # on a CPU, whose first two passes of a size take ten steps' time to make its graph
_TIMES_KEPT = 5
_STEPS_REMEMBERED = 1024
_TIMES_NEEDED = 2  # of plain steps, before anything can be weighed against them


class Drafter(Protocol):
    name: Hashable  # drafters of one name cost the same
    cost: float  # a first guess at the time to draft a token, in plain steps

    def chances(self, sequence: Sequence) -> list[float]:
        """For each token that it could draft now, the chance that the draft is right up to there."""

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Of those lengths at most."""

    def watch(self, done: Pass) -> None:
        """Sees each pass as soon as it is queued."""

    def learn(self, chunk: Chunk, tokens: list[int]) -> None:
        """These have just been added to the chunk's sequence."""

    def forget(self, sequence: Sequence) -> None: ...


class Tally:
    """How often guesses were right, with more weight on recent ones."""

    def __init__(self, expected: float) -> None:
        self._expected, self._right, self._count = expected, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._right + 2 * self._expected) / (self._count + 2)

    def note(self, is_right: bool) -> None:
        self.fade(0.95)
        self._right, self._count = self._right + is_right, self._count + 1

    def fade(self, factor: float) -> None:
        self._right, self._count = self._right * factor, self._count * factor


class Step(NamedTuple):
    """What decides the time of a pass without prompts."""

    rows: int
    width: int
    tokens: int
    length: int = 0  # of the drafts
    drafter: Hashable = None

    @property
    def plain(self) -> "Step":
        return Step(self.rows, self.width, self.rows)


class Pace:
    """Chooses the length of drafts that gives most tokens a second, by the times that this engine's steps took."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner, self._is_gpu = scheduler, runner, runner.device.type == "cuda"
        self._seconds: dict[Step, deque[float]] = {}  # of plain steps
        self._ratios: dict[Step, deque[float]] = {}  # of other steps' times to those
        # A GPU stands idle while a draft is made and launched, for any length. By rows, in plain steps.
        self._idle: dict[int, deque[float]] = {}
        self._noted = 0

    def lengths(self, drafter: Drafter, in_lockstep: bool, ahead: int = 0) -> dict[Sequence, int]:
        """Empty if no draft pays. With `ahead`, as far as can be told while that many tokens are still unknown."""
        scheduler = self._scheduler
        running = scheduler.running
        chances = [drafter.chances(each)[ahead:] for each in running]
        chances = [[chance for chance in own if chance >= _LEAST_CHANCE] for own in chances]
        if not (all if scheduler.together else any)(chances):
            return {}
        plain = self._step([1] * len(running), max(len(each.tokens) for each in running))
        is_decoding = all(each.unread <= LONGEST_STEP and each.finish_reason is None for each in running)
        if not is_decoding or len(self._seconds.get(plain, ())) < _TIMES_NEEDED:
            return {}
        chances = [own[: scheduler.most_drafted(each)] for each, own in zip(running, chances, strict=True)]
        best, best_rate, unread = 0, _LEAST_GAIN, sum(max(each.unread, 1) for each in running)
        gains, counts = self._gains(chances, in_lockstep), list(map(len, chances))
        for length in (each for each in _LENGTHS if each <= len(gains)):
            tokens = self._runner.padded(unread + sum(min(count, length) for count in counts))
            ratios = sorted(self._ratios_of(Step(plain.rows, plain.width, tokens, length, drafter.name), drafter))
            if (rate := (1 + gains[length - 1]) / ratios[len(ratios) // 2]) > best_rate:
                best, best_rate = length, rate
        return {each: min(count, best) for each, count in zip(running, counts, strict=True)} if best else {}

    def note(self, chunks: list[Chunk], drafter: Drafter, seconds: float) -> None:
        counts, length = [len(chunk.tokens) for chunk in chunks], max(chunk.drafted for chunk in chunks)
        step = self._step(counts, max(chunk.end - chunk.drafted for chunk in chunks))
        self._noted += 1
        if self._noted % _STEPS_REMEMBERED == 0:  # a busy spell must not rule a length out for good
            self._ratios.clear()
            self._idle.clear()
        if max(counts) == 1:
            self._seconds.setdefault(step, deque(maxlen=_TIMES_KEPT)).append(seconds)
        elif length and step.plain in self._seconds:
            ratio = seconds / statistics.median(self._seconds[step.plain])
            step = step._replace(length=length, drafter=drafter.name)
            self._ratios.setdefault(step, deque(maxlen=_TIMES_KEPT)).append(ratio)
            if self._is_gpu:
                self._idle.setdefault(step.rows, deque([0.0], _TIMES_KEPT)).append(ratio - self._guess(step, drafter))

    def _step(self, counts: list[int], longest: int) -> Step:
        runner = self._runner
        return Step(runner.padded(len(counts)), runner.width_for(longest), runner.padded(sum(counts)))

    def _ratios_of(self, step: Step, drafter: Drafter) -> list[float]:
        """They start from a hopeful guess, so that a length is tried, and one slow step does not rule it out."""
        measured = self._ratios.get(step, ())
        guess = self._guess(step, drafter) + max(statistics.median_low(self._idle.get(step.rows, [0.0])), 0.0)
        if not measured and not self._is_gpu:
            guess *= _LEAST_GAIN_TO_TRY
        return ([guess] * 3 + [*measured])[-_TIMES_KEPT:]

    def _guess(self, step: Step, drafter: Drafter) -> float:
        more = step.tokens - step.rows  # which a GPU multiplies in nearly the time of one
        return (1.1 + more / 128 if self._is_gpu else 1 + 0.15 * more / step.rows) + step.length * drafter.cost

    def _gains(self, chances: list[list[float]], in_lockstep: bool) -> list[float]:
        """The tokens that drafts of each length should add: to the slowest sequence if all are waited for."""
        if in_lockstep or len(chances) == 1:
            return list(itertools.accumulate(map(math.prod, zip(*chances, strict=False))))
        longest = max(map(len, chances))
        sums = zip(*(itertools.accumulate(own + [0.0] * (longest - len(own))) for own in chances), strict=True)
        return [min(each) if self._scheduler.together else statistics.fmean(each) for each in sums]


def cumulative(chances: list[float]) -> list[float]:
    return list(itertools.accumulate(chances, operator.mul))
