"""How the fast path runs one model, as it stands."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin

from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.attention import CachedPass, Mask
from narrowcast.integrations.transformers.decoding.kv_cache import Heads, KVCache
from narrowcast.integrations.transformers.decoding.layers import fuse_decoder_layers
from narrowcast.integrations.transformers.decoding.shadow import own_class, shadow_of
from narrowcast.integrations.transformers.decoding.trial import MASK_LENGTH, Attended, Trial

# Their modules keep no count or switch in Python that changes from one token to the next.
_KNOWN_PACKAGES = ("torch.", "transformers.", "peft.", "narrowcast.")
_HARMLESS_HOOKS = ("narrowcast.", "transformers.utils.output_capturing")
_STEPS_OF_GENERATE = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
_ATTENTION_FLAGS = ("_supports_attention_backend", "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


class Plan(NamedTuple):
    shadow: Any
    device: torch.device
    heads: dict[int, tuple[Heads, Heads]]  # by layer
    longest: float  # past this many tokens the model changes its rules
    has_fused_layers: bool
    why_no_graph: str | None
    fixed_inputs: dict[str, Any]

    def forward(self, cache: KVCache, tokens: Tensor, positions: Tensor) -> Tensor:
        """`tokens` are ids or embeddings, which `cache.lengths` counts already. Returns the model's logits."""
        inputs = {"input_ids" if tokens.ndim == 2 else "inputs_embeds": tokens, "position_ids": positions}
        return CachedPass(cache).run(self.shadow, **inputs, **self.fixed_inputs)


def make_plan(model: Any, kv_format: str | None) -> Plan:
    """Raises OrdinaryPath if there is none."""
    _check_generate(model)
    _check_modules(model)
    arguments = inspect.signature(model.forward).parameters
    if not {"input_ids", "attention_mask", "position_ids"} <= set(arguments):
        raise OrdinaryPath("its forward does not take token ids with their positions")
    fixed_inputs = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    shadow, trial, zero = shadow_of(model), Trial(), torch.zeros((1, 1), dtype=torch.long, device=model.device)
    trial.try_on(shadow, input_ids=zero, position_ids=zero, **fixed_inputs)
    masks = {call.mask for call in trial.calls}
    longest = min(*(_reach(mask, model) for mask in masks), *_rotary_limits(model), *_cut_offs(model, trial), math.inf)
    heads = {call.layer: _heads(call, kv_format) for call in reversed(trial.calls)}  # a layer's first call writes
    why_no_graph = trial.why_no_graph or _unknown_code(model)
    is_fused = fuse_decoder_layers(shadow, trial.calls)
    return Plan(shadow, model.device, dict(sorted(heads.items())), longest, is_fused, why_no_graph, fixed_inputs)


def _check_generate(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise OrdinaryPath("it has an encoder")
    if not any(getattr(model, flag, False) for flag in _ATTENTION_FLAGS):
        raise OrdinaryPath("it does not use transformers' attention interface")
    if own_class(model)._sample is not GenerationMixin._sample:
        raise OrdinaryPath("it has a decoding loop of its own")
    for name in _STEPS_OF_GENERATE:
        if not getattr(getattr(model, name), "__module__", "").startswith("transformers."):
            raise OrdinaryPath(f"its {name} is not transformers' own")


def _check_modules(model: nn.Module) -> None:
    weights = list(model.parameters())
    if len({each.device for each in weights}) > 1 or any(hasattr(each, "placements") for each in weights):
        raise OrdinaryPath("it is spread over several devices")
    for name, module in model.named_modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS) for hook in hooks):
            raise OrdinaryPath(f"{name or 'it'} has a hook, which would miss steps")
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            raise OrdinaryPath(f"the forward of {name or 'the model'} has been replaced or compiled")


def _unknown_code(model: nn.Module) -> str | None:
    kind: Any
    for kind in dict.fromkeys(map(type, model.modules())):
        if not kind.forward.__module__.startswith(_KNOWN_PACKAGES):
            return f"a graph would not run the Python of {kind.__name__}"
    return None


def _reach(mask: Mask, model: Any) -> float:
    """The length up to which the mask is causal within its window."""
    assert mask.allows is not None
    query = min(2 * (mask.window or 4) + 1, MASK_LENGTH - 3)
    keys = torch.arange(query + 3, device=model.device)
    expected = (keys <= query) & (keys > query - (mask.window or math.inf))
    if bool((mask.allows(keys[0], keys[0], keys[query], keys) == expected).all()):
        return math.inf
    if mask.window is None or mask.window != getattr(model.config.get_text_config(), "attention_chunk_size", None):
        raise OrdinaryPath("its attention mask is not simply causal")
    return mask.window


def _cut_offs(model: Any, trial: Trial) -> Iterator[int]:
    """transformers' cache drops tokens behind the config's window, even where the model's mask would allow them."""
    layers = DynamicCache(config=model.config).layers
    for call in trial.calls:
        kept = getattr(layers[call.layer], "sliding_window", None) if call.layer < len(layers) else None
        if kept is not None and kept < (call.mask.window or math.inf):
            yield kept


def _rotary_limits(model: nn.Module) -> Iterator[int]:
    """Some rotary tables are made again once a text passes a length, so a prompt in chunks would get other ones."""
    module: Any
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if "dynamic" in kind:
                yield module.original_max_seq_len
            elif kind == "longrope":
                settings = module.config.rope_parameters
                yield settings.get(layer_type, settings)["original_max_position_embeddings"]


def _heads(call: Attended, format: str | None) -> tuple[Heads, Heads]:
    scales = getattr(call.module, "kv_scales", {}) if format else {}

    def heads(sample: Tensor, scale: Tensor | None) -> Heads:
        # Of scales by head, the largest is the one that clips none of them.
        largest = scale.max().float().to(sample.device) if scale is not None and scale.max() > 0 else None
        return Heads(sample.shape[1], sample.shape[3], sample.dtype, format, largest)

    return heads(call.keys, scales.get("k_scale")), heads(call.values, scales.get("v_scale"))
