"""Choose each sequence's next tokens on the device, by its own rule."""

import hashlib
import itertools
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.engine.sequence import Chunk, Logprobs
from narrowcast.ops.step import Rule, sample
from narrowcast.runtime.graph import capture_lock
from narrowcast.stores import remembered


class Choice(NamedTuple):
    picks: Tensor  # on the device. Without drafts, a token for each chunk that picks.
    wait: Callable[[], list[list[int]]]  # for the new tokens of each such chunk


class Picker(Protocol):
    """A draft's token is accepted if it is what the picker chooses there, so drafts change no token."""

    in_lockstep: bool  # whether a draft counts only as far as all sequences' drafts are right

    def pick(self, chunks: list[Chunk], logits: Tensor) -> Choice:
        """Queues the work, and does not wait for it."""


class Sampler:
    in_lockstep = False

    def __init__(self) -> None:
        self._rules: tuple[list[Rule], Tensor] | None = None
        self._masks: Future[np.ndarray] | None = None

    def begin_masks(self, chunks: list[Chunk]) -> None:
        """For the chunks that the next `pick` chooses for. Other threads find them meanwhile."""
        rows = list(itertools.accumulate((chunk.picks for chunk in chunks), initial=0))
        places = [
            (constraint, row, chunk.draft)
            for chunk, row in zip(chunks, rows, strict=False)
            if (constraint := chunk.sequence.sampling.constraint) is not None and chunk.is_awaited
        ]
        self._masks = places[0][0].masks(places, rows[-1]) if places else None

    def pick(self, chunks: list[Chunk], logits: Tensor) -> Choice:
        ends = list(itertools.accumulate(chunk.wanted for chunk in chunks))
        pickers, wanted = [chunk for chunk in chunks if chunk.picks], logits
        if sum(chunk.picks for chunk in pickers) < len(logits):
            logits = torch.cat([logits[end - chunk.picks : end] for chunk, end in zip(chunks, ends, strict=True)])
        picks = self._draw(pickers, logits) if pickers else logits.new_empty(0, dtype=torch.int64)
        noted = _logprobs(chunks, wanted, picks)
        on_host = to_host(picks, *noted)

        def wait() -> list[list[int]]:
            tokens, *values = on_host()
            if values:
                _note(chunks, *(each.tolist() for each in values))
            rest = iter(tokens.tolist())
            return [accepted(chunk.draft, list(itertools.islice(rest, chunk.picks))) for chunk in pickers]

        return Choice(picks, wait)

    def _draw(self, chunks: list[Chunk], logits: Tensor) -> Tensor:
        if any(chunk.sequence.sampling.adjust for chunk in chunks):
            logits = logits.to(torch.float32, copy=True)
            for chunk, rows in zip(chunks, logits.split([each.picks for each in chunks]), strict=True):
                if chunk.sequence.sampling.adjust is not None and chunk.is_awaited:
                    chunk.sequence.sampling.adjust(rows, chunk.draft)
        if self._masks is not None:
            logits, self._masks = _masked(logits, self._masks.result()), None
        rules = [chunk.sequence.sampling.rule for chunk in chunks for _ in range(chunk.picks)]
        is_drawn, has_penalty = any(rule.temperature for rule in rules), any(rule.has_penalty for rule in rules)
        if not (is_drawn or has_penalty):
            return sample(logits)
        if self._rules is None or self._rules[0] != rules:
            self._rules = rules, to_device(np.array(rules, np.float32), logits.device)
        noise, counts = _noise(chunks, logits) if is_drawn else None, _counts(chunks, logits) if has_penalty else None
        return sample(logits, self._rules[1], noise, counts)


def accepted(draft: list[int], picks: list[int]) -> list[int]:
    """The picks up to and with the first that the draft did not foresee."""
    return picks[: next((at for at, token in enumerate(draft) if token != picks[at]), len(draft)) + 1]


