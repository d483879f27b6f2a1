"""LoRA adapters on whole models with random weights: a training step, and decoding."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from narrowcast import extras
from narrowcast.bench import model, training
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.integrations.transformers.generation.optimize import optimize
from narrowcast.models.fusing import fuse_layers

NO_ADAPTER = "no adapter"
_RANK, _TOKENS = 16, 2048
_LAYERS = {"lora-step": ("model", 8), "lora-step-moe": ("model-qwen3-moe", 4)}  # of those runs' shapes
_STEPS_A_SAMPLE = 3


def adapted(base: Any) -> Any:
    """With an adapter on every linear layer and set of experts, whose second factor is not zero."""
    peft = extras.require("peft", "peft")
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if hasattr(base.config, "num_experts"):
        targets = {"target_modules": layers, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    else:
        targets = {"target_modules": [*layers, "gate_proj", "up_proj", "down_proj"]}
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=_RANK, init_lora_weights=False, **targets))


def training_step(run: model.Run, format: str | None, ids: Tensor) -> training.Step:
    """Forward, backward and AdamW, with activation checkpointing."""
    torch.manual_seed(0)
    base = model.random_model(run, format, ids.device)
    fuse_layers(base)  # as loading does
    base.gradient_checkpointing_enable()
    tuned = adapted(base).train()
    optimizer = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], 1e-6, fused=True)

    def step() -> list[Tensor]:
        loss = tuned(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return step


def training_steps(case: Case, device: torch.device) -> tuple[model.Run, dict[str, training.Step]]:
    name, layers = _LAYERS[case.name]
    run = model.RUNS[name]
    run = run._replace(shape={**run.shape, "num_hidden_layers": layers}, context=_TOKENS)
    run = run if device.type == "cuda" else run.tiny()
    ids = torch.randint(run.shape["vocab_size"], (1, run.context), device=device)
    steps = {OURS: training_step(run, case.format, ids), training.BF16: training_step(run, None, ids)}
    training.check_close(OURS, steps[OURS](), steps[training.BF16](), 0.05)
    return run, steps


def measure_step(case: Case, settings: Settings) -> Iterator[Cell]:
    run, steps = training_steps(case, settings.device)
    yield _cell(case, settings, run, run.context, training.time_steps(steps, settings.device, _STEPS_A_SAMPLE))


def measure_decoding(case: Case, settings: Settings) -> Iterator[Cell]:
    run = model.RUNS["model"] if settings.device.type == "cuda" else model.RUNS["model"].tiny()
    ids, timers = torch.randint(run.shape["vocab_size"], (1, run.context), device=settings.device), {}
    for name in (OURS, NO_ADAPTER):
        base = model.random_model(run, case.format, settings.device)
        fuse_layers(base)
        each = optimize(adapted(base).eval() if name == OURS else base, speculate=False)
        timers[name] = functools.partial(model.step_milliseconds, each, ids, run.new_tokens)
    yield _cell(case, settings, run, 1, model.medians(timers))


def _cell(case: Case, settings: Settings, run: model.Run, m: int, milliseconds: dict[str, float]) -> Cell:
    times, n, k = {name: 1e3 * each for name, each in milliseconds.items()}, "intermediate_size", "hidden_size"
    return case.cell(settings, n=run.shape[n], k=run.shape[k], m=m, microseconds=times, peers=list(case.peers))


CASES = (
    Case("lora-step", "A LoRA step, 8 layers of Llama-3.1-8B", measure_step, "nvfp4", peers=(training.BF16,)),
    Case("lora-step-moe", "The same, 4 of Qwen3-30B-A3B", measure_step, "nvfp4", peers=(training.BF16,)),
    Case("lora-decoding", "Llama-3.1-8B with an adapter", measure_decoding, "nvfp4", peers=(NO_ADAPTER,)),
)
