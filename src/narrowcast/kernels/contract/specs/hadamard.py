"""The block Hadamard transform by itself. A cast can apply it too."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import RowsCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, sample_values

MAX_KERNEL_SIZE = 8192  # a block in float32 fits any GPU's shared memory


class HadamardVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]
    size: int = 64
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class HadamardCall(RowsCall):
    op: ClassVar[str] = "hadamard"
    x: Tensor  # [blocks, size], contiguous and on a 16-byte boundary
    out: Tensor

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.x),)

    @property
    def variant(self) -> HadamardVariant:
        return HadamardVariant(self.op, self.formats, self.x.shape[1])

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


def has_kernels(variant: HadamardVariant) -> bool:
    return variant.size <= MAX_KERNEL_SIZE


def _sample(variant: HadamardVariant, rows: int, device: torch.device) -> HadamardCall:
    x = sample_values(rows, variant.size, device, seed=0).to(device, PLAIN_DTYPES[variant.formats[0]])
    return HadamardCall(x, torch.full_like(x, torch.nan))


SPEC = Spec(
    ops=(HadamardCall.op,),
    signature=(),
    typical=HadamardVariant,
    sample=_sample,
    shrunk=lambda variant: variant,
    difference=bytes_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(HadamardVariant(HadamardCall.op, ("bf16",), 512),),
)
