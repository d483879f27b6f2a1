"""Greedy search and sampling on the engine, with the meaning of transformers' loop.

Processors, criteria and the streamer are called as often as there, and with the same values: once for each column
of new tokens, whichever passes gave them.
"""

import contextlib
import functools
import itertools
from array import array

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from narrowcast.engine.loop import Engine
from narrowcast.engine.sampler import Choice, Sampler, side_stream, to_device, to_host
from narrowcast.engine.sequence import Chunk, Sampling, Sequence
from narrowcast.integrations.transformers.generation import dynamic_cache
from narrowcast.integrations.transformers.generation.plan import Plan
from narrowcast.integrations.transformers.generation.request import Generated, Request
from narrowcast.ops.step import NO_TOKEN, Rule, sample
from narrowcast.runtime.graph import capture_lock

_TOKENS_RESERVED = 1024  # of an answer that may be longer; more room is found when it is needed
_MOST_LEAD = 24  # tokens of a sampled row over the slowest; the whole batch's noise is kept for each


def generate(request: Request, plan: Plan, engine: Engine, sequences: list[Sequence]) -> Generated:
    prompt, columns = request.prompt, _Columns(request)
    keeps_all = request.is_cache_kept and not dynamic_cache.keeps_only_windows(prompt.cache, plan.model.layers)
    reserved = min(request.most_new_tokens, _TOKENS_RESERVED)
    engine.cache.expect([each.prompt_length + reserved for each in sequences], engine.scheduler.budget, keeps_all)
    engine.scheduler.together = True
    noise, rows_leave = _set_picker(request, engine, sequences, columns), not request.shows_finished_rows
    for sequence in sequences:
        sequence.keeps_all, sequence.keeps_text = keeps_all, request.is_cache_kept
        engine.add(sequence)
    while engine.is_busy:
        engine.step()
        while not columns.is_complete and (column := _next_column(sequences, columns)):
            columns.append(column)
        for sequence, is_unfinished in zip(sequences, columns.unfinished, strict=True):
            if columns.is_complete or (rows_leave and not is_unfinished and columns.pad_token is not None):
                engine.finish(sequence, "stop")
            elif noise is not None:
                sequence.most_drafted = _MOST_LEAD - (len(sequence.tokens) - sequence.prompt_length - len(columns.rows))
        if noise is not None:
            noise.settle(len(columns.rows), columns.is_complete)
    if request.is_cache_kept:
        _return_cache(request, plan, engine, sequences)
    if request.streamer is not None:
        request.streamer.end()
    new = torch.tensor(columns.rows, dtype=request.ids.dtype).T.to(request.ids.device)
    return request.result(torch.cat([request.ids, new], 1), columns.scores, columns.logits)


def _set_picker(request: Request, engine: Engine, sequences: list[Sequence], columns: "_Columns") -> "_Noise | None":
    """Rows go at their own pace in the engine's sampler, unless something must see each column's scores in turn."""
    (processors, rule), device = request.rule(takes_penalty=True), engine.model.device
    draws_apart = request.has_own_criteria or request.ids.device != device or device.type not in ("cpu", "cuda")
    if processors or request.shows_finished_rows or (request.config.do_sample and draws_apart):
        engine.picker = _Processors(*request.rule(takes_penalty=False), sequences, columns, device)
        return None
    engine.picker, noise = Sampler(), _Noise(len(sequences), device) if request.config.do_sample else None
    for row, sequence in enumerate(sequences):
        penalized = array("i", request.penalized(row)) if rule.has_penalty else None
        sequence.sampling = Sampling(
            rule, None if noise is None else functools.partial(noise.fill, row), penalized=penalized
        )
        sequence.stop_tokens = columns.end_tokens
    return noise


def _next_column(sequences: list[Sequence], columns: "_Columns") -> list[int] | None:
    column = []
    for sequence, is_unfinished in zip(sequences, columns.unfinished, strict=True):
        index = sequence.prompt_length + len(columns.rows)
        if not is_unfinished and columns.pad_token is not None:
            column.append(columns.pad_token)
        elif index < len(sequence.tokens):
            column.append(sequence.tokens[index])
        elif sequence.finish_reason == "error":
            column.append(NO_TOKEN)
        else:
            return None
    return column


def _return_cache(request: Request, plan: Plan, engine: Engine, sequences: list[Sequence]) -> None:
    prompt, texts = request.prompt, [each.text for each in sequences]
    is_token = torch.nn.functional.pad(prompt.is_token, (0, len(sequences[0].answer) - 1), value=True)
    indices, packs = dynamic_cache.indices_of(is_token), prompt.is_padded_on_the_left
    dynamic_cache.write_to(prompt.cache, prompt.in_cache, indices, plan, engine.cache, texts, packs)
    for text in texts:
        engine.cache.trim(text, 0)


