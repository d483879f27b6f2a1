"""`python -m narrowcast.bench.vllm`: tokens a second of vLLM with the plugin, against vLLM in bf16, in one process."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer
from safetensors.torch import save_file

from narrowcast import extras
from narrowcast.bench.model import RUNS

if TYPE_CHECKING:
    from vllm import LLMEngine

# The plugin's options, or None for vLLM alone.
CONTENDERS: dict[str, dict[str, object] | None] = {
    "bf16": None,
    "nvfp4": {"format": "nvfp4"},
    "nvfp4, fp8 head": {"format": "nvfp4", "formats": {"lm_head": "fp8_e4m3:row"}},
}
REQUESTS, PROMPT_TOKENS, NEW_TOKENS = (1, 16), 16, 32
# The engines run in this process, send no usage statistics, and open no socket but on loopback.
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def main(
    compile: Annotated[bool, typer.Option(help="Let vLLM compile the model, as it does by default.")] = True,
    rounds: Annotated[int, typer.Option(min=1, help="The median of this many is given.")] = 3,
    folder: Annotated[Path | None, typer.Option(help="Keep the model here, for the next run.")] = None,
) -> None:
    """A random model of Llama 3.2 1B's shape. Rates are given with the prompt's time, and without."""
    os.environ |= _ENVIRONMENT
    with tempfile.TemporaryDirectory() as temporary:
        model = Path(folder or temporary, "random-llama-1b")
        if not (model / "model.safetensors").exists():
            _write_model(model)
        engines = {name: _engine(str(model), options, compile) for name, options in CONTENDERS.items()}
        for requests in REQUESTS:
            _compare(engines, requests, rounds)


def _compare(engines: dict[str, "LLMEngine"], requests: int, rounds: int) -> None:
    """The engines take turns at every step, so that whatever else loads the machine slows them alike."""
    _step_times(engines, requests, 3)  # to warm up
    runs = [_step_times(engines, requests, NEW_TOKENS) for _ in range(rounds)]
    for case, first in (("in all", 0), ("decoding", 1)):
        tokens = requests * (NEW_TOKENS - first)
        rates = {name: statistics.median(tokens / sum(run[name][first:]) for run in runs) for name in engines}
        for name, rate in rates.items():
            print(
                f"{requests:2} at once, {case:9} {name:16} {rate:7.1f} tokens/s {rate / rates['bf16']:5.2f}x",
                flush=True,
            )


def _step_times(engines: dict[str, "LLMEngine"], requests: int, tokens: int) -> dict[str, list[float]]:
    """Seconds for each token of all the requests. The first includes their prompts."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(first, first + PROMPT_TOKENS))} for first in range(requests)]
    times: dict[str, list[float]] = {name: [] for name in engines}
    for engine in engines.values():
        for number, prompt in enumerate(prompts):
            sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            engine.add_request(str(number), prompt, sampling)
    for _ in range(tokens):
        for name, engine in engines.items():
            start = time.perf_counter()
            outputs = engine.step()
            times[name].append(time.perf_counter() - start)
            if len(outputs) != requests:
                raise RuntimeError(f"a step of {name} served {len(outputs)} of {requests} requests")
    return times


def _write_model(folder: Path) -> None:
    transformers = extras.require("transformers", "transformers")
    settings = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True, "dtype": "bfloat16"}
    config = transformers.AutoConfig.for_model(**RUNS["model-1b"].shape, **settings)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaModel(config).named_parameters("model")}
    # Drawing a billion values would take longer than the benchmark, so they repeat.
    drawn = (torch.randn(2**20, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    tensors = {
        name: drawn.new_ones(shape) if len(shape) == 1 else drawn.repeat(shape.numel() // len(drawn) + 1).resize_(shape)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")


def _engine(folder: str, options: dict[str, object] | None, compile: bool) -> "LLMEngine":
    from vllm import LLM

    plugin = {} if options is None else {"quantization": "narrowcast", "additional_config": {"narrowcast": options}}
    sizes = {
        "max_model_len": 128,
        "max_num_seqs": max(REQUESTS),
        "max_num_batched_tokens": max(REQUESTS) * PROMPT_TOKENS,
    }
    memory = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.1, "enable_prefix_caching": False}
    return LLM(folder, skip_tokenizer_init=True, enforce_eager=not compile, **plugin, **sizes, **memory).llm_engine


if __name__ == "__main__":
    typer.run(main)
