"""One row of a comparison: a model's quality, size and speed."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.evaluation.scoring import Score
from narrowcast.tensor import QTensor

_PROMPT_TOKENS, _SHORT_PROMPT_TOKENS, _NEW_TOKENS = 256, 8, 32
_REPEATS, _ENOUGH_SECONDS = 5, 6.0


@dataclasses.dataclass
class Row:
    name: str
    score: Score
    bytes: int  # of all weights
    bits: float | None  # a quantized weight, with its share of the scales
    prompt_speed: float | None  # tokens a second
    decode_speed: float | None
    layers: dict[str, float]  # each quantized layer's estimated KL, largest first

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        fields = {"name": fields.pop("name")} | fields.pop("score") | fields
        return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields.items()}


def sizes(model: nn.Module) -> tuple[int, float | None]:
    packed = [weight for weight in model.parameters() if isinstance(weight, QTensor)]
    bits = 8 * sum(each.nbytes for each in packed) / sum(each.numel() for each in packed) if packed else None
    return sum(weight.nbytes for weight in model.parameters()), bits


def speeds(model: Any, row: Tensor, least_prompt: int = 0) -> tuple[float, float | None]:
    """Tokens a second of `model.generate` for one sequence: reading a prompt, and writing.

    Writing follows a short prompt, whose time is subtracted. A long one's varies by as much as the writing takes.
    """
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    new = int(min(_NEW_TOKENS, context // 2))
    long = row[: int(min(max(_PROMPT_TOKENS, least_prompt), context - new))].unsqueeze(0).to(model.device)
    short = long[:, :_SHORT_PROMPT_TOKENS]

    def generation(prompt: Tensor, count: int) -> Callable[[], object]:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "num_beams": 1}
        return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings).cpu()

    reading, whole, first = _least_seconds([generation(long, 1), generation(short, new), generation(short, 1)])
    return long.shape[1] / reading, (new - 1) / (whole - first) if whole > first and new > 1 else None


def _least_seconds(jobs: list[Callable[[], object]]) -> list[float]:
    """They take turns, so that one busy spell of the machine cannot cover every run of a short job."""

    def seconds(job: Callable[[], object]) -> float:
        started = time.perf_counter()
        job()
        return time.perf_counter() - started

    for job in jobs:
        job()  # compiles what has to be
    rounds: list[list[float]] = []
    while len(rounds) < _REPEATS and sum(map(sum, rounds)) < _ENOUGH_SECONDS:
        rounds.append([seconds(job) for job in jobs])
    return [min(times) for times in zip(*rounds, strict=True)]
