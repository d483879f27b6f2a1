"""Each head times its own rows of one weight, as latent attention needs before and after it reads the cache."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.kernels.contract.calls import Reorder, Spec, describe, format_name
from narrowcast.kernels.contract.samples import sample_operand, sample_values, sums_difference

_MOST_SAMPLED = 3  # heads


class HeadVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of x and the weight
    role: str = "keys"  # or "values"
    layout: str = CANONICAL
    heads: int = 16
    key_rows: int = 128
    value_rows: int = 128
    rank: int = 512

    def __str__(self) -> str:
        return f"{describe(self)} for {self.role}, {self.layout}"


@dataclass(slots=True)
class HeadCall:
    """The weight has each head's rows for keys, and then its rows for values.

    For "keys", out[t, h] = x[t, h] @ those rows. For "values", out[t, h] = those rows @ x[t, h]. The weight is rounded
    to x's type. A GPU reads it while earlier kernels run, so none of ours may just have written it.
    """

    op: ClassVar[str] = "head_linear"
    x: Tensor  # [tokens, heads, key rows or rank], with a last stride of 1
    weight: Tensor | Parts  # [heads * (key rows + value rows), rank], contiguous
    out: Tensor  # [tokens, heads, rank or value rows], contiguous
    role: str

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.weight)

    @property
    def layout(self) -> str:
        return self.weight.layout if isinstance(self.weight, Parts) else CANONICAL

    @property
    def rows(self) -> int:
        return len(self.x)

    @property
    def variant(self) -> HeadVariant:
        heads, (rows, rank) = self.x.shape[1], self.weight.shape
        key_rows = self.x.shape[2] if self.role == "keys" else rows // heads - self.out.shape[2]
        return HeadVariant(
            self.op, self.formats, self.role, self.layout, heads, key_rows, rows // heads - key_rows, rank
        )

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def reordered(self, reorder: Reorder) -> "HeadCall":
        return replace(self, weight=reorder(self.weight)) if isinstance(self.weight, Parts) else self


def _sample(variant: HeadVariant, rows: int, device: torch.device) -> HeadCall:
    _, (plain, format), role, _, heads, key_rows, value_rows, rank = variant
    inputs, outputs = (key_rows, rank) if role == "keys" else (rank, value_rows)
    x = sample_values(rows * heads, inputs, device, seed=0).to(device, PLAIN_DTYPES[plain]).view(rows, heads, inputs)
    weight = sample_operand(format, heads * (key_rows + value_rows), rank, device, seed=1)
    return HeadCall(x, weight, x.new_full((rows, heads, outputs), torch.nan), role)


SPEC = Spec(
    ops=(HeadCall.op,),
    signature=(),
    typical=HeadVariant,
    sample=_sample,
    shrunk=lambda variant: variant._replace(heads=min(variant.heads, _MOST_SAMPLED)),
    difference=lambda call, expected: sums_difference(call.out, expected.out),
    why_emulated=lambda formats, target: "it never rounds the heads to a narrower type",
    covering=(
        HeadVariant(HeadCall.op, ("bf16", "nvfp4"), "keys", FRAGMENTS),
        HeadVariant(HeadCall.op, ("bf16", "mxfp4"), "values", FP8_FRAGMENTS),
        HeadVariant(HeadCall.op, ("bf16", "fp8_e4m3:128x128"), "values"),
    ),
)
