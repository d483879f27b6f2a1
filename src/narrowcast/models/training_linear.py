"""The trainable counterparts of nn.Linear and of a set of experts, with narrow matmuls."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.kernels.contract.specs.prologue import Gather
from narrowcast.kernels.contract.specs.weight_gradient import GROUP_MULTIPLE
from narrowcast.kernels.contract.step_operands import Routing
from narrowcast.models.experts import expert_rows, has_silu_gate
from narrowcast.ops.weighted_gate import WeightedGate


class TrainingLinear(nn.Linear):
    """An nn.Linear with its own full-precision parameters, whose three matmuls follow a recipe."""

    recipe: str
    fast_accumulation: bool

    def forward(self, input: Tensor) -> Tensor:
        if hasattr(self.weight, "placements"):  # a DTensor, whose module only some builds of torch can import
            from narrowcast.distributed.sharded import on_shards

            return on_shards(self._linear, input, self.weight, self.bias)
        return self._linear(input, self.weight, self.bias)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from narrowcast.ops.training import training_linear  # it loads torch's compiler, which inference should not

        return training_linear(x, weight, bias, self.recipe, self.fast_accumulation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"


def experts_forward(
    module: Any, recipe: str, fast_accumulation: bool, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each expert's rows are padded with zeros, since its weight's gradient sums over them in whole blocks."""
    from narrowcast.ops.training import Groups, training_linear

    count = module.down_proj.shape[0]
    places, choices, offsets = _padded_groups(top_k_index.flatten(), count)
    every_row = torch.arange(choices.shape[0], dtype=torch.int32, device=choices.device)
    experts = torch.searchsorted(offsets, every_row, right=True).clamp(max=count - 1)
    tokens, slots = (choices // top_k_index.shape[1]).int(), places.view(top_k_index.shape)
    # If only a matmul is left after the gate, a row's share is applied there, where rows are narrowest.
    weighs_gate = module.has_gate and not (module.has_bias or getattr(module, "has_post_expert_norm", False))

    def weighted_gate(gate_up: Tensor) -> Tensor:
        shares = _Gather.apply(top_k_weights.reshape(-1, 1).to(gate_up.dtype), choices, places)
        rows: Tensor = (
            WeightedGate.apply(gate_up, shares) if has_silu_gate(module) else module._apply_gate(gate_up) * shares
        )
        return rows

    def project(name: str, rows: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
        by_token: Literal["input", "output"] | None
        by_token = "input" if name != "down_proj" else "output" if weighs_gate else None
        weight = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        sums = training_linear(rows, weight, None, recipe, fast_accumulation, Groups(offsets, tokens, slots, by_token))
        return sums + getattr(module, f"{name}_bias")[experts].to(sums.dtype) if module.has_bias else sums

    routing = Routing(hidden_states, experts, offsets, slots, top_k_weights)
    total = expert_rows(module, project, False, routing, weighted_gate if weighs_gate else None)
    if not weighs_gate:
        by_token = _Gather.apply(total, places, choices).view(*slots.shape, total.shape[1])
        total = (by_token * top_k_weights.unsqueeze(-1)).sum(1)
    return total.to(hidden_states.dtype)


def _padded_groups(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The row of each choice of an expert, the choice in each row (past the last for padding), and the groups' ends.

    There are rows for the worst case, so that nothing waits for the GPU.
    """
    experts, order = chosen.sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=chosen.device), right=True)
    added = (-ends.diff(prepend=ends.new_zeros(1)) % GROUP_MULTIPLE).cumsum(0)
    rows = torch.arange(chosen.shape[0], device=chosen.device) + F.pad(added, (1, 0))[experts]
    choices = order.new_full(((chosen.shape[0] // GROUP_MULTIPLE + count) * GROUP_MULTIPLE,), chosen.shape[0])
    return torch.empty_like(rows).scatter(0, order, rows), choices.scatter(0, rows, order), (ends + added).int()


class _Gather(torch.autograd.Function):
    """x's rows by an index, each once at most. With its inverse, the gradient is a gather too, not a scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return Gather(index).applied(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Gather(*ctx.saved_tensors).applied(gradient), None, None