class _Columns:
    """The new tokens, which the criteria and the streamer get a column at a time."""

    def __init__(self, request: Request) -> None:
        self.request, self.pad_token, self.end_tokens = request, request.pad_token, request.end_tokens
        self.rows: list[list[int]] = []  # of the transposed answers
        self.unfinished, self.is_complete = [True] * len(request.ids), False
        self.scores: tuple[Tensor, ...] | None = () if request.wants("scores") else None
        self.logits: tuple[Tensor, ...] | None = () if request.wants("logits") else None
        self._most, self._ids = request.most_new_tokens, request.ids if request.has_own_criteria else None
        # Criteria must not wait for the pass that is already queued.
        self._stream = side_stream(request.ids.device) if request.has_own_criteria and request.ids.is_cuda else None

    def append(self, column: list[int]) -> None:
        if NO_TOKEN in column:
            raise RuntimeError("no token can be drawn: the probability tensor contains either `inf` or `nan`")
        self.rows.append(column)
        if self._ids is None:
            ends = [token in self.end_tokens for token in column]
        else:
            with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                self._ids = torch.cat([self._ids, self._ids.new_tensor(column)[:, None]], 1)
                ends = self.request.criteria(self._ids, self.scores).tolist()
        self.unfinished = [goes_on and not end for goes_on, end in zip(self.unfinished, ends, strict=True)]
        self.is_complete = not any(self.unfinished) or len(self.rows) == self._most
        if self.request.streamer is not None:
            self.request.streamer.put(torch.tensor(column))


class _Processors:
    """A picker that calls transformers' processors on the whole batch, for one position after another."""

    in_lockstep = True

    def __init__(
        self,
        processors: LogitsProcessorList,
        rule: Rule,
        sequences: list[Sequence],
        columns: _Columns,
        device: torch.device,
    ) -> None:
        self._processors, self._columns, self._ids, self._device = processors, columns, columns.request.ids, device
        self._rows = {sequence: row for row, sequence in enumerate(sequences)}
        self._rules = torch.tensor([rule] * len(sequences), device=self._ids.device) if rule.temperature else None

    def pick(self, chunks: list[Chunk], logits: Tensor) -> Choice:
        chunks = [chunk for chunk in chunks if chunk.picks]
        if not chunks:
            return Choice(logits, list)
        rows = [self._rows[chunk.sequence] for chunk in chunks]
        firsts = list(itertools.accumulate((chunk.picks for chunk in chunks[:-1]), initial=0))
        tokens = self._choose(_rows_of(logits, firsts), rows)
        on_host = to_host(tokens)

        def wait() -> list[list[int]]:
            chosen = [on_host()[0].tolist()]
            self._columns.append(chosen[0])
            for ahead in range(1, min(chunk.picks for chunk in chunks)):
                is_right = all(each.draft[ahead - 1] == chosen[-1][row] for each, row in zip(chunks, rows, strict=True))
                if self._columns.is_complete or not is_right:
                    break
                chosen.append(self._choose(_rows_of(logits, [first + ahead for first in firsts]), rows).tolist())
                self._columns.append(chosen[-1])
            return [[column[row] for column in chosen] for row in rows]

        return Choice(_rows_of(tokens, rows).to(self._device), wait)

    def _choose(self, given: Tensor, rows: list[int]) -> Tensor:
        columns, device = self._columns, self._ids.device
        logits = given.to(device, torch.float32, copy=True)
        if rows != list(range(len(self._rows))):  # those that have left get zeros
            index = to_device(np.array(rows), device)
            logits = logits.new_zeros((len(self._rows), logits.shape[1])).index_copy_(0, index, logits)
        scores = self._processors(self._ids, logits)  # type: ignore[arg-type]
        columns.scores = None if columns.scores is None else (*columns.scores, scores)
        columns.logits = None if columns.logits is None else (*columns.logits, logits)
        with capture_lock:
            noise = None if self._rules is None else scores.new_empty(scores.shape, dtype=torch.float32).exponential_()
        tokens = sample(scores.float(), self._rules, noise)
        if columns.pad_token is not None and not all(columns.unfinished):
            tokens = torch.where(to_device(np.array(columns.unfinished), device), tokens, columns.pad_token)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        return tokens


def _rows_of(x: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(rows[0], rows[0] + len(rows))):
        return x[rows[0] : rows[0] + len(rows)]
    return x[to_device(np.array(rows), x.device)]


class _Noise:
    """The numbers that torch.multinomial would draw for the whole batch at each step, for rows that need them early."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._rows, self._count = rows, 0
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._drawn: dict[int, tuple[Tensor, Tensor]] = {}  # by step, with the generator's state after it

    def fill(self, row: int, step: int, noise: Tensor) -> None:
        while self._count <= step:
            numbers = torch.empty((self._rows, len(noise)), dtype=torch.float32, device=self._generator.device)
            self._drawn[self._count] = numbers.exponential_(), self._generator.get_state()
            self._count += 1
        noise.copy_(self._drawn[step][0][row])

    def settle(self, steps: int, is_last: bool) -> None:
        """At the end, give back what was drawn for steps that never came, unless another thread has drawn since."""
        for step in [each for each in self._drawn if each < steps - 1]:
            del self._drawn[step]
        if is_last and self._count > steps:
            with capture_lock:
                if torch.equal(self._generator.get_state(), self._drawn[self._count - 1][1]):
                    self._generator.set_state(self._drawn[steps - 1][1])