def seeded_noise(seed: int, device: torch.device) -> Callable[[int, Tensor], object]:
    """For `Sampling.noise`: an answer then depends on nothing else that runs, and leaves torch's generator alone."""
    generator = torch.Generator(device)

    def fill(index: int, noise: Tensor) -> None:
        digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=7).digest()
        noise.exponential_(generator=generator.manual_seed(int.from_bytes(digest)))

    return fill


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out a few streams in turn. Of this priority, none is one on which another thread captures."""
    return torch.cuda.Stream(device, priority=-1)


def to_host(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Queues their copies. The function waits for those, and for nothing that is queued later."""
    if not tensors[0].is_cuda:
        return lambda: [each.cpu() for each in tensors]
    stream = side_stream(tensors[0].device)  # between two passes, a copy would hold the second up by 8 us
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        copies = [each.to("cpu", non_blocking=True) for each in tensors]
    for each in tensors:
        each.record_stream(stream)
    event = stream.record_event()

    def wait() -> list[Tensor]:
        event.synchronize()
        return copies

    return wait


def _masked(logits: Tensor, masks: np.ndarray) -> Tensor:
    is_allowed = (to_device(masks, logits.device)[..., None] & _bits(logits.device)).bool().flatten(1)
    return logits.where(F.pad(is_allowed, (0, logits.shape[1] - is_allowed.shape[1])), -torch.inf)


@remembered
def _bits(device: torch.device) -> Tensor:
    return to_device(1 << np.arange(8, dtype=np.uint8), device)


def _noise(chunks: list[Chunk], logits: Tensor) -> Tensor:
    noise, row = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format), 0
    with capture_lock:
        if any(each.sequence.sampling.rule.temperature and not each.sequence.sampling.noise for each in chunks):
            noise.exponential_()
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.sampling.noise is not None and sequence.finish_reason is None:
                for ahead in range(chunk.picks):
                    sequence.sampling.noise(len(sequence.tokens) - sequence.prompt_length + ahead, noise[row + ahead])
            row += chunk.picks
    return noise


def _counts(chunks: list[Chunk], logits: Tensor) -> Tensor:
    """Counted anew for each pass, so that there is nothing to take back."""
    places: list[np.ndarray] = []
    rows, size = logits.shape
    for row, (chunk, ahead) in enumerate((each, at) for each in chunks for at in range(each.picks)):
        sequence, sampling = chunk.sequence, chunk.sequence.sampling
        if sampling.rule.has_penalty:
            prompt = sequence.tokens[: sequence.prompt_length] if sampling.penalized is None else sampling.penalized
            answer = sequence.tokens[sequence.prompt_length :] + array("i", chunk.draft[:ahead])
            for plane, tokens in enumerate((np.array(prompt, np.int64), np.array(answer, np.int64))):
                places.append(tokens[tokens < size] + (2 * row + plane) * size)  # an image's token may lie outside
    index = to_device(np.concatenate(places), logits.device)
    counts = logits.new_zeros(2 * rows * size, dtype=torch.int32)
    return counts.index_add_(0, index, torch.ones_like(index, dtype=torch.int32)).view(rows, 2, size)


def _logprobs(chunks: list[Chunk], logits: Tensor, picks: Tensor) -> list[Tensor]:
    """For every wanted token: that of its successor, and the likeliest with their tokens. Nothing if nobody asks."""
    asked = [chunk.sequence.sampling.logprobs for chunk in chunks if chunk.wanted]
    if all(each is None for each in asked):
        return []
    successors: list[Tensor] = []
    for chunk, own in zip(chunks, picks.split([each.picks for each in chunks]), strict=True):
        known = chunk.sequence.tokens[chunk.end - chunk.wanted + 1 : chunk.end - chunk.picks + 1]
        successors += [to_device(np.array(known, np.int64), logits.device), own] if known else [own]
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, torch.cat(successors).clamp(min=0)[:, None])[:, 0]
    return [chosen, *logprobs.topk(min(max(each or 0 for each in asked), logits.shape[1]))]


def _note(chunks: list[Chunk], chosen: list[float], values: list[list[float]], tokens: list[list[int]]) -> None:
    """Those for a draft's wrong tokens are written over later."""
    places = ((chunk.sequence, index + 1) for chunk in chunks for index in range(chunk.end - chunk.wanted, chunk.end))
    for row, (sequence, index) in enumerate(places):
        if (count := sequence.sampling.logprobs) is not None and not sequence.is_done:
            sequence.logprobs[index] = Logprobs(chosen[row], list(zip(tokens[row], values[row], strict=True))[:count])
