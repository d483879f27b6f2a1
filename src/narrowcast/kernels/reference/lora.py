"""As PEFT computes it, in the factors' type."""

import torch
import torch.nn.functional as F

from narrowcast.kernels.contract.specs.lora import LoraCall


def run(call: LoraCall) -> None:
    x, widths = call.x.to(call.layers[0].a.dtype), [len(each.b) for each in call.layers]
    sums = call.out.new_empty(len(x), sum(widths)) if call.is_gated else call.out
    for (y, a, b, scaling), out in zip(call.layers, sums.split(widths, 1), strict=True):
        torch.add(y, F.linear(F.linear(x, a), b) * scaling, out=out)
    if call.is_gated:
        gate, up = sums.chunk(2, 1)
        torch.mul(F.silu(gate), up, out=call.out)
