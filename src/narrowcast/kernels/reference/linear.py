"""The matmuls."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.parts import Parts
from narrowcast.formats.windows import windows
from narrowcast.kernels.contract.specs.head_linear import HeadCall
from narrowcast.kernels.contract.specs.int8_linear import Int8Call
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.contract.specs.plain_linear import PlainCall
from narrowcast.kernels.reference.experts import groups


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


def linear(call: LinearCall) -> None:
    """The product of the dequantized operands in float32, one window of the weight at a time."""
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


def _in_float32(x: Tensor, weight: Tensor) -> Tensor:
    sums = x.new_zeros((len(x), len(weight)), dtype=torch.float32)
    return sums.addmm_(x.float(), weight.float().T)  # in place, because autocast leaves that in float32


def int8_linear(call: Int8Call, multiply: Callable[[Tensor, Tensor], Tensor] = _in_float32) -> None:
    """The product of the codes, times each row's and each column's scale."""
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


def head_linear(call: HeadCall) -> None:
    """Each head times its own rows of the dequantized weight, in float32."""
    x, variant = call.x, call.variant
    weight = codec.dequantize(call.weight, x.dtype) if isinstance(call.weight, Parts) else call.weight
    keys, values = weight.float().unflatten(0, (variant.heads, -1)).tensor_split([variant.key_rows], 1)
    call.out.copy_(torch.einsum("thi,hio->tho", x.float(), keys if call.role == "keys" else values.mT))


def plain_linear(call: PlainCall) -> None:
    call.out.copy_(F.linear(call.x.to(call.out.dtype), call.weight.to(call.out.dtype), call.bias))
