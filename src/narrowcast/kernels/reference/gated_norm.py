import torch
import torch.nn.functional as F

from narrowcast.kernels.contract.specs.recurrent import GatedNormCall


def run(call: GatedNormCall) -> None:
    x, gate = (each.float().unflatten(1, (-1, call.group)) for each in (call.x, call.gate))
    gate = gate.sigmoid() if call.gating == "sigmoid" else F.silu(gate)
    x = x * gate if call.gating == "before" else x
    normed = (x * torch.rsqrt(x.square().mean(2, keepdim=True) + call.eps)).to(call.out.dtype)
    normed = (call.weight.view(-1, call.group) * normed).to(call.out.dtype)
    call.out.copy_((normed if call.gating == "before" else normed * gate).flatten(1))
