"""The casts to and from a format, and the moves and rotations that go with them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.hadamard import rotated
from narrowcast.formats.layouts import to_canonical
from narrowcast.formats.parts import CANONICAL, Parts, empty_parts
from narrowcast.formats.swizzle import swizzle_scales
from narrowcast.kernels.contract.specs.cast import QuantizeCall
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.kernels.contract.specs.hadamard import HadamardCall
from narrowcast.kernels.contract.specs.unpack import UnpackCall

Quantizer = Callable[[Parts, Tensor, Tensor | None, str | None], None]


def quantize(call: QuantizeCall, quantize_into: Quantizer = codec.quantize_into) -> None:
    """Make a fused op's intermediate as eager PyTorch does, then quantize it."""
    values = intermediate(call)
    _fill(call.out, values, call, quantize_into)
    if call.out_transposed is not None:
        _fill(call.out_transposed, values.mT, call, quantize_into)


def intermediate(call: QuantizeCall) -> Tensor:
    x = call.x
    if call.prologue is not None:
        return call.prologue.applied(x)
    if call.hadamard:
        return rotated(x, call.hadamard)
    if call.weight is None:
        return x if call.other is None else F.silu(x).mul_(call.other)
    if call.other is not None and call.summed is not None:
        x = torch.add(x, call.other, out=call.summed.view(x.shape))
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + call.eps)
    return call.weight * normed.to(x.dtype) if call.rounds_first else (normed * call.weight).to(x.dtype)


def _fill(out: Parts, x: Tensor, call: QuantizeCall, quantize_into: Quantizer) -> None:
    if out.layout == CANONICAL:
        quantize_into(out, x, call.scale, call.rule)
        return
    canonical = out._replace(scales=empty_parts(out.format, x).scales, layout=CANONICAL)
    quantize_into(canonical, x, call.scale, call.rule)
    out.scales.copy_(swizzle_scales(canonical.scales))


def dequantize(call: DequantizeCall) -> None:
    codec.dequantize_into(call.out, call.source)


def unpack(call: UnpackCall) -> None:
    call.out = to_canonical(call.source)


def hadamard(call: HadamardCall) -> None:
    call.out.copy_(rotated(call.x, call.x.shape[1]))
