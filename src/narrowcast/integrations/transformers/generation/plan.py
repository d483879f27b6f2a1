"""How the fast path runs one model, as it stands."""

import functools
import inspect
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from narrowcast.engine.model import Batch, Heads, Layer, Model
from narrowcast.formats.catalog import FORMATS
from narrowcast.integrations.transformers.generation import OrdinaryPath, states
from narrowcast.integrations.transformers.generation.attention import CACHE_ARGUMENT, CausalLM, Mask, current_pass
from narrowcast.integrations.transformers.generation.dry_run import MASK_LENGTH, DryRun, no_state_in_modules
from narrowcast.integrations.transformers.generation.forward import Forward
from narrowcast.integrations.transformers.generation.latents import expansion_of
from narrowcast.integrations.transformers.generation.leaves import leaf_of
from narrowcast.integrations.transformers.generation.mixers import replacements
from narrowcast.integrations.transformers.generation.replica import (
    StandIn,
    own_class,
    replica_of,
    rotary_limits,
    shallow_copy,
    stand_in_of,
)
from narrowcast.models.packed import PackedModule
from narrowcast.models.patches import bindings_of, called_by, first_foreign, is_shipped

_HARMLESS_HOOKS = ("narrowcast.", "transformers.utils.output_capturing")
_STEPS_OF_GENERATE = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
_ATTENTION_FLAGS = ("_supports_attention_backend", "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
BEFORE_THE_HEAD = -1  # as a tap


class Plan(NamedTuple):
    model: Model  # as the engine takes it
    state_layers: list[states.CacheLayer]  # transformers' cache layers after a pass, if any has a state
    longest: float  # past this many tokens, transformers' cache drops some that the model's mask would allow
    fused: Counter[str]  # how many of each pattern
    why_no_graph: str | None
    taps: tuple[int, ...]


def make_plan(model: CausalLM, kv_format: str | None, may_join: bool = True, taps: tuple[int, ...] = ()) -> Plan:
    """Raises OrdinaryPath if there is none. Its passes also give the outputs of the layers that `taps` number."""
    _check_generate(model)
    _check_modules(model)
    _check_attention(model)
    if not {"input_ids", "attention_mask", "position_ids"} <= set(inspect.signature(model.forward).parameters):
        raise OrdinaryPath("its forward does not take token ids with their positions")
    head, state_layers = model.get_output_embeddings(), states.empty_states(model.config)
    replica = _replica(model, functools.partial(stand_in_of, head), taps, is_apart=False)
    traced = _replica(model, functools.partial(leaf_of, head, {}), taps, is_apart=True)
    zero = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    with no_state_in_modules(model, traced) as between:  # a first token sets states up, and only the next is a step
        DryRun(state_layers, model.device).try_on(traced, input_ids=zero, position_ids=zero)
        between()
        (dry_run := DryRun(state_layers, model.device)).try_on(traced, input_ids=zero, position_ids=zero)
    positions = model.prepare_inputs_for_generation(zero, position_ids=zero).get("position_ids")
    if positions is None or positions.any():
        raise OrdinaryPath("it counts positions in its own way")
    chunked = {mask for mask in {call.mask for call in dry_run.calls} if _is_chunked(mask, model)}
    layers = {
        index: _layer(index, dry_run, chunked, kv_format) for index in sorted({call.layer for call in dry_run.calls})
    }
    foreign = first_foreign(bindings_of(model))
    why_no_graph = dry_run.why_no_graph or (foreign and f"a graph would not run the Python of {foreign}")
    keeps_rows = bool(state_layers or foreign)  # a patch may tell rows apart, or go by their last token
    is_aligned = dry_run.reads_length == "otherwise" or (keeps_rows and dry_run.reads_length is not None)
    is_flat, limits = not (keeps_rows or is_aligned), _all_rotary_limits(model)
    length = functools.partial(_length, dry_run.reads_length, is_flat, why_no_graph)
    forward = Forward(replica, traced, state_layers, length, dry_run.reads_length is not None, is_flat, may_join, taps)
    why_unfused = why_no_graph or ("it counts its tokens itself" if is_aligned else None)
    if state_layers and not why_unfused and (mixers := replacements(model, state_layers)):
        forward.traced = _replica(model, functools.partial(leaf_of, head, mixers), taps, is_apart=True)
        forward.mixers = len(mixers)
    if why_unfused := why_unfused or forward.fuse(model.device):
        logging.getLogger("narrowcast").info("nothing is fused in %s: %s", type(model).__name__, why_unfused)
        forward.traced, forward.mixers = traced, 0
    always_expands = any(each.expansion and each.expansion.projection is None for each in layers.values())
    described = Model(
        forward,
        model.device,
        layers,
        tuple(each[0] for each in states.tensors_of(state_layers)),
        takes_slots=bool(forward.mixers),
        rows="ragged" if is_flat or forward.mixers else "aligned" if is_aligned else "even",
        can_capture=not why_no_graph and not (always_expands and model.device.type == "cpu"),
        resumes=not state_layers or bool(forward.mixers) or _resumes(traced, state_layers, zero),
        mixes_tokens=bool(foreign) or any(map(_scales_all_tokens_alike, model.modules())),
        horizon=functools.partial(_horizon, limits),
        restarts=bool(limits) and _drops_its_cache(model, min(limits)),
        context=getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize,
    )
    return Plan(
        described,
        state_layers,
        min(_cut_offs(model, dry_run), default=math.inf),
        forward.fused,
        why_no_graph,
        taps,
    )


def _replica(model: CausalLM, stand_in: StandIn, taps: tuple[int, ...], is_apart: bool) -> CausalLM:
    replica = replica_of(model, stand_in, {}, is_apart=is_apart)
    vars(replica)["_fast_path"] = None  # a cycle would keep a deleted model's memory
    for tap in taps:
        _tap(replica, tap)
    return replica


def _tap(replica: CausalLM, index: int) -> None:
    def note(hidden: Tensor | tuple[Tensor, ...]) -> None:
        current_pass.get().tapped[index] = hidden[0] if isinstance(hidden, tuple) else hidden

    if index == BEFORE_THE_HEAD:
        replica.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: note(inputs))
        return
    layers = replica.get_decoder().layers
    layers[index] = layer = shallow_copy(layers[index])
    layer._forward_hooks = layer._forward_hooks.copy()
    layer.register_forward_hook(lambda _, inputs, output: note(output))


