"""The norms and gates between matmuls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.kernels.contract.specs.add_rms_norm import NormCall
from narrowcast.kernels.contract.specs.gated import GateCall
from narrowcast.kernels.contract.step_operands import Norm


def add_rms_norm(call: NormCall) -> None:
    """The experts' weighted sum, the residual add and the RMS norm, rounded as transformers' layers round them."""
    x = call.x
    if call.summed is not None:
        if call.slots is not None and call.weights is not None:
            x = (x[call.slots].float() * call.weights.unsqueeze(-1)).sum(1).to(x.dtype).view_as(call.summed)
        if call.first is not None:
            x = rms_norm(x, call.first)
        x = call.summed.copy_(x) if call.residual is None else torch.add(call.residual, x, out=call.summed)
    if call.norm is not None and call.normed is not None:
        call.normed.copy_(rms_norm(x, call.norm))


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    normed = torch.rms_norm(x.float(), x.shape[-1:], None, norm.eps)
    if norm.style == "llama":
        return (norm.weight * normed.to(x.dtype)).to(x.dtype)
    return (normed * (norm.weight.float() + 1 if norm.style == "gemma" else norm.weight)).to(x.dtype)


def gated(call: GateCall) -> None:
    if call.kind == "clamped":
        gate, up = call.gate_up[..., ::2].clamp(max=call.limit), call.gate_up[..., 1::2].clamp(-call.limit, call.limit)
        torch.mul(up + 1, gate * torch.sigmoid(gate * call.alpha), out=call.out)
    else:
        gate, up = call.gate_up.chunk(2, -1)
        torch.mul(F.silu(gate) if call.kind == "silu" else F.gelu(gate, approximate="tanh"), up, out=call.out)
