"""Whole models with random weights, timed through `model.generate` mostly after `narrowcast.optimize`."""

import contextlib
import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.bench import llama_cpp
from narrowcast.integrations.transformers.generation.optimize import fast_path_of, optimize
from narrowcast.models.experts import QuantizedExperts
from narrowcast.ops.step import cache_tensors
from narrowcast.weights.quantize_model import quantize_model

BF16, ORDINARY = "bf16", "ordinary"  # the unquantized model, optimized too; the quantized one, not optimized
_SAMPLES = 5
_ORDINARY_TOKENS = 9  # its steps are slow, and all alike


def _shape(model_type: str, *sizes: int, **more: object) -> dict[str, Any]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    heads = ("num_attention_heads", "num_key_value_heads", "head_dim")
    return {"model_type": model_type, **dict(zip(names + heads, sizes, strict=True)), **more}


_LLAMA_8B = _shape("llama", 128256, 4096, 14336, 32, 32, 8, 128)
_LLAMA_1B = _shape("llama", 128256, 2048, 8192, 16, 32, 8, 64)
_SMOLLM2_135M = _shape("llama", 49152, 576, 1536, 30, 9, 3, 64)
_QWEN3_30B = _shape(
    "qwen3_moe", 151936, 2048, 768, 48, 32, 4, 128, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True
)
_GPT_OSS_20B = _shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32, num_experts_per_tok=4)
_PHI_4 = _shape("phi3", 100352, 5120, 17920, 40, 40, 10, 128)
_QWEN3_5_9B = _shape("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256)
_QWEN3_5_35B = _shape("qwen3_5_moe_text", 248320, 2048, 512, 40, 16, 2, 256, num_experts=256, num_experts_per_tok=8)
_NEMOTRON_H_8B = _shape("nemotron_h", 131072, 4096, 21504, 52, 32, 8, 128)
_NEMOTRON_H_8B["hybrid_override_pattern"] = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
_GEMMA_4 = _shape("gemma4_text", 262144, 2304, 9216, 30, 8, 4, 256)
_DEEPSEEK_V2_LITE = _shape(
    "deepseek_v2", 102400, 2048, 10944, 27, 16, 16, 64, q_lora_rank=None, first_k_dense_replace=1
)
_DEEPSEEK_V2_LITE |= {
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
}


class Run(NamedTuple):
    title: str
    shape: Mapping[str, Any]
    context: int = 64
    batch: int = 1
    kv_cache: str | None = None
    format: str = "nvfp4"
    head_format: str | None = None
    peer: str = BF16
    long_prompt: int | None = None  # the length of a prompt to time as well
    new_tokens: int = 128
    fits_a_cpu: bool = False
    is_optimized: bool = True  # if not, neither is the bf16 model

    def tiny(self) -> "Run":
        experts = {name: 2 for name in self.shape if "experts" in name}
        shape = {**self.shape, **_shape(self.shape["model_type"], 64, 64, 96, 1, 2, 2, 32), **experts}
        shape |= {"layer_types": ["full_attention"], "vocab_size_per_layer_input": 64, "moe_intermediate_size": 32}
        return self._replace(shape=shape, context=4, new_tokens=3, long_prompt=self.long_prompt and 8)


RUNS = {
    "model": Run("Llama-3.1-8B in NVFP4", _LLAMA_8B, long_prompt=2048),
    "model-4k": Run("Llama-3.1-8B, 4096 tokens in", _LLAMA_8B, 4096),
    "model-32k": Run("Llama-3.1-8B, 32768 tokens in", _LLAMA_8B, 32768),
    "model-32k-fp8": Run("Llama-3.1-8B, 32768 in an FP8 cache", _LLAMA_8B, 32768, kv_cache="fp8_e4m3"),
    "model-batch": Run("Llama-3.1-8B, 32 texts of 1024", _LLAMA_8B, 1024, 32),
    "model-qwen3-moe": Run("Qwen3-30B-A3B in NVFP4", _QWEN3_30B, peer=ORDINARY, long_prompt=2048),
    "model-gpt-oss": Run("gpt-oss-20b in MXFP4", _GPT_OSS_20B, format="mxfp4", peer=ORDINARY),
    "model-phi-4": Run("Phi-4 in NVFP4", _PHI_4, peer=ORDINARY),
    "model-qwen3.5": Run("Qwen3.5-9B in NVFP4", _QWEN3_5_9B, peer=ORDINARY, long_prompt=2048),
    "model-qwen3.5-moe": Run("Qwen3.5-35B-A3B in NVFP4", _QWEN3_5_35B, peer=ORDINARY),
    "model-nemotron-h": Run("Nemotron-H-8B in NVFP4", _NEMOTRON_H_8B, peer=ORDINARY, long_prompt=2048),
    "model-gemma-4": Run("Gemma 4 in NVFP4", _GEMMA_4, peer=ORDINARY),
    "model-deepseek": Run("DeepSeek-V2-Lite in NVFP4", _DEEPSEEK_V2_LITE, peer=ORDINARY),
    "model-1b": Run(
        "Llama-3.2-1B in NVFP4, FP8 head",
        _LLAMA_1B,
        head_format="fp8_e4m3:row",
        peer=ORDINARY,
        new_tokens=33,
        fits_a_cpu=True,
    ),
    "generate-1b": Run(
        "Llama-3.2-1B in NVFP4, as loaded", _LLAMA_1B, new_tokens=9, fits_a_cpu=True, is_optimized=False
    ),
    "generate-135m": Run("SmolLM2-135M, likewise", _SMOLLM2_135M, new_tokens=33, fits_a_cpu=True, is_optimized=False),
}


def measure(run: Run, format: str, device: torch.device) -> tuple[dict[int, dict[str, float]], float | None]:
    """Milliseconds by tokens at once and by contender, as medians of turns; and the bytes that a step must move."""
    quantized = random_model(run, format, device)
    peer = random_model(run, None, device) if run.peer == BF16 else copy.deepcopy(quantized)
    models = {format: quantized, run.peer: peer}
    if run.is_optimized:
        # Random weights repeat themselves, so drafts would flatter them.
        optimize(quantized, run.kv_cache, speculate=False)
        if run.peer == BF16:
            optimize(peer, speculate=False)
    counts = {format: run.new_tokens, BF16: run.new_tokens, ORDINARY: min(run.new_tokens, _ORDINARY_TOKENS)}
    ids = torch.randint(run.shape["vocab_size"], (run.batch, run.context), device=device)
    timers: dict[str, Callable[[], float]] = {
        name: functools.partial(step_milliseconds, each, ids, counts[name]) for name, each in models.items()
    }
    with contextlib.ExitStack() as stack:
        if run.fits_a_cpu and device.type == "cpu" and llama_cpp.is_installed():
            for name, kind in llama_cpp.PEERS.items():
                timers[name] = stack.enter_context(llama_cpp.step_timer(run.shape, kind, run.context, run.new_tokens))
        times = {run.batch: medians(timers)}
    if run.long_prompt:
        long = torch.randint(run.shape["vocab_size"], (1, run.long_prompt), device=device)
        timers = {name: functools.partial(prompt_milliseconds, each, long) for name, each in models.items()}
        times[run.long_prompt] = medians(timers)
    return times, step_bytes(quantized, run) if run.is_optimized else None


def step_bytes(model: Any, run: Run) -> float:
    """The weights that one step multiplies by, the cache at the answer's middle, and states both read and written."""
    total = 0.0
    for module in model.modules():
        share = 0.0 if isinstance(module, nn.Embedding) else 1.0
        if isinstance(module, QuantizedExperts):  # each token picks at random
            share = 1 - (1 - model.config.num_experts_per_tok / module.num_experts) ** run.batch
        total += share * sum(each.numel() * each.element_size() for each in module.parameters(recurse=False))
    described, length = fast_path_of(model).plan(model).model, run.context + run.new_tokens // 2
    for layer in described.layers.values():
        stored = (each for heads in layer.heads for each in cache_tensors(heads.empty(1, 1, torch.device("meta"))))
        total += run.batch * min(length, layer.window or length) * sum(each.nbytes for each in stored)
    return total + 2 * run.batch * sum(each.nbytes for each in described.states)


@torch.no_grad()
def random_model(run: Run, format: str | None, device: torch.device) -> Any:
    """Built a layer at a time, so that the unquantized model need not fit. Layers have copies of one MLP."""
    transformers = extras.require("transformers", "transformers")
    settings = {"moe_intermediate_size": run.shape["intermediate_size"], "max_position_embeddings": 131072}
    config = transformers.AutoConfig.for_model(**settings | dict(run.shape), eos_token_id=None, pad_token_id=None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    base = model.model

    def fill(module: nn.Module, format: str | None = None) -> None:
        for name, weight in module.to_empty(device=device).named_parameters():
            weight.fill_(1) if "Norm" in type(module).__name__ or "norm" in name else weight.normal_(std=0.02)
        for buffer in module.buffers():
            buffer.fill_(1)
        if format is not None and any(weight.ndim > 1 for weight in module.parameters()):
            quantize_model(module, format, progress=lambda *_: None)

    mlps: dict[str, nn.Module] = {}
    for layer in base.layers:
        layer.to_empty(device=device, recurse=False)
        for buffer in layer.buffers(recurse=False):
            buffer.fill_(1)
        for name, child in layer.named_children():
            if name == "mlp" and (first := mlps.setdefault(repr(child), child)) is not child:
                layer.mlp = copy.deepcopy(first, {id(config): config})
            else:
                fill(child, format)
    for name, child in base.named_children():
        if name != "layers":
            fill(child)
    fill(model.lm_head, format and run.head_format)
    if hasattr(base, "rotary_emb"):
        base.rotary_emb = type(base.rotary_emb)(config).to(device)
    return model


class _Clock:
    """A streamer that notes when the prompt and each token reach the host."""

    def __init__(self) -> None:
        self.arrivals: list[float] = []

    def put(self, _: Tensor) -> None:
        self.arrivals.append(time.perf_counter())

    def end(self) -> None:
        pass


def step_milliseconds(model: Any, ids: Tensor, new_tokens: int, **settings: object) -> float:
    """Greedy unless `settings` say otherwise, from the first new token to the last."""
    clock = _Clock()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, streamer=clock, **settings)
    return 1e3 * (clock.arrivals[-1] - clock.arrivals[1]) / (len(clock.arrivals) - 2)


def prompt_milliseconds(model: Any, ids: Tensor) -> float:
    """A whole call of `generate` for one token."""
    ids[0, 0].item()  # waits for earlier work
    started = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)[0, -1].item()
    return 1e3 * (time.perf_counter() - started)


def medians(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The first round compiles and captures, and does not count."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(1 + _SAMPLES)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in timers}