def _length(use: str | None, is_flat: bool, why_no_graph: str | None, batch: Batch) -> Tensor | int:
    """A graph follows a tensor, which is also what transformers' static cache gives."""
    if use is None:
        return 0
    if is_flat:  # the model adds each token's index again
        return batch.offsets - torch.arange(len(batch.offsets), device=batch.offsets.device)
    return int(batch.offsets[0]) if why_no_graph else batch.offsets[0]


def _resumes(replica: nn.Module, layers: list[states.CacheLayer], zero: Tensor) -> bool:
    """Some layers forget their state when given several tokens. With NaN in it, their logits would be finite."""
    two, tensors = zero.repeat(1, 2), states.tensors_of(layers)
    for shape in {each.shape for each in tensors if each.is_floating_point()}:
        spoiled = [torch.full_like(each, torch.nan) if each.shape == shape else each.clone() for each in tensors]
        try:
            logits = DryRun(states.with_tensors(layers, spoiled), zero.device).run(
                replica, input_ids=two, position_ids=two
            )
        except (RuntimeError, ValueError):  # others take them for one
            return False
        if not logits.isnan().any():
            return False
    return True


def _scales_all_tokens_alike(module: nn.Module) -> bool:
    """Whether it rounds its inputs by the largest among all tokens."""
    if not isinstance(module, PackedModule):
        return False
    has_static_scale = any(name.endswith("activation_scale") for name, _ in module.named_buffers(recurse=False))
    formats = (FORMATS[name] for name in map(module.activations_of, module.packed_weights()) if name)
    return not has_static_scale and any(each.reach == "tensor" or each.has_global_scale for each in formats)


def attention_functions(model: nn.Module) -> list[Callable[[], Callable[..., object] | None]]:
    """Each looks up one of the functions that ours would replace."""
    configs = [
        vars(each)["config"] for each in model.modules() if isinstance(vars(each).get("config"), PreTrainedConfig)
    ]
    names = dict.fromkeys(config._attn_implementation for config in configs)
    tables = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
    lookups: list[Callable[[], Callable[..., object] | None]] = [
        functools.partial(table.get, name) for table in tables for name in names
    ]
    if "eager" in names:  # each model has its own
        sources = {sys.modules.get(own_class(module).__module__) for module in model.modules()}
        lookups += (functools.partial(getattr, source, "eager_attention_forward", None) for source in sources)
    return lookups


