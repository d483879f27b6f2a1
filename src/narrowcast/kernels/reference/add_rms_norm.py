"""The experts' weighted sum, the residual add and the RMS norm, rounded as transformers' layers round them."""

import torch
from torch import Tensor

from narrowcast.kernels.contract.specs.add_rms_norm import NormCall
from narrowcast.kernels.contract.step_operands import Norm


def run(call: NormCall) -> None:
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
