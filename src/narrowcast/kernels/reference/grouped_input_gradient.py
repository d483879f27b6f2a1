"""Each group's gradient times its expert's dequantized weight, in float32."""

from narrowcast.formats import codec
from narrowcast.formats.windows import windows
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.reference.groups import groups


def run(call: InputGradientCall) -> None:
    gradient = call.gradient.float()
    total = gradient.new_zeros(call.out.shape)
    whole = [(0, slice(None), call.weight)]
    for _, group, weight in whole if call.offsets is None else groups(call.weight, call.offsets, len(gradient)):
        for rows, cols in windows(weight.shape, gradient.device, weight.format.block_rows):
            total[group, cols].addmm_(gradient[group, rows], codec.dequantize_window(weight, (rows, cols)))
    call.out.copy_(total)
