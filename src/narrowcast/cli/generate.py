"""narrowcast generate"""

import time
from collections import Counter
from typing import Annotated, Any

import torch
import typer

from narrowcast.cli import text_model
from narrowcast.cli.terminal import Revision, note
from narrowcast.errors import ArgumentError
from narrowcast.integrations.transformers.generation.optimize import fast_path_of
from narrowcast.integrations.transformers.tokenizer import encode_prompt
from narrowcast.kernels.contract.entry import Entry
from narrowcast.runtime.dispatch import record_kernels

_WARM_UP_TOKENS = 3  # one from the prompt, one from a step that compiles, and one from a step that is captured


def generate(
    model: text_model.Model,
    prompts: Annotated[
        list[str],
        typer.Option("--prompt", help="Sent through the model's chat template, if it has one. May be repeated."),
    ],
    format: text_model.Format = None,
    max_new_tokens: text_model.MaxNewTokens = 128,
    temperature: text_model.Temperature = 0.0,
    device: text_model.Device = None,
    kv_cache: text_model.KVCache = None,
    formats: text_model.Formats = None,
    revision: Revision = None,
    adapter: text_model.Adapter = None,
    draft: text_model.Draft = None,
    compute: text_model.Compute = None,
    fast: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Take nc.optimize's fast path, or transformers' own.")
    ] = True,
) -> None:
    """Generate text. It streams to stdout; all else goes to stderr."""
    if not all(prompts):
        raise ArgumentError("--prompt is empty")
    if kv_cache is not None and not fast:
        raise ArgumentError("--kv-cache needs the fast path, which --no-compile turns off")
    if adapter is not None and len(adapter) > 1:
        raise ArgumentError("give one --adapter")
    settings = text_model.sampling(max_new_tokens, temperature)
    source = text_model.TextModel(model, revision, format, formats, kv_cache, device, adapter, draft, compute)
    encoded = [encode_prompt(source.tokenizer, prompt) for prompt in prompts]
    loaded = source.load(fast)
    settings |= source.load_drafter(loaded)
    budgets = [text_model.token_budget(loaded, ids, max_new_tokens) for ids in encoded]
    with record_kernels() as kernels, text_model.settings_errors():
        for ids, budget in zip(encoded, budgets, strict=True):
            inputs = {"inputs": ids.to(source.device), "attention_mask": torch.ones_like(ids, device=source.device)}
            arguments = inputs | settings | {"max_new_tokens": budget, "tokenizer": source.tokenizer}
            if fast and source.device.type == "cuda" and ids is encoded[0]:
                _warm_up(loaded, arguments)
            streamer = text_model.timed_streamer(source.tokenizer)
            loaded.generate(**arguments, streamer=streamer)
            note(streamer.speed(fast_path_of(loaded).tokens_a_pass if fast else None))
    note(_describe_kernels(kernels))


def _warm_up(model: Any, arguments: dict[str, Any]) -> None:
    """So that the speed that we report is that of generating."""
    started, end = time.perf_counter(), arguments["inputs"].shape[1] + _WARM_UP_TOKENS
    model.generate(**arguments, stopping_criteria=[lambda ids, _: ids.shape[1] >= end])
    note(f"compiled in {time.perf_counter() - started:.1f} s")


def _describe_kernels(kernels: Counter[Entry]) -> str:
    used = [f"{entry.op} on {entry.name} ({entry.level})" for entry, _ in kernels.most_common()]
    return f"kernels: {'; '.join(used) or 'none of ours'}"
