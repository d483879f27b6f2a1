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

_PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 256, 16, 2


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


def speeds(model: Any, row: Tensor) -> tuple[float, float | None]:
    """Tokens a second of `model.generate` for one sequence: reading a prompt, and then writing."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    new = int(min(_NEW_TOKENS, context // 2))
    prompt = row[: int(min(_PROMPT_TOKENS, context - new))].unsqueeze(0).to(model.device)

    def generate(count: int) -> Callable[[], object]:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "num_beams": 1}
        return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings).cpu()

    generate(new)()  # compiles what has to be
    first, whole = _least_seconds(generate(1)), _least_seconds(generate(new))
    return prompt.shape[1] / first, (new - 1) / (whole - first) if whole > first and new > 1 else None


def _least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
