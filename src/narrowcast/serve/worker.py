"""Jobs in, tokens out. One thread drives the engines; any other may submit and cancel."""

import contextlib
import functools
import gc
import logging
import queue
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from narrowcast.engine import sequence as sequences
from narrowcast.engine.loop import Engine
from narrowcast.engine.sampler import seeded_noise, to_device
from narrowcast.engine.sequence import Logprobs, Sampling, Sequence
from narrowcast.errors import ArgumentError
from narrowcast.integrations.transformers import serving
from narrowcast.ops.step import Rule
from narrowcast.serve.errors import RequestError

_TURN = 0.25  # seconds for one adapter's requests while another's wait
_BETWEEN_DELIVERIES = 0.02  # seconds, for a job; the thread that sends them competes with this one for the interpreter
_MOST_AT_THAT_PACE = 12  # more jobs share as many deliveries
_LONGEST_SLEEP = 0.1


class Constraint(sequences.Constraint, Protocol):
    def forced(self) -> list[int]:
        """The answer's next tokens, as far as there is no choice."""

    def follow(self, tokens: list[int]) -> int | None:
        """Takes the answer's next tokens. If it is complete with some of them, returns how many."""


@dataclass(eq=False)
class Job:
    prompt: list[int]
    most_new_tokens: int
    rule: Rule = field(default_factory=Rule)
    seed: int | None = None
    bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None
    logprobs: int | None = None
    scores_prompt: bool = False
    images: serving.Images | None = None
    adapter: str | None = None
    end_tokens: Collection[int] = ()


@dataclass
class Update:
    """What a job has got since the last."""

    job: Job
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # of those, if it asks
    prompt_logprobs: list[Logprobs] | None = None  # of the prompt's tokens after the first, in the first update
    reused: int = 0
    finish_reason: str | None = None  # "stop" or "length"
    error: RequestError | None = None

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


class _Started(NamedTuple):
    sequence: Sequence
    engine: Engine | serving.OrdinaryEngine


