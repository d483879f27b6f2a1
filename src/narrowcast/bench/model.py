"""A whole model, quantized beside bf16, through the code that `narrowcast generate` runs."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from narrowcast import extras
from narrowcast.errors import ArgumentError
from narrowcast.generation import decoding
from narrowcast.targets import usable_device
from narrowcast.transforms.quantize_model import quantize_model

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_PROMPT_TOKENS = 32  # before the timed decoding
_SAMPLES = 5


def measure_model(
    format: str = "nvfp4",
    layers: int = 32,
    device: torch.device | str | None = None,
    *,
    new_tokens: int = 128,
    prefill_tokens: int = 2048,
    shape: Mapping[str, int] = LLAMA_8B,
    backend: str = "inductor",
) -> dict[str, Any]:
    """Tokens a second at batch 1, and the time of a long prompt: medians, with the two models taking turns.

    Weights are random. Decoding is greedy and timed on the host, from the first new token to the last.
    The ratios are speeds, so above 1 the quantized model is the faster.
    """
    if min(layers, new_tokens - 1, prefill_tokens) < 1:
        raise ArgumentError("the model needs a layer, two new tokens and a prompt")
    chosen = usable_device(device)
    models = {format: quantize_model(_random_llama(layers, shape, chosen), format, fuse=True)}
    models["bf16"] = _random_llama(layers, shape, chosen)
    ids = torch.randint(shape["vocab_size"], (1, max(prefill_tokens, _PROMPT_TOKENS)), device=chosen)
    # Each model compiles a layer three times. Past torch's limit of 8, a later run would silently be eager.
    with torch._dynamo.config.patch(recompile_limit=64):
        rates = _medians(
            {name: _decoding(each, ids[:, :_PROMPT_TOKENS], new_tokens, backend) for name, each in models.items()}
        )
        times = _medians({name: _prefilling(each, ids[:, :prefill_tokens], backend) for name, each in models.items()})
    return {
        "device": torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else chosen.type,
        "format": format,
        "layers": layers,
        "new_tokens": new_tokens,
        "prefill_tokens": prefill_tokens,
        "tokens_per_second": rates,
        "prefill_milliseconds": times,
        "decode_ratio": rates[format] / rates["bf16"],
        "prefill_ratio": times["bf16"] / times[format],
    }


def _random_llama(layers: int, shape: Mapping[str, int], device: torch.device) -> Any:
    transformers = extras.require("transformers", "transformers")
    config = transformers.LlamaConfig(**shape, num_hidden_layers=layers, eos_token_id=None)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _decoding(model: Any, prompt: torch.Tensor, new_tokens: int, backend: str) -> Callable[[], float]:
    decoder = decoding.Decoder(model, prompt.shape[1] + new_tokens, backend=backend)

    def tokens_per_second() -> float:
        arrivals: list[float] = []
        settings = {"max_new_tokens": new_tokens, "do_sample": False}
        decoding.generate(decoder, prompt, lambda _: arrivals.append(time.perf_counter()), **settings)
        return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])

    return tokens_per_second


def _prefilling(model: Any, prompt: torch.Tensor, backend: str) -> Callable[[], float]:
    decoder = decoding.Decoder(model, prompt.shape[1], backend=backend)

    def milliseconds() -> float:
        prompt[0, 0].item()  # waits for earlier work
        started = time.perf_counter()
        decoder.prefill(prompt).argmax().item()
        return (time.perf_counter() - started) * 1e3

    return milliseconds


def _medians(samplers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The first two rounds compile and capture, and do not count."""
    rounds = [{name: sample() for name, sample in samplers.items()} for _ in range(2 + _SAMPLES)]
    return {name: statistics.median(each[name] for each in rounds[2:]) for name in samplers}
