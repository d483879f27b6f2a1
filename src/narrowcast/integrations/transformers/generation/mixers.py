"""Run the gated delta rule and Mamba 2 on our ops.

A mixer is recognised by its parts, and replaced only if our ops then give what its own forward gives, on made-up
weights, inputs and states. Its projections are called as the modules that they are.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from narrowcast.engine.fusing.capture import BATCH, leaf
from narrowcast.engine.fusing.program import made_up
from narrowcast.engine.model import Batch
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.integrations.transformers.generation import states
from narrowcast.integrations.transformers.generation.leaves import Forward, has_hooks, is_mixer
from narrowcast.integrations.transformers.generation.replica import own_class, shallow_copy
from narrowcast.kernels.reference.entries import run_twin
from narrowcast.models.packed import mix_out
from narrowcast.ops import recurrent
from narrowcast.ops.recurrent import Decay, Gating, Slots

Part = Any  # a module of transformers, whose attributes no class declares
Layout = Literal["apart", "by_key_head", "mamba"]  # of its projections: Qwen 3.5's, Qwen3-Next's or Mamba 2's
# Of an op, which of the mixer's two states it takes if any, the size of its result, and its other arguments.
Apply = Callable[..., Tensor]

_PROJECTIONS: dict[Layout, tuple[str, ...]] = {
    "apart": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    "by_key_head": ("in_proj_qkvz", "in_proj_ba"),
    "mamba": ("in_proj",),
}
_GATINGS: tuple[Gating, ...] = ("before", "after", "sigmoid")
_TOKEN_COUNTS = (3, 1, 2)  # a start, a step and a draft, each on the states of the last


class MixerSpec(NamedTuple):
    layout: Layout
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    norm: tuple[int, Gating] | None = None  # with the size of its groups. Without one, there is only the gate


def replacements(model: nn.Module, layers: list[states.CacheLayer]) -> dict[nn.Module, Forward]:
    """A traceable forward for each mixer, which takes that mixer's replica first. It is for all mixers or none.

    `layers` are the model's cache after a pass.
    """
    places = {id(tensor): place for place, tensor in enumerate(states.tensors_of(layers))}
    specs: dict[str, MixerSpec | None] = {}
    forwards: dict[nn.Module, Forward] = {}
    mixers: list[Part] = list(filter(is_mixer, model.modules()))
    for mixer in mixers:
        own = states.tensors_of(layers[mixer.layer_idx :][:1])
        if len(own) != 2 or any(id(each) not in places for each in own):
            return {}
        if (kind := _kind(mixer)) not in specs:
            specs[kind] = _recipe(mixer, layers, *own)
        if (spec := specs[kind]) is None:
            return {}
        forwards[mixer] = functools.partial(_traced, spec, [places.pop(id(each)) for each in own])
    return {} if places else forwards


def _mix(spec: MixerSpec, mixer: Part, x: Tensor, apply: Apply) -> Tensor:
    conv, size = mixer.conv1d, spec.heads * spec.value_size
    inputs, gate, dt, beta = _project(spec, mixer, x)
    inputs = apply(recurrent.short_conv, 0, conv.out_channels, inputs, conv.weight, conv.bias)
    skip, limits = (mixer.D, getattr(mixer, "time_step_limit", ())) if beta is None else (None, ())
    y = apply(recurrent.recurrence, 1, size, inputs, dt, beta, skip, Decay(mixer.A_log, mixer.dt_bias, *limits))
    if spec.norm is None:
        y = y * F.silu(gate)
    else:
        y = apply(recurrent.gated_norm, None, size, y, gate, mixer.norm.weight, mixer.norm.variance_epsilon, *spec.norm)
    out: Tensor = mixer.out_proj(y.to(x.dtype))
    return out


def _project(spec: MixerSpec, mixer: Part, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The convolution's input, the gate, dt and beta."""
    size = spec.heads * spec.value_size
    if spec.layout == "apart":
        return mixer.in_proj_qkv(x), mixer.in_proj_z(x), mixer.in_proj_a(x), mixer.in_proj_b(x)
    if spec.layout == "by_key_head":
        qkvz, ba = (each(x).unflatten(2, (spec.key_heads, -1)) for each in (mixer.in_proj_qkvz, mixer.in_proj_ba))
        *qkv, z = qkvz.split([spec.key_size] * 2 + [size // spec.key_heads] * 2, 3)
        b, a = ba.chunk(2, 3)
        return torch.cat([each.flatten(2) for each in qkv], 2), z.flatten(2), a.flatten(2), b.flatten(2)
    is_scaled = hasattr(mixer, "mup_vector")  # as in Falcon-H1
    projected = mixer.in_proj(x * mixer.ssm_in_multiplier) * mixer.mup_vector if is_scaled else mixer.in_proj(x)
    gate, inputs, dt = projected.split([size, mixer.conv1d.in_channels, spec.heads], 2)
    return inputs, gate, dt, None


def _traced(spec: MixerSpec, places: list[int], mixer: Part, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    def apply(op: Apply, state: int | None, width: int, x: Tensor, *args: object) -> Tensor:
        on_slots = (op,) if state is None else (_on_slots, BATCH, op, places[state])
        return leaf(*on_slots, x, *args, fake=lambda: x.new_zeros((*x.shape[:2], width)))

    return _mix(spec, mixer, hidden_states, apply)


def _on_slots(batch: Batch, op: Apply, place: int, *args: object) -> Tensor:
    assert batch.states is not None
    return op(batch.states[place], batch.slots, *args)


def _kind(mixer: Part) -> str:
    """Mixers of one kind differ only in their weights and their projections."""
    parts = (mixer, getattr(mixer, "conv1d", None), getattr(mixer, "norm", None))
    return repr([_settings(part) for part in parts if isinstance(part, nn.Module)])


def _settings(part: nn.Module) -> tuple[object, ...]:
    plain = (int, float, str, tuple, list, type(None))
    fields = {name: each for name, each in vars(part).items() if isinstance(each, plain)}
    for name in ("layer_idx", "members", "member_codes", "member_scales", "bias_addresses"):  # ours, of joined layers
        fields.pop(name, None)
    tensors = [(name, each.shape, each.dtype, type(each)) for name, each in part.named_parameters(recurse=False)]
    return id(own_class(part)), fields, tensors, list(part._modules), has_hooks(part)


@torch.no_grad()
def _recipe(mixer: Part, layers: list[states.CacheLayer], conv_state: Tensor, state: Tensor) -> MixerSpec | None:
    children = dict(mixer.named_children())
    layout = next((each for each, names in _PROJECTIONS.items() if {*names, "out_proj"} <= children.keys()), None)
    if layout is None or state.ndim != 4 or state.dtype != torch.float32 or conv_state.dtype not in PLAIN_FORMATS:
        return None
    if not recurrent.has_kernels(conv_state):
        return None
    projections = {name: children.pop(name) for name in (*_PROJECTIONS[layout], "out_proj")}
    weights = [*mixer.parameters(recurse=False), *(each for part in children.values() for each in part.parameters())]
    if any(map(has_hooks, (mixer, *children.values()))) or not all(map(_is_plain, weights)):
        return None
    heads, (key_size, value_size) = state.shape[1], state.shape[2:][:: -1 if layout == "mamba" else 1]
    key_heads, rest = divmod(conv_state.shape[1] - heads * value_size, 2 * key_size)
    if rest or key_heads < 1 or heads % key_heads:
        return None
    spec = MixerSpec(layout, heads, key_heads, key_size, value_size)
    try:
        twin = _made_up_mixer(mixer, projections)
        if hasattr(getattr(twin, "norm", None), "weight"):
            spec = spec._replace(norm=_norm_of(twin.norm, spec))
        return spec if _agrees(spec, twin, layers, [conv_state, state]) else None
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:  # its parts are not what their names say
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return None


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in PLAIN_FORMATS and weight.is_contiguous()


class _MadeUpProjection(nn.Module):
    def __init__(self, size: int, seed: int) -> None:
        super().__init__()
        self.size, self.seed = size, seed

    def forward(self, x: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return x[..., torch.randint(x.shape[-1], (self.size,), generator=generator, device="cpu").to(x.device)]


def _made_up_mixer(mixer: Part, projections: Collection[str]) -> Part:
    """Its own weights might hide a difference, and may change while a graph is kept."""
    twin = _with_made_up_weights(mixer)
    if type(twin) is not own_class(twin):
        mix_out(twin)
    for seed, (name, child) in enumerate(mixer.named_children()):
        is_projection = name in projections
        twin.add_module(
            name, _MadeUpProjection(child.out_features, seed) if is_projection else _with_made_up_weights(child)
        )
    twin.out_proj = nn.Identity()
    if hasattr(twin, "chunk_size"):  # Mamba's own forward pads to it, at gigabytes for a large model
        twin.chunk_size = max(_TOKEN_COUNTS)
    return twin


def _with_made_up_weights(module: nn.Module) -> Part:
    twin: nn.Module = shallow_copy(module)
    weights = enumerate(module._parameters.items())
    vars(twin)["_parameters"] = {
        name: each if each is None else made_up(each, seed) / 2 for seed, (name, each) in weights
    }
    return twin


def _norm_of(norm: Part, spec: MixerSpec) -> tuple[int, Gating]:
    """The nearest of those that we have. The first token is so small that epsilon shows."""
    weight, size = norm.weight.float(), spec.heads * spec.value_size
    sizes = weight.new_tensor([1e-3, 1.0])[None, :, None] * torch.linspace(1, 4, size, device=weight.device)
    x, gate, norm = made_up(sizes, 1) * sizes, made_up(sizes, 2), shallow_copy(norm)
    norm._parameters = {"weight": weight}
    expected = norm(x.view(2, -1, len(weight)), gate.view(2, -1, len(weight))).view_as(x)
    for group in (spec.value_size, size // spec.key_heads, size):
        for gating in _GATINGS if len(weight) in (group, size) else ():
            ours = recurrent.gated_norm(x, gate, weight, norm.variance_epsilon, group, gating, run_twin)
            if _error(ours, expected) < 1e-4:
                return group, gating
    raise ValueError("its norm is none of ours")


def _agrees(spec: MixerSpec, mixer: Part, layers: list[states.CacheLayer], like: list[Tensor]) -> bool:
    layers = layers.copy()
    layers[mixer.layer_idx] = layer = states.emptied(layers[mixer.layer_idx])
    cache, ours = Cache(layers=layers), [each.new_zeros((len(_TOKEN_COUNTS) + 1, *each.shape[1:])) for each in like]
    dtype = mixer.conv1d.weight.dtype
    tolerance = 2e-3 if dtype == torch.float32 else 3e-2  # a GPU's convolution may multiply in TF32
    for slot, count in enumerate(_TOKEN_COUNTS):
        numbers = torch.tensor([[count], [count], [slot], [slot + 1]], device="cpu")
        slots = Slots(*numbers[:2].int(), *numbers[2:], count)  # type: ignore[call-arg]
        x = made_up(like[0].new_empty((1, count, 256), dtype=dtype), slot)
        actual = _mix(spec, mixer, x, functools.partial(_apply_twin, ours, slots))
        expected = [mixer.forward(x, cache).reshape(1, count, -1), *states.tensors_of([layer])]
        pairs = zip([actual, *(each[slot + 1 :][:1] for each in ours)], expected, strict=True)
        if not all(a.shape == b.shape and a.dtype == b.dtype and _error(a, b) < tolerance for a, b in pairs):
            return False
    return True


def _apply_twin(buffers: list[Tensor], slots: Slots, op: Apply, state: int | None, width: int, *args: object) -> Tensor:
    return op(*args, run_twin) if state is None else op(buffers[state], slots, *args, run_twin)


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
