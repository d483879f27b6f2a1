"""The gradient for x of `grouped_linear`, and on a CPU of `linear` too."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import Reorder, Spec, format_name
from narrowcast.kernels.contract.samples import sample_values, sums_difference
from narrowcast.kernels.contract.specs.linear import LinearVariant, sample_offsets, sample_weight, shrunk, why_emulated


@dataclass(slots=True)
class InputGradientCall:
    """out = gradient @ weight, by groups of rows if there are offsets. Every tensor is contiguous."""

    op: ClassVar[str] = "grouped_input_gradient"
    gradient: Tensor  # [M, N]
    weight: Parts  # [E, N, K] with offsets, or else [N, K]
    offsets: Tensor | None
    out: Tensor  # [M, K]

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.gradient), self.weight.format.name

    @property
    def layout(self) -> str:
        return self.weight.layout

    @property
    def rows(self) -> int:
        return len(self.out)

    @property
    def variant(self) -> LinearVariant:
        *experts, n, k = self.weight.shape
        return LinearVariant(self.op, self.formats, k, n, experts=sum(experts))

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def reordered(self, reorder: Reorder) -> "InputGradientCall":
        return replace(self, weight=reorder(self.weight))


def _sample(variant: LinearVariant, rows: int, device: torch.device) -> InputGradientCall:
    gradient = sample_values(rows, variant.n, device, seed=0).to(device, PLAIN_DTYPES[variant.formats[0]])
    offsets = sample_offsets(variant.experts, rows, device) if variant.experts else None
    out = gradient.new_full((rows, variant.k), torch.nan)
    return InputGradientCall(gradient, sample_weight(variant, device), offsets, out)


SPEC = Spec(
    ops=(InputGradientCall.op,),
    signature=(),
    typical=partial(LinearVariant, experts=8),
    sample=_sample,
    shrunk=shrunk,
    difference=lambda call, expected: sums_difference(call.out, expected.out),
    why_emulated=why_emulated,
    covering=(LinearVariant(InputGradientCall.op, ("bf16", "nvfp4"), experts=8),),
)
