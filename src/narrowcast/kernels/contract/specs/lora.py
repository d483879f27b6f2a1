"""LoRA adapters of layers that share their input, added to those layers' outputs."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import RowsCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import rounding_difference, sample_values

OP = "lora"
MOST_LAYERS = 3
MOST_RANK = 256


class LoraVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the layers' input and outputs, and of the factors
    k: int = 4096
    widths: tuple[int, ...] = (4096, 1024, 1024)
    rank: int = 16
    is_gated: bool = False
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


class AdaptedLayer(NamedTuple):
    y: Tensor  # [M, N], the layer's own output, with adjacent columns
    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scaling: float


@dataclass(slots=True)
class LoraCall(RowsCall):
    """out = each y + (x @ a.T @ b.T) * scaling side by side, or if gated silu(the first) * the second.

    The layers have one rank. All but y are contiguous, and start on a 16-byte boundary.
    """

    op: ClassVar[str] = OP
    x: Tensor  # [M, K]
    layers: list[AdaptedLayer]
    is_gated: bool
    out: Tensor

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.layers[0].a)

    @property
    def variant(self) -> LoraVariant:
        (rank, k), widths = self.layers[0].a.shape, tuple(len(each.b) for each in self.layers)
        return LoraVariant(OP, self.formats, k, widths, rank, self.is_gated)

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


def _sample(variant: LoraVariant, rows: int, device: torch.device) -> LoraCall:
    def drawn(format: str, height: int, width: int, seed: int, size: float = 1) -> Tensor:
        return (sample_values(height, width, device, seed) * size).to(device, PLAIN_DTYPES[format])

    (plain, factors), k, rank = variant.formats, variant.k, variant.rank
    ys = drawn(plain, rows, sum(variant.widths), 0).split(list(variant.widths), 1)
    layers = [
        AdaptedLayer(y, drawn(factors, rank, k, at, k**-0.5), drawn(factors, y.shape[1], rank, at, 1 / rank), 0.5 * at)
        for at, y in enumerate(ys, 2)
    ]
    out = ys[0].new_full((rows, variant.widths[0] if variant.is_gated else sum(variant.widths)), torch.nan)
    return LoraCall(drawn(plain, rows, k, 1), layers, variant.is_gated, out)


SPEC = Spec(
    ops=(OP,),
    signature=(),
    typical=LoraVariant,
    sample=_sample,
    shrunk=lambda variant: variant,
    difference=rounding_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(LoraVariant(OP, ("bf16", "fp32")), LoraVariant(OP, ("fp16", "fp16"), 2200, (300, 300), 12, True)),
)
