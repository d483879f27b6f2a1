"""The product of the codes, times each row's and each column's scale."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.int8_linear import Int8Call
from narrowcast.kernels.reference.groups import groups
from narrowcast.kernels.reference.linear import EPILOGUES


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    sums = x.new_zeros((len(x), len(weight)), dtype=torch.float32)
    return sums.addmm_(x.float(), weight.float().T)  # in place, because autocast leaves that in float32


def run(call: Int8Call, multiply: Callable[[Tensor, Tensor], Tensor] = _in_float32) -> None:
    x, out, bias = call.x, call.out, call.bias
    assert isinstance(x, Parts)
    assert isinstance(out, Tensor)

    def fill(rows: slice, weight: Parts, bias: Tensor | None) -> None:
        sums = multiply(x.codes[rows], weight.codes).mul(weight.scales.T).mul_(x.scales[rows])
        out[rows] = EPILOGUES[call.epilogue](sums if bias is None else sums.add_(bias))

    if call.offsets is None:
        fill(slice(None), call.weight, bias)
        return
    out.zero_()
    for expert, rows, weight in groups(call.weight, call.offsets, len(out)):
        fill(rows, weight, None if bias is None else bias[expert])
