"""The gradients of silu(gate) * up * share, which training takes between the experts' two matmuls."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import RowsCall, Spec, format_name
from narrowcast.kernels.contract.samples import rounding_difference, sample_values
from narrowcast.kernels.contract.specs.gated import GateVariant


@dataclass(slots=True)
class GateGradientCall(RowsCall):
    """In float32, rounded once. Every tensor is contiguous."""

    op: ClassVar[str] = "gate_gradient"
    x: Tensor  # [M, 2 * size]: gate and up, in halves
    shares: Tensor  # [M], in float32
    gradient: Tensor  # [M, size], in x's type
    for_x: Tensor
    for_shares: Tensor

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.x),)

    @property
    def variant(self) -> GateVariant:
        return GateVariant(self.op, self.formats, self.gradient.shape[1], "silu")

    @property
    def results(self) -> list[Tensor]:
        return [self.for_x, self.for_shares]


def _sample(variant: GateVariant, rows: int, device: torch.device) -> GateGradientCall:
    x, gradient = (
        sample_values(rows, width, device, seed).to(device, PLAIN_DTYPES[variant.formats[0]])
        for seed, width in enumerate((2 * variant.size, variant.size))
    )
    shares = torch.linspace(1, 0.1, rows, dtype=torch.float32, device="cpu").to(device)
    return GateGradientCall(x, shares, gradient, *(torch.full_like(each, torch.nan) for each in (x, shares)))


SPEC = Spec(
    ops=(GateGradientCall.op,),
    signature=(),
    typical=GateVariant,
    sample=_sample,
    shrunk=lambda variant: variant,
    difference=rounding_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(GateVariant(GateGradientCall.op, ("bf16",), 768, "silu"),),
)
