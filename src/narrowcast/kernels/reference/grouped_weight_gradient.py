"""Each group's dequantized gradient times its dequantized input, in float32."""

import torch

from narrowcast.formats import codec
from narrowcast.formats.surgery import cut
from narrowcast.kernels.contract.specs.weight_gradient import GROUP_MULTIPLE, WeightGradientCall
from narrowcast.kernels.reference.groups import rows_of_groups


def run(call: WeightGradientCall) -> None:
    call.out.zero_()
    for expert, start, end in rows_of_groups(call.offsets // GROUP_MULTIPLE * GROUP_MULTIPLE, call.rows):
        gradient, x = (codec.dequantize(cut(each, 1, start, end), torch.float32) for each in (call.gradient, call.x))
        call.out[expert] = gradient @ x.T
