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
from narrowcast.integrations.transformers.decoding.dynamic_cache import check_layers
from narrowcast.integrations.transformers.decoding.head import use_our_head
from narrowcast.integrations.transformers.decoding.kv_cache import Heads, KVCache, Layer
from narrowcast.integrations.transformers.decoding.layers import fuse_decoder_layers
from narrowcast.integrations.transformers.decoding.prompt import attention_chunk
from narrowcast.integrations.transformers.decoding.request import Request
from narrowcast.integrations.transformers.decoding.shadow import own_class, shadow_of
from narrowcast.integrations.transformers.decoding.states import empty_states, layers_with_states
from narrowcast.integrations.transformers.decoding.trial import MASK_LENGTH, Trial

# Their modules keep no count or switch in Python that changes from one token to the next.
_KNOWN_PACKAGES = ("torch.", "transformers.", "peft.", "narrowcast.")
_HARMLESS_HOOKS = ("narrowcast.", "transformers.utils.output_capturing")
_STEPS_OF_GENERATE = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
_ATTENTION_FLAGS = ("_supports_attention_backend", "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
_MOST_EXPANDED = 4 << 30  # bytes; the latents that they come from are up to 70 times smaller


class Plan(NamedTuple):
    shadow: Any
    device: torch.device
    layers: dict[int, Layer]  # those with attention
    state_layers: list[int]
    longest: float  # past this many tokens the model changes its rules
    has_fused_layers: bool
    why_no_graph: str | None
    fixed_inputs: dict[str, Any]

    def check(self, request: Request) -> None:
        """Raises OrdinaryPath if this model's fast path cannot serve it."""
        batch, length = len(request.ids), request.prompt.length + request.most_new_tokens
        if request.prompt.cache is not None:
            check_layers(request.prompt.cache, self.layers, self.state_layers)
        if length > self.longest:
            raise OrdinaryPath(f"its cache or rotary tables change after {self.longest} tokens")
        if request.prompt.order is not None and any(length > (each.window or length) for each in self.layers.values()):
            raise OrdinaryPath("the batch is padded elsewhere than on the left, and may outgrow a sliding window")
        expanded = (each for layer in self.layers.values() if layer.expand for each in layer.heads[:2])
        if batch * length * sum(each.number * each.size * each.dtype.itemsize for each in expanded) > _MOST_EXPANDED:
            raise OrdinaryPath(f"its latent attention's keys and values could take over {_MOST_EXPANDED >> 30} GiB")

    def empty_cache(self, batch: int, spare: int = 0) -> KVCache:
        return KVCache(self.layers, batch, self.device, spare, empty_states(self.shadow.config))

    def forward(self, cache: KVCache, tokens: Tensor, positions: Tensor, **inputs: Any) -> Tensor:
        """The logits for `tokens`, which are ids or embeddings. It adds to `cache.lengths`, but not `cache.length`."""
        inputs |= {"input_ids" if tokens.ndim == 2 else "inputs_embeds": tokens, "position_ids": positions}
        cache.lengths.add_(tokens.shape[1])
        return CachedPass(cache, tokens.shape[1], not self.why_no_graph).run(self.shadow, **inputs, **self.fixed_inputs)


def make_plan(model: Any, kv_format: str | None) -> Plan:
    """Raises OrdinaryPath if there is none."""
    _check_generate(model)
    _check_modules(model)
    arguments = inspect.signature(model.forward).parameters
    if not {"input_ids", "attention_mask", "position_ids"} <= set(arguments):
        raise OrdinaryPath("its forward does not take token ids with their positions")
    fixed_inputs = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
    shadow, states = shadow_of(model), empty_states(model.config)
    zero = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    for _ in range(2 if states else 1):  # a text's first token sets the states up, and only the next is a step
        trial = Trial(states, model.device)
        trial.try_on(shadow, input_ids=zero, position_ids=zero, **fixed_inputs)
    positions = model.prepare_inputs_for_generation(zero, position_ids=zero).get("position_ids")
    if positions is None or positions.any():
        raise OrdinaryPath("it counts positions in its own way")
    chunked = {mask for mask in {call.mask for call in trial.calls} if _is_chunked(mask, model)}
    rotary_limits = list(_rotary_limits(model))
    longest = min([*rotary_limits, *_cut_offs(model, trial)], default=math.inf)
    indices = sorted({call.layer for call in trial.calls})
    layers = {index: _layer(index, trial, chunked, kv_format) for index in indices}
    why_no_graph = trial.why_no_graph or _unknown_code(model)
    is_fused = fuse_decoder_layers(shadow, trial.calls, has_fixed_rotary=not rotary_limits)
    use_our_head(shadow)
    return Plan(shadow, model.device, layers, layers_with_states(states), longest, is_fused, why_no_graph, fixed_inputs)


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


def _is_chunked(mask: Mask, model: Any) -> bool:
    """If not, it is causal within its window. Raises OrdinaryPath if it is neither."""
    assert mask.allows is not None
    query = min(2 * (mask.window or 4), MASK_LENGTH - 3)
    keys = torch.arange(query + 3, device=model.device)
    allowed = mask.allows(keys[0], keys[0], keys[query], keys)
    if torch.equal(allowed, (keys <= query) & (keys > query - (mask.window or math.inf))):
        return False
    chunk = attention_chunk(model)
    if mask.window == chunk and torch.equal(allowed, (keys <= query) & (keys >= query - query % chunk)):
        return True
    raise OrdinaryPath("its attention mask is not simply causal")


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


def _layer(index: int, trial: Trial, chunked: set[Mask], format: str | None) -> Layer:
    calls = [call for call in trial.calls if call.layer == index]  # the first writes
    scales = getattr(calls[0].module, "kv_scales", {}) if format else {}
    expand, latents = trial.latents.get(index, (None, ()))
    if latents:
        scales = {}  # they are the latents'
    heads = (
        _heads(calls[0].keys, format, scales.get("k_scale")),
        _heads(calls[0].values, format, scales.get("v_scale")),
        *(_heads(each, None, None) for each in latents),
    )
    windows = [call.mask.window or 0 for call in calls]
    return Layer(heads, max(windows) if all(windows) else None, calls[0].mask in chunked, expand)


def _heads(sample: Tensor, format: str | None, scale: Tensor | None) -> Heads:
    # Of scales by head, the largest is the one that clips none of them.
    largest = scale.max().float().to(sample.device) if scale is not None and scale.max() > 0 else None
    return Heads(sample.shape[1], sample.shape[3], sample.dtype, format, largest)
