"""The experts' activation in training: silu(gate) * up, times each row's share of its token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.kernels.contract.calls import aligned
from narrowcast.kernels.contract.specs.gate_gradient import GateGradientCall
from narrowcast.ops.library import register
from narrowcast.runtime import dispatch


class WeightedGate(torch.autograd.Function):
    """Of gate and up in halves, [M, 2 * size], and shares [M, 1] of the same type."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, shares: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, shares)
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up * shares

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate_up, shares = ctx.saved_tensors
        for_gate_up, for_shares = _gate_gradient(gate_up, shares.float().flatten(), gradient)
        return for_gate_up, for_shares.unsqueeze(1).to(shares.dtype)


def _outputs(gate_up: Tensor, shares: Tensor, gradient: Tensor) -> list[Tensor]:
    return [gate_up.new_empty(gate_up.shape), shares.new_empty(shares.shape)]


def _run(gate_up: Tensor, shares: Tensor, gradient: Tensor) -> list[Tensor]:
    results = _outputs(gate_up, shares, gradient)
    dispatch.run(GateGradientCall(*map(aligned, (gate_up, shares, gradient)), *results))
    return results


_gate_gradient = register("gate_gradient", _run, _outputs)
