"""A canonical copy of a weight that is stored in one kernel's layout, for a kernel that does not read it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import Reorder, Spec
from narrowcast.kernels.contract.samples import bytes_difference
from narrowcast.kernels.contract.specs.dequantize import RowsVariant, sample_source, shrunk


@dataclass(slots=True)
class UnpackCall:
    """A faster way to `LAYOUTS[source.layout].unpack(source)`."""

    op: ClassVar[str] = "unpack"
    source: Parts
    out: Parts  # its codes and block scales are to be filled; a global scale is the source's

    @property
    def device(self) -> torch.device:
        return self.source.codes.device

    @property
    def formats(self) -> tuple[str, ...]:
        return (self.source.format.name,)

    @property
    def layout(self) -> str:
        return self.source.layout

    @property
    def rows(self) -> int:
        return self.source.shape[-2]

    @property
    def variant(self) -> RowsVariant:
        return RowsVariant(self.op, self.formats, self.source.shape[-1])

    @property
    def results(self) -> list[Tensor]:
        return [self.out.codes, self.out.scales]

    def reordered(self, reorder: Reorder) -> "UnpackCall":
        return replace(self, source=reorder(self.source))


def unpack_call(source: Parts) -> UnpackCall:
    """A call with room for its result."""
    format, shape = source.format, source.shape
    codes = source.codes.new_empty(format.codes_shape(shape), dtype=torch.uint8)
    scales = source.scales
    if format.reach == "block":
        scales = codes.new_empty(format.scales_shape(shape), dtype=format.stored_scale_dtype)
    global_scale = source.global_scale if format.has_global_scale else None
    return UnpackCall(source, Parts(format, shape, codes, scales, global_scale))


SPEC = Spec(
    ops=(UnpackCall.op,),
    signature=(),
    typical=RowsVariant,
    sample=lambda variant, rows, device: unpack_call(sample_source(variant, rows, device)),
    shrunk=shrunk,
    difference=bytes_difference,
    why_emulated=lambda formats, target: "it only moves bits",
    covering=tuple(RowsVariant(UnpackCall.op, (name,)) for name in ("nvfp4", "mxfp4", "mxfp8")),
)
