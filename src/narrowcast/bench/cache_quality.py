"""What a quantized cache costs in accuracy: `python -m narrowcast.bench.cache_quality MODEL TEXT_FILE`."""

from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from narrowcast.checkpoints.files import locate
from narrowcast.generation.optimize import CACHE_FORMATS
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import load_tokenizer


@torch.no_grad()
def cache_costs(model: Any, samples: Tensor) -> dict[str, tuple[float, float]]:
    """By format: the mean KL divergence from the model's own forward, and how often the likeliest token agrees."""
    from narrowcast.integrations.transformers.decoding.plan import make_plan

    plans = {format: make_plan(model, format)._replace(fixed_inputs={}) for format in CACHE_FORMATS}
    sums = {format: torch.zeros(2, device=model.device) for format in plans}
    positions = torch.arange(samples.shape[1], device=model.device)[None]
    for ids in samples.to(model.device).split(1):
        expected = model(ids).logits.float().log_softmax(-1)
        for format, plan in plans.items():
            cache = plan.empty_cache(1)
            cache.resize(ids.shape[1])
            actual = plan.forward(cache, ids, positions).float().log_softmax(-1)
            sums[format][0] += (expected.exp() * (expected - actual)).sum()
            sums[format][1] += (expected.argmax(-1) == actual.argmax(-1)).sum()
    return {format: tuple((each / samples.numel()).tolist()) for format, each in sums.items()}


def main(model: str, text_file: Path, samples: int = 16, length: int = 512) -> None:
    folder = locate(model)
    ids = load_tokenizer(folder)(text_file.read_text("utf-8-sig"), return_tensors="pt")["input_ids"][0]
    if len(ids) < samples * length:
        raise typer.BadParameter(f"{text_file} has {len(ids)} tokens, fewer than {samples} x {length}")
    costs = cache_costs(load(folder, dtype=torch.float32), ids[: samples * length].view(samples, length))
    for format, (kl, agreement) in costs.items():
        print(f"{format}: KL {kl:.4f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    typer.run(main)
