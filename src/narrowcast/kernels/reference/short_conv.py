import torch
import torch.nn.functional as F

from narrowcast.kernels.contract.specs.recurrent import ConvCall


def run(call: ConvCall) -> None:
    width = call.weight.shape[1]
    call.out.zero_()
    for tokens, old, new in call.slots.on_the_host():
        inputs = torch.cat([call.states[old] if old else torch.zeros_like(call.states[0]), call.x[tokens].T], 1)
        sums = (inputs[:, 1:].float().unfold(1, width, 1) * call.weight[:, None]).sum(2).T
        call.out[tokens] = F.silu((sums if call.bias is None else sums + call.bias).to(call.out.dtype))
        call.states[new] = inputs[:, -width:]
