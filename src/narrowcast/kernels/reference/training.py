"""The gradients of the matmuls, and LoRA."""

import torch
import torch.nn.functional as F

from narrowcast.formats import codec
from narrowcast.formats.surgery import cut
from narrowcast.formats.windows import windows
from narrowcast.kernels.contract.specs.gate_gradient import GateGradientCall
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.contract.specs.lora import LoraCall
from narrowcast.kernels.contract.specs.weight_gradient import GROUP_MULTIPLE, WeightGradientCall
from narrowcast.kernels.reference.experts import groups, rows_of_groups


def grouped_input_gradient(call: InputGradientCall) -> None:
    """Each group's gradient times its expert's dequantized weight, in float32."""
    gradient = call.gradient.float()
    total = gradient.new_zeros(call.out.shape)
    whole = [(0, slice(None), call.weight)]
    for _, group, weight in whole if call.offsets is None else groups(call.weight, call.offsets, len(gradient)):
        for rows, cols in windows(weight.shape, gradient.device, weight.format.block_rows):
            total[group, cols].addmm_(gradient[group, rows], codec.dequantize_window(weight, (rows, cols)))
    call.out.copy_(total)


def grouped_weight_gradient(call: WeightGradientCall) -> None:
    """Each group's dequantized gradient times its dequantized input, in float32."""
    call.out.zero_()
    for expert, start, end in rows_of_groups(call.offsets // GROUP_MULTIPLE * GROUP_MULTIPLE, call.rows):
        gradient, x = (codec.dequantize(cut(each, 1, start, end), torch.float32) for each in (call.gradient, call.x))
        call.out[expert] = gradient @ x.T


def gate_gradient(call: GateGradientCall) -> None:
    (gate, up), given = call.x.float().chunk(2, 1), call.gradient.float()
    sigmoid, weighted = gate.sigmoid(), given * call.shares.unsqueeze(1)
    call.for_x.copy_(torch.cat([weighted * up * sigmoid * (1 + gate * (1 - sigmoid)), weighted * gate * sigmoid], 1))
    call.for_shares.copy_((given * gate * sigmoid * up).sum(1))


def lora(call: LoraCall) -> None:
    """As PEFT computes it, in the factors' type."""
    x, widths = call.x.to(call.layers[0].a.dtype), [len(each.b) for each in call.layers]
    sums = call.out.new_empty(len(x), sum(widths)) if call.is_gated else call.out
    for (y, a, b, scaling), out in zip(call.layers, sums.split(widths, 1), strict=True):
        torch.add(y, F.linear(F.linear(x, a), b) * scaling, out=out)
    if call.is_gated:
        gate, up = sums.chunk(2, 1)
        torch.mul(F.silu(gate), up, out=call.out)
