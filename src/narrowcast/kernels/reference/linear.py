"""The product of the dequantized operands in float32, one window of the weight at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.parts import Parts
from narrowcast.formats.windows import windows
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.reference.groups import groups


def _silu_mul(values: Tensor) -> Tensor:
    gate, up = values.tensor_split(2, -1)
    return F.silu(gate) * up


EPILOGUES: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda values: values,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "silu_mul": _silu_mul,
}


def run(call: LinearCall) -> None:
    x = codec.dequantize(call.x, torch.float32) if isinstance(call.x, Parts) else call.x.float()
    if call.offsets is None:
        result = _layer(x, call.weight, call.bias, call)
    else:
        result = x.new_zeros(call.out.shape)
        for expert, rows, weight in groups(call.weight, call.offsets, len(x)):
            result[rows] = _layer(x[rows], weight, None if call.bias is None else call.bias[expert], call)
    if isinstance(call.out, Parts):
        codec.quantize_into(call.out, result.to(call.rounds_to), call.out_scale, None)
    else:
        call.out.copy_(result)


def _layer(x: Tensor, weight: Parts, bias: Tensor | None, call: LinearCall) -> Tensor:
    # BLAS and vectorised functions choose their code by size and alignment, which only separate rows keep fixed.
    batches = [row.clone() for row in x.split(1)] if call.batch_invariant else [x]
    totals = [batch.new_zeros(len(batch), weight.shape[0]) for batch in batches]
    for rows, cols in windows(weight.shape, x.device, weight.format.block_rows):
        values = codec.dequantize_window(weight, (rows, cols)).T
        for batch, total in zip(batches, totals, strict=True):
            total[:, rows].addmm_(batch[:, cols], values)  # in place, because autocast leaves those in float32
    results = [EPILOGUES[call.epilogue](total if bias is None else total.add_(bias)) for total in totals]
    return torch.cat(results) if call.batch_invariant else results[0]
