"""The forward of a mixture of experts, and transformers' modules run through it.

It has three steps: deal the tokens' rows to their experts, take them `through_experts`, and sum each token's. The
engine and vLLM take the first and the last from `ops.step`, as a kernel each. Those here have gradients, and compile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.rotations import rotate
from narrowcast.errors import UnsupportedError
from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.step_operands import Routing
from narrowcast.kernels.reference.experts import sort_by_expert
from narrowcast.models.adapted_experts import AdaptedWeight
from narrowcast.models.packed import PackedModule, mix_in, set_origin, set_weight
from narrowcast.models.transforms import clamped, rotations_of
from narrowcast.ops.linear import grouped_linear
from narrowcast.tensor import QTensor

# What transformers' use_experts_implementation gives a module, to describe it to other implementations.
_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


class Projection(Protocol):
    """The product of rows, sorted by expert, with one stack of weights."""

    def __call__(self, rows: Tensor, experts: Tensor, offsets: Tensor, epilogue: str | None = None, /) -> Tensor: ...


def deal(x: Tensor, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
    tokens, *places = sort_by_expert(chosen, experts)
    return Routing._make((x[tokens], *places, weights))


def through_experts(
    routing: Routing, up: Projection, activation: Callable[[Tensor], Tensor] | None, down: Projection
) -> Tensor:
    """Without `activation`, the first product itself takes SiLU of the gate times up. Nothing waits for the GPU."""
    places = routing.experts, routing.offsets
    hidden = up(routing.rows, *places, "silu_mul") if activation is None else activation(up(routing.rows, *places))
    return down(hidden, *places)


def weighted_sum(rows: Tensor, routing: Routing) -> Tensor:
    by_token = rows.index_select(0, routing.slots.flatten()).view(*routing.slots.shape, rows.shape[-1])
    return (by_token.float() * routing.weights.unsqueeze(-1)).sum(1)


def expert_weights(module: nn.Module) -> tuple[str, ...]:
    """The names of a set of experts' two stacked weights; none for any other module."""
    if not all(hasattr(module, name) for name in _INTERFACE):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return names if all(module._parameters.get(name) is not None for name in names) else ()


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


class QuantizedExperts(PackedModule):
    """Mixed into transformers' class, whose parameter names and shapes and whose activation stay."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    activations: dict[str, str | None]
    uncalibrated: dict[str, bool]  # whether some of the weight's static scales are 0
    gate_is_silu: bool
    gate_up_proj: Tensor
    down_proj: Tensor
    _apply_gate: Any
    act_fn: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if type(self.down_proj) is nn.Parameter:  # accelerate.disk_offload hands back dense values
            if any(each is not None for name in self.activations for each in rotations_of(self, name)):
                raise UnsupportedError("disk_offload unpacks rotated experts; offload them with a device_map")
            return super().forward(hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        is_still_silu = self.gate_is_silu and is_silu(self.act_fn) and "_apply_gate" not in self.__dict__
        fuses_gate = is_still_silu and not isinstance(self.gate_up_proj, AdaptedWeight)
        return run_experts(self, self._project, fuses_gate, hidden_states, top_k_index, top_k_weights)

    def _project(
        self, name: str, rows: Tensor, experts: Tensor, offsets: Tensor, epilogue: str | None = None
    ) -> Tensor:
        weight, format, scales = getattr(self, name), self.activations[name], getattr(self, scale_buffer(name))
        given, (before, after) = rows, rotations_of(self, name)
        if epilogue and after is not None:
            gate, up = self._project(name, rows, experts, offsets).chunk(2, -1)
            return nn.functional.silu(gate) * up
        rows = rows if before is None else rotate(rows, before)
        if format is not None:
            rows = clamped(self, name, rows)
        if format is not None and self.uncalibrated[name]:
            scales = with_dynamic_scales(scales, rows, experts, format)
        is_adapted = isinstance(weight, AdaptedWeight)
        packed = weight.base if is_adapted else weight
        if is_adapted and isinstance(weight, Tensor):  # PEFT's own method swaps the parameter at each call,
            packed = packed.detach()  # which fails while a graph holds it
        product = grouped_linear(
            rows,
            packed.transpose(1, 2) if self.is_transposed else packed,
            offsets,
            getattr(self, f"{name}_bias") if self.has_bias else None,
            format,
            epilogue,
            activation_scale=None if scales is None else scales[experts, None],
            compute=self.compute,
        )
        product = product if after is None else rotate(product, after)
        return product + weight.change(given, experts, self.is_transposed) if is_adapted else product

    def activations_of(self, weight_name: str) -> str | None:
        return self.activations[weight_name]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={weight.format}" for name, weight in self.packed_weights().items())


def run_experts(
    module: Any,
    project: Callable[..., Tensor],
    fuses_gate: bool,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The forward of a set of experts, packed or in training. `project` is as `QuantizedExperts._project`."""
    routing = deal(hidden_states, top_k_index, top_k_weights, module.down_proj.shape[0])
    return weighted_sum(expert_rows(module, project, fuses_gate, routing), routing).to(hidden_states.dtype)


def expert_rows(
    module: Any,
    project: Callable[..., Tensor],
    fuses_gate: bool,
    routing: Routing,
    gate: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Through the experts of one of transformers' modules. `gate` is a faster form of the module's own."""
    up, own = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    activation = own if gate is None else gate
    rows = through_experts(
        routing, partial(project, up), None if fuses_gate else activation, partial(project, "down_proj")
    )
    is_normed = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm(rows, routing.experts) if is_normed else rows


def has_silu_gate(module: Any) -> bool:
    # Of the class: torch 2.11's compiler finds a bound method's name unequal to any string.
    is_default = "_apply_gate" not in module.__dict__ and type(module)._apply_gate.__name__ == "_default_apply_gate"
    return module.has_gate and is_default and is_silu(getattr(module, "act_fn", None))


def scale_buffer(weight_name: str) -> str:
    return f"{weight_name}_activation_scale"


def with_dynamic_scales(scales: Tensor, rows: Tensor, experts: Tensor, format: str) -> Tensor:
    """An expert that calibration never reached takes its scale from the rows it is given."""
    amax = torch.zeros_like(scales).scatter_reduce(0, experts, rows.detach().abs().amax(-1).float(), "amax")
    amax = amax.nan_to_num(nan=0.0, posinf=0.0)  # the rows themselves carry a NaN on
    described = FORMATS[format]
    if described.has_global_scale:
        return torch.where(scales > 0, scales, scale_rules.nvfp4_global_scale(amax))
    return torch.where(scales > 0, scales, scale_rules.fp8_scale(amax, described.element))


def pack_experts(
    module: Any, name: str, weight: QTensor, activations: str | None, scales: Tensor | None = None
) -> None:
    """Give a set of experts one of its two weights, in the parameter's own shape. `scales` has one an expert."""
    if not isinstance(module, QuantizedExperts):
        module.gate_is_silu = has_silu_gate(module)
        module.activations, module.uncalibrated = {}, {}
        mix_in(module, QuantizedExperts)
    module.activations[name] = activations
    module.uncalibrated[name] = scales is not None and bool((scales == 0).any())
    set_origin(module, name, weight.format)
    module.register_buffer(scale_buffer(name), None if scales is None else scales.to(weight.device))
    set_weight(module, name, weight, activations)


def stack(matrices: list[QTensor]) -> QTensor:
    return torch.stack(list(matrices))  # type: ignore[return-value]
