"""The second half of `route`, for a router that is not ours: rows for experts that are already chosen."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import RowsCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, sample_values
from narrowcast.kernels.contract.step_operands import Routing


class DealVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]
    size: int = 2048
    top_k: int = 8
    experts: int = 128
    is_mapped: bool = False
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class DealCall(RowsCall):
    """A choice of no expert gets a row too. It comes last, past every offset, and its expert is their count."""

    op: ClassVar[str] = "deal"
    x: Tensor  # [tokens, hidden]. Every tensor is plain and contiguous
    chosen: Tensor  # int32 [tokens, top_k]; negative for no expert
    expert_map: Tensor | None  # int32: each chosen expert's number on this device; negative if it is on another
    out: Routing  # its weights are the caller's

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.x),)

    @property
    def variant(self) -> DealVariant:
        sizes = self.x.shape[1], self.chosen.shape[1], len(self.out.offsets)
        return DealVariant(self.op, self.formats, *sizes, self.expert_map is not None)

    @property
    def results(self) -> list[Tensor]:
        return [self.out.rows, self.out.experts, self.out.offsets, self.out.slots]


def deal_call(x: Tensor, chosen: Tensor, weights: Tensor, experts: int, expert_map: Tensor | None = None) -> DealCall:
    """A call with room for its results."""
    out = Routing(
        x.new_empty((chosen.numel(), x.shape[1])),
        x.new_empty(chosen.numel(), dtype=torch.int64),
        x.new_empty(experts, dtype=torch.int32),
        torch.empty_like(chosen),
        weights,
    )
    return DealCall(x, chosen, expert_map, out)


def _sample(variant: DealVariant, rows: int, device: torch.device) -> DealCall:
    x = sample_values(rows, variant.size, device, seed=0).to(device, PLAIN_DTYPES[variant.formats[0]])
    everywhere = variant.experts * (2 if variant.is_mapped else 1)
    chosen = sample_values(rows, everywhere + 1, device, seed=1).argsort()[:, : variant.top_k] - 1
    expert_map = torch.arange(everywhere, dtype=torch.int32, device=device) - variant.experts
    chosen = chosen.to(device, torch.int32).contiguous()
    return deal_call(x, chosen, x.new_ones(chosen.shape), variant.experts, expert_map if variant.is_mapped else None)


SPEC = Spec(
    ops=(DealCall.op,),
    signature=(),
    typical=DealVariant,
    sample=_sample,
    shrunk=lambda variant: variant,
    difference=bytes_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(DealVariant(DealCall.op, ("bf16",), 640, 3, 24, is_mapped=True),),
)
