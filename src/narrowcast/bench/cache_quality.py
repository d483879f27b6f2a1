"""What a quantized cache costs in accuracy: `python -m narrowcast.bench.cache_quality MODEL TEXT_FILE`."""

from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from narrowcast.checkpoints.files import locate
from narrowcast.engine.cache import Cache
from narrowcast.engine.runner import Runner
from narrowcast.engine.sequence import Chunk, Sequence
from narrowcast.integrations.transformers.generation.optimize import CACHE_FORMATS
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import load_tokenizer


@torch.no_grad()
def cache_costs(model: Any, samples: Tensor) -> dict[str, tuple[float, float]]:
    """By format: the mean KL divergence from the model's own forward, and how often the likeliest token agrees."""
    from narrowcast.integrations.transformers.generation.plan import make_plan

    caches = {format: Cache(make_plan(model, format, may_join=False).model) for format in CACHE_FORMATS}
    sums = {format: torch.zeros(2, device=model.device) for format in caches}
    for ids in samples.tolist():
        expected = model(torch.tensor([ids], device=model.device)).logits[0].float().log_softmax(-1)
        for format, cache in caches.items():
            sequence = Sequence(ids, 0)
            sequence.text = cache.new_text()
            cache.append(sequence.text, len(ids))
            actual = Runner(cache).run([Chunk(sequence, 0, ids, 0, len(ids))]).logits.float().log_softmax(-1)
            cache.trim(sequence.text, 0)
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
