"""What `generate`, `chat` and `serve` share: their options, opening the model, and printing its text."""

import contextlib
import io
import math
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from rich.filesize import decimal

from narrowcast import extras
from narrowcast.checkpoints.files import locate
from narrowcast.cli.terminal import formats_by_layer, note, progress_bar, quiet_transformers, show_log
from narrowcast.errors import ArgumentError, CheckpointError, NarrowcastError, UnsupportedError
from narrowcast.formats.catalog import get_format
from narrowcast.integrations import adapters
from narrowcast.integrations.transformers.generation.optimize import cache_format, optimize
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.tokenizer import load_tokenizer, vocabulary_files
from narrowcast.ops.compute import checked_compute
from narrowcast.printable import printable
from narrowcast.targets import target_of, usable_device
from narrowcast.tensor import QTensor, stored_parts

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint folder or a Hugging Face hub id.")]
Format = Annotated[str | None, typer.Option(help="Quantize an unquantized model's weights to this.")]
Formats = Annotated[
    list[str] | None, typer.Option(metavar="LAYER=FORMAT", help="Another format for a layer, such as lm_head.")
]
KVCache = Annotated[str | None, typer.Option(help="Quantize the cache to fp8_e4m3, fp8_e5m2 or nvfp4.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU if there is one.")]
MaxNewTokens = Annotated[int, typer.Option(help="End an answer after this many tokens.")]
Temperature = Annotated[float, typer.Option(help="Sample at this temperature; 0 is greedy.")]
Adapter = Annotated[list[str] | None, typer.Option(metavar="[NAME=]FOLDER", help="A PEFT adapter's folder or hub id.")]
Draft = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="A smaller or a DFlash model to draft tokens; `mtp` for the model's own head."),
]
Compute = Annotated[str | None, typer.Option(help="Multiply long prompts in 8 bits: 8bit, fp8 or int8.")]

_COLDEST = 1e-5  # below it, sampling is greedy in effect, and the scaled logits may overflow


class TextModel:
    """A model's folder and tokenizer, so that a prompt can be checked before the weights are read."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        format: str | None,
        formats: list[str] | None,
        kv_cache: str | None,
        device: str | None,
        adapter: list[str] | None = None,
        draft: str | None = None,
        compute: str | None = None,
    ) -> None:
        self._compute = checked_compute(compute)
        self._formats = formats_by_layer(formats)
        for each in (format, *self._formats.values()):
            if each is not None:
                get_format(each)  # before a download that may be long
        self.name, self._format, self._kv_cache = name, format, cache_format(kv_cache)
        self.device = usable_device(device)
        quiet_transformers()
        show_log()
        self.folders = adapters.locate(name, adapters.by_name(adapter), revision=revision)
        self.tokenizer = load_tokenizer(self.folders.tokenizer)
        self._uses_head = (draft or "").lower() == "mtp"
        self._draft = None if draft is None or self._uses_head else locate(draft)
        has_tokenizer = self._draft is not None and vocabulary_files(self._draft)  # a DFlash model has none
        if self._draft and has_tokenizer and load_tokenizer(self._draft).get_vocab() != self.tokenizer.get_vocab():
            raise ArgumentError(f"{draft} cannot draft for {name}: their tokenizers differ")

    def load(self, fast: bool = True) -> Any:
        note(f"loading {self.name} on {self.device} ({target_of(self.device).name})")
        with progress_bar("loading") as progress:
            model = load(
                self.folders.model,
                self.device,
                format=self._format,
                formats=self._formats or None,
                compute=self._compute,
                progress=progress,
            )
        if not model.can_generate():
            raise UnsupportedError(f"{self.name} is a {type(model).__name__}, which does not generate text")
        note(describe_weights(model))
        model = adapters.attach(model, self.folders.adapters)
        return optimize(model, self._kv_cache) if fast else model

    def load_drafter(self, model: Any) -> dict[str, Any]:
        """As arguments for `generate`."""
        if self._draft is None:
            return {"use_mtp": True} if self._uses_head else {}
        config = extras.require("transformers", "transformers").AutoConfig.from_pretrained(
            self._draft, trust_remote_code=False
        )
        is_quantized = hasattr(config, "quantization_config")
        with progress_bar("loading the drafter") as progress:
            assistant = load(self._draft, self.device, format=None if is_quantized else self._format, progress=progress)
        if hasattr(config, "target_layer_ids"):
            return {"assistant_model": assistant, "speculation_type": "dflash"}
        if not assistant.can_generate():
            raise ArgumentError(f"the drafter is a {type(assistant).__name__}, which does not generate text")
        sizes = [each.config.get_text_config().vocab_size for each in (assistant, model)]
        if sizes[0] != sizes[1]:
            raise ArgumentError(f"the drafter gives logits for {sizes[0]} tokens, but {self.name} for {sizes[1]}")
        return {"assistant_model": optimize(assistant)}


def sampling(max_new_tokens: int, temperature: float) -> dict[str, Any]:
    """Arguments for `generate` that give one answer, whatever the model's own settings say."""
    if max_new_tokens < 1:
        raise ArgumentError(f"--max-new-tokens must be at least 1, not {max_new_tokens}")
    if not 0 <= temperature < math.inf:
        raise ArgumentError(f"--temperature must be 0 or more, not {temperature}")
    chance = {"do_sample": True, "temperature": temperature} if temperature >= _COLDEST else {"do_sample": False}
    return {"num_beams": 1, "num_return_sequences": 1, **chance}


def context_of(model: Any) -> float:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf


def token_budget(model: Any, ids: torch.Tensor, asked: int) -> int:
    """How many new tokens the model has room for. Raises if it cannot read the prompt."""
    context, length, known = context_of(model), ids.shape[1], model.get_input_embeddings().weight.shape[0]
    if ids.max() >= known:
        raise CheckpointError(f"the tokenizer gives token {int(ids.max())}, but the model has only {known}")
    if length >= context:
        raise ArgumentError(f"the prompt has {length} tokens, but the model's context holds {context}")
    if length + asked > context:
        note(f"the model's context has room for {context - length} new tokens")
    return int(min(asked, context - length))


@contextlib.contextmanager
def settings_errors() -> Iterator[None]:
    """transformers checks a model's generation_config.json only as it generates."""
    try:
        yield
    except NarrowcastError:
        raise
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"transformers cannot generate with this model's settings: {error}") from error


def timed_streamer(tokenizer: Any) -> Any:
    """Prints the new text. Afterwards its `speed()` says how fast that came."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack what the model writes

    class Streamer(extras.require("transformers", "transformers").TextStreamer):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.arrivals: list[float] = []

        def put(self, value: torch.Tensor) -> None:
            self.arrivals.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text), end="\n" if stream_end else "", flush=True)

        def speed(self, tokens_a_pass: float | None = None) -> str:
            prompt, first, *more = self.arrivals
            rate = f", then {len(more)} more at {len(more) / (more[-1] - first):.1f} tokens/s" if more else ""
            drafts = "" if tokens_a_pass is None else f", {tokens_a_pass:.2f} tokens a pass"
            return f"speed: first token after {first - prompt:.2f} s{rate}{drafts}"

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
