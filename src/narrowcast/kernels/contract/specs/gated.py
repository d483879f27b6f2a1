"""The gated activations that no matmul's epilogue applies."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import CanonicalCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import rounding_difference, sample_values
from narrowcast.kernels.contract.step_operands import GateKind


class GateVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]
    size: int = 2880  # of the result's rows
    kind: GateKind = "clamped"
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class GateCall(CanonicalCall):
    """Both tensors are contiguous."""

    op: ClassVar[str] = "gated"
    gate_up: Tensor  # [..., 2 * size]: in turns if clamped, else in halves
    kind: GateKind
    alpha: float
    limit: float
    out: Tensor

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.out),)

    @property
    def rows(self) -> int:
        return self.out.numel() // self.out.shape[-1]

    @property
    def variant(self) -> GateVariant:
        return GateVariant(self.op, self.formats, self.out.shape[-1], self.kind)

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


def _sample(variant: GateVariant, rows: int, device: torch.device) -> GateCall:
    x = sample_values(rows, 2 * variant.size, device, seed=0).to(device, PLAIN_DTYPES[variant.formats[0]])
    return GateCall(x, variant.kind, 1.702, 3.0, x.new_full((rows, variant.size), torch.nan))


SPEC = Spec(
    ops=(GateCall.op,),
    signature=(),
    typical=GateVariant,
    sample=_sample,
    shrunk=lambda variant: variant,
    difference=rounding_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(GateVariant(GateCall.op, ("bf16",)),),
)