def _check_attention(model: nn.Module) -> None:
    for function in filter(None, (look_up() for look_up in attention_functions(model))):
        if not is_shipped(function) or first_foreign(list(called_by(function))):
            raise OrdinaryPath("its attention function or mask is not transformers' own")


def _check_generate(model: CausalLM) -> None:
    if model.config.is_encoder_decoder:
        raise OrdinaryPath("it has an encoder")
    if not any(getattr(model, flag, False) for flag in _ATTENTION_FLAGS):
        raise OrdinaryPath("it does not use transformers' attention interface")
    if own_class(model)._sample is not GenerationMixin._sample:
        raise OrdinaryPath("it has a decoding loop of its own")
    for name in _STEPS_OF_GENERATE:
        if not is_shipped(getattr(model, name)):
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


def _is_chunked(mask: Mask, model: CausalLM) -> bool:
    """If not, it is causal within its window. Raises OrdinaryPath if it is neither."""
    assert mask.allows is not None
    query = min(2 * (mask.window or 4), MASK_LENGTH - 3)
    keys = torch.arange(query + 3, device=model.device)
    allowed = mask.allows(keys[0], keys[0], keys[query], keys)
    if torch.equal(allowed, (keys <= query) & (keys > query - (mask.window or math.inf))):
        return False
    chunk = getattr(model.config.get_text_config(), "attention_chunk_size", None) or math.inf
    if mask.window == chunk and torch.equal(allowed, (keys <= query) & (keys >= query - query % chunk)):
        return True
    raise OrdinaryPath("its attention mask is not simply causal")


def _cut_offs(model: CausalLM, dry_run: DryRun) -> Iterator[int]:
    """transformers' cache drops tokens behind the config's window, even where the model's mask would allow them."""
    layers = DynamicCache(config=model.config).layers
    for call in dry_run.calls:
        kept = getattr(layers[call.layer], "sliding_window", None) if call.layer < len(layers) else None
        if kept is not None and kept < (call.mask.window or math.inf):
            yield kept


def _all_rotary_limits(model: nn.Module) -> dict[int, str]:
    return {limit: kind for module in model.modules() for limit, kind in rotary_limits(module).items()}


def _horizon(limits: dict[int, str], position: int) -> int:
    passed = (position if kind == "dynamic" else limit for limit, kind in limits.items() if position >= limit)
    return max(passed, default=0)


def _drops_its_cache(model: CausalLM, limit: int) -> bool:
    """Phi-3 does as its text passes the limit, and reads it all again."""
    cache, ids = DynamicCache(), torch.zeros((1, limit + 1), dtype=torch.long, device=model.device)
    cache.update(*torch.zeros((2, 1, 1, 1, 1), device=model.device), 0)
    return model.prepare_inputs_for_generation(ids, **{CACHE_ARGUMENT: cache}).get(CACHE_ARGUMENT) is None


def _layer(index: int, dry_run: DryRun, chunked: set[Mask], format: str | None) -> Layer:
    calls = [call for call in dry_run.calls if call.layer == index]  # the first writes
    expand, cached = dry_run.latents.get(index, (None, (calls[0].keys, calls[0].values)))
    # With latents, a file does not say whether its scales are theirs, or the expanded keys' and values'.
    scales = getattr(calls[0].module, "kv_scales", {}) if format and not expand else {}
    heads = tuple(
        _heads(each, format, scales.get(name)) for each, name in zip(cached, ("k_scale", "v_scale"), strict=True)
    )
    windows = [call.mask.window or 0 for call in calls]
    return Layer(
        heads,
        max(windows) if all(windows) else None,
        calls[0].mask in chunked,
        expand and expansion_of(expand, *cached),
    )


def _heads(sample: Tensor, format: str | None, scale: Tensor | None) -> Heads:
    """A scale that calibration never reached is 0."""
    is_usable = scale is not None and bool((scale > 0).all())
    return Heads(sample.shape[1], sample.shape[3], sample.dtype, format, scale if is_usable else None)
