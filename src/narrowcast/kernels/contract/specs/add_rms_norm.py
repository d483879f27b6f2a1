"""What lies between a layer's matmuls: the experts' weighted sum, the residual add and the RMS norm."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import CanonicalCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import rounding_difference, sample_values
from narrowcast.kernels.contract.step_operands import Norm, NormStyle, sample_norm


class NormVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]
    size: int = 4096
    norm: NormStyle | None = "llama"
    has_residual: bool = True
    first: NormStyle | None = None
    top_k: int = 0
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class NormCall(CanonicalCall):
    """summed = residual + first(x), and normed = norm(summed). Each step is optional; every tensor is contiguous.

    With `slots`, x holds the experts' rows, and a token's input is its rows' weighted sum.
    """

    op: ClassVar[str] = "add_rms_norm"
    x: Tensor
    summed: Tensor | None  # None: it would equal x
    normed: Tensor | None = None
    residual: Tensor | None = None
    norm: Norm | None = None
    first: Norm | None = None
    slots: Tensor | None = None  # int32 [tokens, top_k]
    weights: Tensor | None = None  # like slots

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.x),)

    @property
    def rows(self) -> int:
        return self.x.numel() // self.x.shape[-1] if self.slots is None else len(self.slots)

    @property
    def variant(self) -> NormVariant:
        steps = (self.norm and self.norm.style, self.residual is not None, self.first and self.first.style)
        top_k = 0 if self.slots is None else self.slots.shape[1]
        return NormVariant(self.op, self.formats, self.x.shape[-1], *steps, top_k)

    @property
    def results(self) -> list[Tensor]:
        return [each for each in (self.summed, self.normed) if each is not None]


def _sample(variant: NormVariant, rows: int, device: torch.device) -> NormCall:
    dtype, size, top_k = PLAIN_DTYPES[variant.formats[0]], variant.size, variant.top_k
    x = sample_values(rows * max(top_k, 1), size, device, seed=0).to(device, dtype)
    summed, normed = (x.new_full((rows, size), torch.nan) for _ in range(2))
    call = NormCall(
        x,
        summed if variant.has_residual or variant.first or top_k else None,
        normed if variant.norm else None,
        sample_values(rows, size, device, seed=1).to(device, dtype) if variant.has_residual else None,
        sample_norm(variant.norm, size, dtype, device, seed=2),
        sample_norm(variant.first, size, dtype, device, seed=3),
    )
    if top_k:
        call.slots = torch.arange(len(x), dtype=torch.int32).view(top_k, rows).T.contiguous().to(device)
        call.weights = sample_values(rows, top_k, device, seed=4).softmax(1).to(device, dtype)
    return call


SPEC = Spec(
    ops=(NormCall.op,),
    signature=(),
    typical=NormVariant,
    sample=_sample,
    shrunk=lambda variant: variant,
    difference=rounding_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(
        NormVariant(NormCall.op, ("bf16",), 640, first="gemma", top_k=2),
        NormVariant(NormCall.op, ("fp32",), 640),
    ),
)
