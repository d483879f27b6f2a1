"""`linear` and `grouped_linear` of two operands that were recast to INT8."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import Spec
from narrowcast.kernels.contract.samples import sample_values, sums_difference
from narrowcast.kernels.contract.specs import linear
from narrowcast.kernels.contract.specs.linear import LinearCall, LinearVariant
from narrowcast.kernels.contract.specs.recast import INT8

OP = "int8_linear"
MAX_K = 1 << 16  # sums of products of 255 and 127 fit 32 bits


@dataclass(slots=True)
class Int8Call(LinearCall):
    """`out` is plain."""

    @property
    def op(self) -> str:
        return OP


def _operand(shape: tuple[int, ...], device: torch.device, seed: int) -> Parts:
    values = sample_values(torch.Size(shape[:-1]).numel(), shape[-1], device, seed).view(shape)
    codes, scales = (values * 16).clamp(-127, 127), (values[..., :1].abs() + 0.5) / (16 * shape[-1] ** 0.25)
    return Parts(INT8, shape, codes.to(device, torch.int8), scales.to(device))


def _sample(variant: LinearVariant, rows: int, device: torch.device) -> Int8Call:
    experts = (variant.experts,) if variant.experts else ()
    x, weight = _operand((rows, variant.k), device, seed=0), _operand((*experts, variant.n, variant.k), device, seed=1)
    offsets = linear.sample_offsets(variant.experts, rows, device) if experts else None
    dtype, cols = variant.out_dtype or torch.bfloat16, variant.n // 2 if variant.epilogue == "silu_mul" else variant.n
    out = torch.full((rows, cols), torch.nan, dtype=dtype, device=device)
    call = Int8Call(x, weight, None, out, offsets, variant.epilogue)
    bias = sample_values(variant.experts or 1, variant.n, device, seed=2).view(weight.shape[:-1])
    return replace(call, bias=bias.to(device, variant.bias_dtype or dtype)) if variant.has_bias else call


_variant = partial(LinearVariant, OP, (INT8.name, INT8.name))

SPEC = Spec(
    ops=(OP,),
    signature=(),
    typical=lambda op, formats: _variant(has_bias=False),
    sample=_sample,
    shrunk=linear.shrunk,
    difference=lambda call, expected: sums_difference(call.out, expected.out),
    why_emulated=lambda formats, target: f"we use no INT8 matrix instruction on {target.name}",
    covering=(_variant(), _variant(experts=8, epilogue="silu_mul")),
)
