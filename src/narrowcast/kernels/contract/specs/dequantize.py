"""`QTensor.dequantize`."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES, PLAIN_FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import Operand, Reorder, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, quantized, sample_values
from narrowcast.kernels.contract.specs.cast import why_emulated


class RowsVariant(NamedTuple):
    """Of an op that only its formats and the length of its rows specialise."""

    op: str
    formats: tuple[str, ...]
    k: int = 4096
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class DequantizeCall:
    op: ClassVar[str] = "dequantize"
    source: Parts
    out: Tensor

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return self.source.format.name, format_name(self.out)

    @property
    def layout(self) -> str:
        return self.source.layout

    @property
    def rows(self) -> int:
        return self.out.numel() // self.out.shape[-1]

    @property
    def variant(self) -> RowsVariant:
        return RowsVariant(self.op, self.formats, self.out.shape[-1])

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def reordered(self, reorder: Reorder) -> "DequantizeCall":
        return replace(self, source=reorder(self.source))


def sample_source(variant: RowsVariant, rows: int, device: torch.device) -> Parts:
    return quantized(variant.formats[0], sample_values(rows, variant.k, device, seed=0), device)


def shrunk(variant: RowsVariant) -> RowsVariant:
    return variant._replace(k=min(variant.k, 2048 + variant.k % 2048))


def _sample(variant: RowsVariant, rows: int, device: torch.device) -> DequantizeCall:
    out = torch.empty(rows, variant.k, dtype=PLAIN_DTYPES[variant.formats[1]], device=device)
    return DequantizeCall(sample_source(variant, rows, device), out)


SPEC = Spec(
    ops=("dequantize",),
    signature=(Operand("narrow"), Operand("plain", "bf16")),
    typical=RowsVariant,
    sample=_sample,
    shrunk=shrunk,
    difference=bytes_difference,
    why_emulated=why_emulated,
    usual=lambda format, dtype: [RowsVariant("dequantize", (format, PLAIN_FORMATS[dtype]))],
    narrow_work="convert",
    covering=(
        RowsVariant("dequantize", ("nvfp4", "bf16")),
        RowsVariant("dequantize", ("mxfp8", "fp32")),
        RowsVariant("dequantize", ("fp8_e5m2fnuz:row", "fp16")),
    ),
)
