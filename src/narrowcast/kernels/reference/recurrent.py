"""The steps of a Mamba 2 or Gated DeltaNet layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.kernels.contract.specs.recurrent import L2_EPS, ConvCall, GatedNormCall, RecurrenceCall


def short_conv(call: ConvCall) -> None:
    width = call.weight.shape[1]
    call.out.zero_()
    for tokens, old, new in call.slots.on_the_host():
        inputs = torch.cat([call.states[old] if old else torch.zeros_like(call.states[0]), call.x[tokens].T], 1)
        sums = (inputs[:, 1:].float().unfold(1, width, 1) * call.weight[:, None]).sum(2).T
        call.out[tokens] = F.silu((sums if call.bias is None else sums + call.bias).to(call.out.dtype))
        call.states[new] = inputs[:, -width:]


def recurrence(call: RecurrenceCall) -> None:
    variant, decay = call.variant, call.decay
    q, k = (_heads(call.x, start, variant.key_heads, variant.key_size) for start in variant.starts[:2])
    q, k = (each.repeat_interleave(variant.heads // variant.key_heads, 1) for each in (q, k))
    v = _heads(call.x, variant.starts[2], variant.heads, variant.value_size)
    if call.beta is None:
        states, steps = call.states.mT, F.softplus((call.dt + decay.bias).to(call.dt.dtype)).float()
    else:
        states, steps = call.states, F.softplus(call.dt.float() + decay.bias)
        q, k = (each * torch.rsqrt(each.square().sum(2, keepdim=True) + L2_EPS) for each in (q, k))
        q = q * variant.key_size**-0.5
    out, rates = torch.zeros_like(v), -decay.a_log.float().exp()
    for tokens, old, new in call.slots.on_the_host():
        state = states[old] if old else torch.zeros_like(states[0])
        is_limited = call.beta is None and (tokens.stop - tokens.start > 1 or not old)
        for at in range(tokens.start, tokens.stop):
            step = steps[at].clamp(decay.least, decay.most) if is_limited else steps[at]
            state = state * (rates * step).exp()[:, None, None]
            if call.beta is None:
                update = step[:, None] * v[at]
            else:
                update = call.beta[at, :, None].sigmoid() * (v[at] - (k[at, :, :, None] * state).sum(1))
            state = torch.addcmul(state, k[at, :, :, None], update[:, None])
            out[at] = (q[at, :, :, None] * state).sum(1)
        if call.skip is not None:
            out[tokens] += call.skip[:, None] * v[tokens]
        states[new] = state
    call.out.copy_(out.flatten(1))


def _heads(x: Tensor, start: int, heads: int, size: int) -> Tensor:
    return x[:, start : start + heads * size].float().reshape(-1, heads, size)


def gated_norm(call: GatedNormCall) -> None:
    x, gate = (each.float().unflatten(1, (-1, call.group)) for each in (call.x, call.gate))
    gate = gate.sigmoid() if call.gating == "sigmoid" else F.silu(gate)
    x = x * gate if call.gating == "before" else x
    normed = (x * torch.rsqrt(x.square().mean(2, keepdim=True) + call.eps)).to(call.out.dtype)
    normed = (call.weight.view(-1, call.group) * normed).to(call.out.dtype)
    call.out.copy_((normed if call.gating == "before" else normed * gate).flatten(1))
