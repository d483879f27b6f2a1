"""The product of the dequantized operands in float32, one window of the weight at a time."""

import torch

from narrowcast.formats import codec
from narrowcast.formats.parts import Parts
from narrowcast.formats.windows import windows
from narrowcast.kernels.calls import LinearCall


def run(call: LinearCall) -> None:
    x = codec.dequantize(call.x, torch.float32) if isinstance(call.x, Parts) else call.x.float()
    weight = call.weight
    total = torch.zeros_like(call.out, dtype=torch.float32)
    for rows, cols in windows(weight.shape, x.device, weight.format.block_rows):
        # In place, because autocast leaves in-place ops in float32.
        total[:, rows].addmm_(x[:, cols], codec.dequantize_window(weight, (rows, cols)).T)
    call.out.copy_(total if call.bias is None else total.add_(call.bias))
