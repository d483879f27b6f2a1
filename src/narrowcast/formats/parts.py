"""What a quantized tensor is made of."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import FORMATS, Format
from narrowcast.formats.swizzle import swizzled_size

CANONICAL = "canonical"
SWIZZLED = "swizzled"  # canonical codes, with scales in the 128x4 order


class Parts(NamedTuple):
    """A quantized tensor as plain tensors, with blocks along the last dimension of `shape`."""

    format: Format
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    layout: str = CANONICAL

    @property
    def tensors(self) -> list[Tensor]:
        return [self.codes, self.scales] + ([] if self.global_scale is None else [self.global_scale])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def row_scales(self) -> Tensor | None:
        """The factor that is constant along each row, as a [..., rows, 1] view, if the format has one."""
        scale = self.global_scale if self.format.reach == "block" else self.scales
        return None if scale is None else spread_over_rows(scale, self.shape)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        global_scale = None if self.global_scale is None else function(self.global_scale)
        return Parts(self.format, self.shape, function(self.codes), function(self.scales), global_scale, self.layout)

    def with_row_scales(self, scale: Tensor) -> "Parts":
        return self._replace(global_scale=scale) if self.format.reach == "block" else self._replace(scales=scale)

    def expert(self, index: int) -> "Parts":
        """One matrix of a canonical stack, as a view."""
        scales = self.scales[index] if self.format.reach == "block" else self.scales
        matrix, row_scales = Parts(self.format, self.shape[1:], self.codes[index], scales), self.row_scales
        return matrix if row_scales is None else matrix.with_row_scales(row_scales[index])

    def as_matrix(self) -> "Parts":
        """The same values with all leading dimensions merged into rows."""
        if len(self.shape) == 2:
            return self
        format, scales, rows = self.format, self.scales, math.prod(self.shape[:-1])
        if format.block_rows > 1:  # each matrix may end in a partial block, so blocks cannot be merged
            scales = scales.repeat_interleave(format.block_rows, -2)[..., : self.shape[-2], :]
            format = FORMATS[f"fp8_{format.element.name}:1x{format.block_cols}"]
        if format.reach == "block":
            scales = scales.reshape(rows, scales.shape[-1])
        matrix = Parts(format, (rows, self.shape[-1]), self.codes.reshape(rows, self.codes.shape[-1]), scales)
        row_scales, given = self.row_scales, self.tensors[-1]
        if row_scales is None:
            return matrix
        return matrix.with_row_scales(given.view(()) if given.numel() == 1 else row_scales.reshape(rows, 1))


def empty_parts(format: Format, x: Tensor, static_scale: Tensor | None = None, swizzle: bool = False) -> Parts:
    """Room for `x` quantized, and for a copy of the static scale, so that its owner may change it afterwards."""
    shape = tuple(x.shape)
    codes = x.new_empty(format.codes_shape(shape), dtype=torch.uint8)
    scales_shape = format.scales_shape(shape)
    row_scales_shape = static_scale.shape if static_scale is not None else scales_shape if format.reach == "row" else ()
    row_scales = x.new_empty(row_scales_shape, dtype=torch.float32) if format.has_row_scale else None
    if format.reach != "block":
        assert row_scales is not None
        return Parts(format, shape, codes, row_scales)
    if swizzle:
        *batch, rows, cols = scales_shape
        scales_shape = (*batch, swizzled_size(rows, cols))
    scales = x.new_empty(scales_shape, dtype=format.stored_scale_dtype)
    return Parts(format, shape, codes, scales, row_scales, SWIZZLED if swizzle else CANONICAL)


def spread_over_rows(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """View one scale a tensor, an expert or a row as [..., rows, 1]."""
    return scale.reshape(aligned_shape(scale, len(shape))).expand(*shape[:-1], 1)


def aligned_shape(scale: Tensor, rank: int) -> tuple[int, ...]:
    """A scale's dimensions line up with the values' from the left: [E] is one an expert."""
    return (1,) * rank if scale.numel() == 1 else (*scale.shape, *(1,) * (rank - scale.ndim))


class Layout(NamedTuple):
    """An order in which a tensor's codes and scales can be stored. Parts and entries refer to it by name."""

    name: str
    holds: Callable[[Parts], bool]  # whether it keeps these canonical parts exactly; it may wait for the device
    pack: Callable[[Parts], Parts]  # from canonical parts that it holds, or from meta ones
    unpack: Callable[[Parts], Parts]  # back to the same bytes
