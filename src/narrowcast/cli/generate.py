"""narrowcast generate"""

import math
import time
from collections import Counter
from typing import Annotated, Any

import torch
import typer
from rich.filesize import decimal
from torch.nn.attention import sdpa_kernel

from narrowcast import extras
from narrowcast.checkpoints.files import locate
from narrowcast.cli.terminal import note, printable, progress_bar, quiet_transformers, show_log, warnings_as_notes
from narrowcast.errors import ArgumentError, CheckpointError, UnsupportedError
from narrowcast.formats.catalog import get_format
from narrowcast.generation import decoding
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import load_tokenizer
from narrowcast.kernels.contract.entry import Entry
from narrowcast.ops.supports import supports
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.targets import target_of, usable_device
from narrowcast.tensor import QTensor, stored_parts


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint folder or a Hugging Face hub id.")],
    prompt: Annotated[str, typer.Option(help="Sent through the model's chat template, if it has one.")],
    format: Annotated[str | None, typer.Option(help="Quantize an unquantized model's weights to this.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="Stop after this many tokens.")] = 128,
    temperature: Annotated[float, typer.Option(help="Sample at this temperature; 0 is greedy.")] = 0.0,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")] = None,
    compiled: Annotated[
        bool | None,
        typer.Option(
            "--compile/--no-compile", help="A static cache, torch.compile and CUDA graphs. By default on a GPU."
        ),
    ] = None,
) -> None:
    """Generate text. It streams to stdout; all else goes to stderr."""
    if not prompt:
        raise ArgumentError("--prompt is empty")
    if max_new_tokens < 1:
        raise ArgumentError(f"--max-new-tokens must be at least 1, not {max_new_tokens}")
    if not 0 <= temperature < math.inf:
        raise ArgumentError(f"--temperature must be 0 or more, not {temperature}")
    if format is not None:
        get_format(format)  # before a download that may be long
    chosen = usable_device(device)
    if compiled is None:
        compiled = supports("linear", "bf16", "nvfp4", target=chosen).level != "reference"  # a GPU with Triton
    transformers = extras.require("transformers", "transformers")
    quiet_transformers()
    show_log()

    folder = locate(model)
    tokenizer = load_tokenizer(folder)
    inputs = _encode(tokenizer, prompt).to(chosen)
    note(f"loading {model} on {chosen} ({target_of(chosen).name})")
    with warnings_as_notes(), progress_bar("loading") as progress:
        loaded = load(folder, chosen, format=format, fuse=compiled, progress=progress)
    if not loaded.can_generate():
        raise UnsupportedError(f"{model} is a {type(loaded).__name__}, which does not generate text")
    budget = _token_budget(loaded, inputs["input_ids"].shape[1], max_new_tokens)
    note(describe_weights(loaded))

    streamer = _timed_streamer(transformers, tokenizer)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    with record_kernels() as kernels, torch.no_grad(), sdpa_kernel(decoding.ATTENTION_BACKENDS):
        decoder = _decoder(loaded, ids, budget) if compiled else None
        started = time.perf_counter()
        if decoder is None:
            loaded.generate(ids, attention_mask=mask, max_new_tokens=budget, num_beams=1, streamer=streamer, **sampling)
        else:
            streamer.put(ids.cpu())
            decoding.generate(decoder, ids, streamer.put, max_new_tokens=budget, **sampling)
            streamer.end()
    note(_describe_speed(started, streamer.arrivals[1:]))  # the first arrival is the prompt
    note(_describe_kernels(kernels))


def _decoder(model: Any, prompt: torch.Tensor, new_tokens: int) -> decoding.Decoder | None:
    """Compiled and ready, so that the speed that we report is that of generating."""
    length = prompt.shape[1] + new_tokens
    if reason := decoding.why_not_decodable(model, length):
        note(f"running eagerly, without the compiled path: {reason}")
        return None
    note("compiling; --no-compile starts sooner")
    started, decoder = time.perf_counter(), decoding.Decoder(model, length)
    decoder.warm_up(prompt)
    note(f"compiled in {time.perf_counter() - started:.1f} s")
    return decoder


def _encode(tokenizer: Any, prompt: str) -> Any:
    if not tokenizer.chat_template:
        inputs = tokenizer(prompt, return_tensors="pt")
        if not inputs["input_ids"].numel():
            raise ArgumentError("--prompt comes to no tokens")
        return inputs
    try:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    except extras.require("jinja2", "transformers").TemplateError as error:
        raise CheckpointError(f"the model's chat template fails: {error}") from error


def _token_budget(model: Any, prompt_tokens: int, asked: int) -> int:
    context: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context is None or prompt_tokens + asked <= context:
        return asked
    if prompt_tokens >= context:
        raise ArgumentError(f"the prompt has {prompt_tokens} tokens, but the model's context holds {context}")
    note(f"the model's context has room for {context - prompt_tokens} new tokens")
    return context - prompt_tokens


def _timed_streamer(transformers: Any, tokenizer: Any) -> Any:
    class Streamer(transformers.TextStreamer):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.arrivals: list[float] = []

        def put(self, value: torch.Tensor) -> None:
            self.arrivals.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text), end="\n" if stream_end else "", flush=True)

    return Streamer()


def describe_weights(model: torch.nn.Module) -> str:
    packed = [weight for weight in model.parameters() if isinstance(weight, QTensor)]
    plain = sum(weight.nbytes for weight in model.parameters() if not isinstance(weight, QTensor))
    if not packed:
        return f"weights: {decimal(plain)}, none quantized"
    size, count = sum(stored_parts(weight).nbytes for weight in packed), sum(weight.numel() for weight in packed)
    formats = ", ".join(sorted({weight.format for weight in packed}))
    return (
        f"weights: {decimal(size + plain)}, of which {decimal(size)} in {len(packed)} {formats} layers "
        f"at {8 * size / count:.2f} bits each"
    )


def _describe_speed(started: float, arrivals: list[float]) -> str:
    first = f"speed: first token after {arrivals[0] - started:.2f} s"
    if len(arrivals) == 1:
        return first
    return (
        f"{first}, then {len(arrivals) - 1} more at {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s"
    )


def _describe_kernels(kernels: Counter[Entry]) -> str:
    used = [f"{entry.op} on {entry.name} ({entry.level})" for entry, _ in kernels.most_common()]
    return f"kernels: {'; '.join(used) or 'none of ours'}"
