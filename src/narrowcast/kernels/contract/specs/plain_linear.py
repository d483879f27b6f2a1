"""A product with an unquantized weight, such as a router's or an output head's. Our kernels are for a few rows."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import RowsCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import rounding_difference, sample_values

_MOST_SAMPLED = 1024  # rows of a weight: any router's, whose GPU kernel is compiled for their number


class PlainVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of x, which the weight shares
    k: int = 2048
    n: int = 128
    has_bias: bool = False
    widens: bool = False  # to a float32 result
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class PlainCall(RowsCall):
    """out = x @ weight.T + bias. Every tensor is contiguous."""

    op: ClassVar[str] = "plain_linear"
    x: Tensor  # [M, K]
    weight: Tensor  # [N, K]
    bias: Tensor | None
    out: Tensor

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.x),)

    @property
    def variant(self) -> PlainVariant:
        return PlainVariant(
            self.op,
            self.formats,
            self.x.shape[1],
            len(self.weight),
            self.bias is not None,
            self.out.dtype != self.x.dtype,
        )

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


def _sample(variant: PlainVariant, rows: int, device: torch.device) -> PlainCall:
    shapes = ((rows, variant.k), (variant.n, variant.k), (1, variant.n))
    dtype = PLAIN_DTYPES[variant.formats[0]]
    x, weight, bias = (sample_values(*shape, device, seed).to(device, dtype) for seed, shape in enumerate(shapes))
    out = x.new_full((rows, variant.n), torch.nan, dtype=torch.float32 if variant.widens else dtype)
    return PlainCall(x, weight, bias[0] if variant.has_bias else None, out)


SPEC = Spec(
    ops=(PlainCall.op,),
    signature=(),
    typical=PlainVariant,
    sample=_sample,
    shrunk=lambda variant: variant._replace(n=min(variant.n, _MOST_SAMPLED)),
    difference=rounding_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(PlainVariant(PlainCall.op, ("bf16",), 640, 24, has_bias=True),),
)