class Worker:
    """Each adapter has its own engines, and so its own cache. They take turns, since one is active at a time."""

    def __init__(
        self, model: Any, adapters: list[str | None], make_engines: Callable[[str | None], serving.Engines]
    ) -> None:
        self._model, self._make_engines = model, make_engines
        self._inbox: queue.SimpleQueue[tuple[Job, bool]] = queue.SimpleQueue()  # with whether to start or cancel it
        self._waiting: dict[Job, None] = {}  # for their adapter's turn
        self._started: dict[Job, _Started] = {}
        self._seen: dict[Sequence, tuple[Job, int]] = {}  # with how many of its tokens have been reported
        self._updates: dict[Job, Update] = {}  # the oldest first
        self._urgent: dict[Job, None] = {}
        self._due, self._stepped = 0.0, 0.0  # how many updates may go out, and when that was counted
        self._activation, self._turns, self._turn_ends = contextlib.ExitStack(), adapters.copy(), 0.0
        self.engines: dict[str | None, serving.Engines] = {}
        for _ in adapters:
            self._next_turn()
            self.engines[self._turns[0]] = make_engines(self._turns[0])

    @property
    def jobs(self) -> int:
        return len(self._waiting) + len(self._started)

    def submit(self, job: Job) -> None:
        self._inbox.put((job, True))

    def cancel(self, job: Job) -> None:
        self._inbox.put((job, False))

    @torch.no_grad()
    def step(self) -> list[Update]:
        """One pass, or a short sleep if there is no work. A job's first and last tokens are returned at once."""
        self._read_inbox()
        if self.jobs:
            self._take_turns()
            try:
                self._run(self._turns[0])
            except Exception as error:  # such as a lack of memory, after which the server must go on
                logging.getLogger("narrowcast").error("error: generation failed: %r", error)
                self.reset(RequestError(f"generation failed: {error}", status=500))
        return self._due_updates()

    def reset(self, error: RequestError) -> None:
        """After a step that was broken off: the active adapter's jobs fail, and its engines are made anew."""
        for job in [each for each in self._started if each.adapter == self._turns[0]]:
            self._fail(job, error)
        self.engines.pop(self._turns[0], None)

    def _due_updates(self) -> list[Update]:
        """A few at each step. All at once, they would keep the interpreter from the engine for longer than a pass."""
        before, self._stepped = self._stepped, time.monotonic()
        urgent, self._urgent = self._urgent, {}
        updates = [self._updates.pop(job) for job in urgent if job in self._updates]
        waiting = len(self._updates)
        rate = min(waiting, _MOST_AT_THAT_PACE) / _BETWEEN_DELIVERIES
        self._due = min(self._due + rate * (self._stepped - before), waiting)
        count, self._due = divmod(self._due, 1)
        return updates + [self._updates.pop(job) for job in list(self._updates)[: int(count)]]

    def _read_inbox(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                job, is_new = self._inbox.get(block=not self.jobs and not self._updates, timeout=_LONGEST_SLEEP)
                if is_new:
                    self._waiting[job] = None
                else:
                    self._end(job)
                    self._updates.pop(job, None)

    def _take_turns(self) -> None:
        if len(self._turns) == 1:
            return
        wanted = {job.adapter for job in (*self._waiting, *self._started)}
        if self._turns[0] not in wanted or (len(wanted) > 1 and time.monotonic() > self._turn_ends):
            while self._turns[1] not in wanted:
                self._turns.append(self._turns.pop(0))
            self._next_turn()

    def _next_turn(self) -> None:
        self._turns.append(self._turns.pop(0))
        self._activation.close()
        self._activation.enter_context(serving.adapter_active(self._model, self._turns[0]))
        self._turn_ends = time.monotonic() + _TURN

    def _run(self, adapter: str | None) -> None:
        for job in [each for each in self._waiting if each.adapter == adapter]:
            try:
                self._start(job)
            except Exception as error:  # the model reads a prompt's images here, and only this job need fail
                self._fail(job, RequestError(str(error), status=400 if isinstance(error, ArgumentError) else 500))
        for sequence in self.engines[adapter].step() if adapter in self.engines else ():
            self._report(sequence)

    def _start(self, job: Job) -> None:
        if job.adapter not in self.engines:
            gc.unfreeze()
            gc.collect()  # the cache of the engine that failed
            self.engines[job.adapter] = self._make_engines(job.adapter)
        sequence, engine = self.engines[job.adapter].sequence_for(job.prompt, job.most_new_tokens, job.images)
        noise = None if job.seed is None or not job.rule.temperature else seeded_noise(job.seed, self._model.device)
        sequence.sampling = Sampling(
            job.rule, noise, self._adjuster(job, sequence), None, job.logprobs, job.scores_prompt, job.constraint
        )
        sequence.stop_tokens = job.end_tokens
        engine.add(sequence)
        del self._waiting[job]
        self._started[job], self._seen[sequence] = _Started(sequence, engine), (job, sequence.prompt_length)
        self._report(sequence)

    def _adjuster(self, job: Job, sequence: Sequence) -> Callable[[Tensor, list[int]], None] | None:
        device, text = self._model.device, sequence.tokens
        steps: list[Callable[[Tensor, list[int]], object]] = []
        if processors := serving.processors_of(self._model.generation_config, len(job.prompt), device):
            steps.append(lambda logits, draft: _process(processors, text.tolist() + draft, logits))
        if job.bias:
            tokens = to_device(np.array(list(job.bias), np.int64), device)
            bias = to_device(np.array([list(job.bias.values())], np.float32), device)
            steps.append(lambda logits, _: logits.index_add_(1, tokens, bias.expand(len(logits), -1)))
        return functools.partial(_in_turn, steps) if steps else None

    def _report(self, sequence: Sequence) -> None:
        job, seen = self._seen[sequence]
        tokens, is_first = sequence.tokens[seen:].tolist(), seen == sequence.prompt_length
        reason = sequence.finish_reason if sequence.is_done else None
        if not tokens and reason is None:
            return
        try:
            if reason == "error":
                raise RequestError("no token can be drawn: the model's scores hold NaN, or none is allowed", status=500)
            if job.constraint is not None and (count := job.constraint.follow(tokens)) is not None:
                tokens, reason = tokens[:count], "stop"
        except RequestError as error:
            return self._fail(job, error)
        update = self._updates.get(job) or self._updates.setdefault(job, Update(job))
        update.tokens += tokens
        update.reused, update.finish_reason = sequence.reused, reason
        if job.logprobs is not None:
            update.logprobs += (sequence.logprobs[index] for index in range(seen, seen + len(tokens)))
        if job.scores_prompt and is_first:
            update.prompt_logprobs = [sequence.logprobs[index] for index in range(1, seen)]
        self._seen[sequence] = job, seen + len(tokens)
        if is_first or reason is not None:
            self._urgent[job] = None
        if reason is not None:
            self._end(job)
        elif job.constraint is not None and job.logprobs is None:
            self._skip_ahead(self._started[job], job.constraint)

    def _skip_ahead(self, started: _Started, constraint: Constraint) -> None:
        """Over tokens that leave no choice, such as a key's."""
        sequence, engine = started
        if isinstance(engine, Engine) and engine.model.resumes and (forced := constraint.forced()):
            engine.extend(sequence, forced)
            self._report(sequence)

    def _end(self, job: Job) -> None:
        if job in self._started:
            sequence, engine = self._started[job]
            engine.finish(sequence)
        self._forget(job)

    def _fail(self, job: Job, error: RequestError) -> None:
        with contextlib.suppress(Exception):  # its engine may be the one that broke
            self._end(job)
        self._forget(job)
        self._updates[job], self._urgent[job] = Update(job, error=error), None

    def _forget(self, job: Job) -> None:
        self._waiting.pop(job, None)
        if (started := self._started.pop(job, None)) is not None:
            del self._seen[started.sequence]


def _in_turn(steps: list[Callable[[Tensor, list[int]], object]], logits: Tensor, draft: list[int]) -> None:
    for step in steps:
        step(logits, draft)


def _process(processors: Callable[[Any, Any], Tensor], text: list[int], logits: Tensor) -> None:
    """The last row follows the whole text, and each other row a token less."""
    ids = to_device(np.array([text], np.int64), logits.device)
    for row in range(len(logits)):
        logits[row] = processors(ids[:, : len(text) - len(logits) + row + 1], logits[row : row + 1])[0]
