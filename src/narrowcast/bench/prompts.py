"""A long prompt of the 8B model in 8-bit arithmetic, beside exact NVFP4."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from narrowcast.bench import model
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.timing import medians
from narrowcast.integrations.transformers.generation.optimize import optimize
from narrowcast.weights.quantize_model import quantize_model

EXACT = "exact NVFP4"
_FP8 = "fp8_e4m3:row"


def optimized(
    run: model.Run, device: torch.device, format: str, activations: str | None = None, compute: str | None = None
) -> nn.Module:
    made: nn.Module = model.random_model(run, format, device)
    quantize_model(made, format, activations, compute=compute, progress=lambda *_: None)
    return optimize(made, speculate=False)


def measure(case: Case, settings: Settings) -> Iterator[Cell]:
    """A whole call of `generate` for one token, on a new text each time. Without a GPU the model is tiny."""
    device, run = settings.device, model.RUNS["model"]
    run = run if device.type == "cuda" else run.tiny()
    models = {
        OURS: optimized(run, device, case.format, case.activations, case.compute),
        EXACT: optimized(run, device, "nvfp4"),
    }
    length = run.long_prompt or run.context

    def microseconds(each: nn.Module) -> float:
        return 1e3 * model.prompt_milliseconds(each, torch.randint(run.shape["vocab_size"], (1, length), device=device))

    times = medians({name: partial(microseconds, each) for name, each in models.items()})
    n, k = run.shape["intermediate_size"], run.shape["hidden_size"]
    yield case.cell(settings, n=n, k=k, m=length, microseconds=times, peers=[EXACT])


CASES = [
    Case("prompt-8bit", "Llama-3.1-8B's prompt: NVFP4 in 8 bits", measure, "nvfp4", compute="8bit"),
    Case("prompt-fp8", "Llama-3.1-8B's prompt: FP8 on both sides", measure, _FP8, _FP8),
]
