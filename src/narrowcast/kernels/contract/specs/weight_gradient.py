"""The gradient for the weights of `grouped_linear`, from narrow operands."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import CanonicalCall, Spec
from narrowcast.kernels.contract.samples import quantized, sample_values, sums_difference
from narrowcast.kernels.contract.specs.linear import LinearVariant, why_emulated

OP = "grouped_weight_gradient"
GROUP_MULTIPLE = 128  # of tokens: whole blocks of any format, and whole steps of any kernel


@dataclass(slots=True)
class WeightGradientCall(CanonicalCall):
    """out[expert] = gradient @ x.T over that expert's tokens, which are columns here. Every tensor is contiguous.

    M is a multiple of GROUP_MULTIPLE, and each offset is rounded down to one.
    """

    op: ClassVar[str] = OP
    gradient: Parts  # [N, M]
    x: Parts  # [K, M], with scales that reach as far as the gradient's
    offsets: Tensor
    out: Tensor  # [E, N, K]

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return self.x.format.name, self.gradient.format.name

    @property
    def rows(self) -> int:
        return self.x.shape[1]

    @property
    def variant(self) -> LinearVariant:
        experts, n, k = self.out.shape
        return LinearVariant(OP, self.formats, k, n, self.out.dtype, experts=experts)

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


def _sample(variant: LinearVariant, rows: int, device: torch.device) -> WeightGradientCall:
    """Every other group is empty, and some tokens are in none."""
    size = ceil_div(rows, GROUP_MULTIPLE) * GROUP_MULTIPLE
    ends = [(at // 2 + 1) * size for at in range(variant.experts)]
    x, gradient = (
        quantized(name, sample_values(height, ends[-1] + GROUP_MULTIPLE, device, seed), device)
        for seed, (name, height) in enumerate(zip(variant.formats, (variant.k, variant.n), strict=True))
    )
    shape, dtype = (variant.experts, variant.n, variant.k), variant.out_dtype or torch.bfloat16
    offsets = torch.tensor(ends, dtype=torch.int32, device="cpu").to(device)
    return WeightGradientCall(gradient, x, offsets, torch.full(shape, torch.nan, dtype=dtype, device=device))


def _shrunk(variant: LinearVariant) -> LinearVariant:
    n, k = (min(size, 256 + size % 64) for size in (variant.n, variant.k))
    return variant._replace(n=n, k=k, experts=3)


_variant = partial(LinearVariant, OP, experts=8)

SPEC = Spec(
    ops=(OP,),
    signature=(),
    typical=partial(LinearVariant, experts=8),
    sample=_sample,
    shrunk=_shrunk,
    difference=lambda call, expected: sums_difference(call.out, expected.out),
    why_emulated=why_emulated,
    covering=(
        _variant(("fp8_e4m3:tensor", "fp8_e5m2:tensor")),
        _variant(("fp8_e4m3:row", "fp8_e4m3:row"), k=4100, out_dtype=torch.float32),
        _variant(("fp8_e4m3:1x128", "fp8_e4m3:1x128")),
        _variant(("fp8_e4m3fnuz:row", "fp8_e4m3fnuz:row")),
        _variant(("fp8_e4m3fnuz:tensor", "fp8_e5m2fnuz:tensor")),
        _variant(("mxfp8", "mxfp8")),
        _variant(("nvfp4", "nvfp4")),
    ),
)
