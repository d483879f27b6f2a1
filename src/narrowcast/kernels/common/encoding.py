"""A format as the compile-time constants that device code specialises on, and its parts as arguments."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_FORMATS, Format
from narrowcast.formats.parts import Parts
from narrowcast.targets import Target

_TRITON_FP8 = {
    ("ocp", "e4m3"): "fp8e4nv",
    ("ocp", "e5m2"): "fp8e5",
    ("fnuz", "e4m3fnuz"): "fp8e4b8",
    ("fnuz", "e5m2fnuz"): "fp8e5b16",
}


class Encoding(NamedTuple):
    """The defaults describe a plain tensor."""

    element: str = "plain"
    bits: int = 0
    mantissa_bits: int = 0
    bias: int = 0
    specials: str = "none"
    hardware_type: str = ""  # Triton's name for the element, where the chip has the type
    hardware_converts: bool = False
    block_scale: str = "none"
    block_rows: int = 1
    block_cols: int = 1
    has_row_scale: bool = False
    as_fnuz: str = ""  # for an OCP element on an FNUZ chip, Triton's name for its twin


class Matrix(NamedTuple):
    """A plain or quantized matrix, or a stack of them. A part that the format lacks is never read."""

    data: tl.tensor
    scales: tl.tensor
    row_scales: tl.tensor
    width: tl.tensor  # of a row of data, in its own elements
    blocks: tl.tensor  # scales in a row
    row_scale_stride: tl.tensor
    expert_scale_stride: tl.tensor


def encoding_of(format: Format, target: Target) -> Encoding:
    element = format.element
    hardware_type = _TRITON_FP8.get((target.fp8 or "", element.name), "")
    return Encoding(
        element.name,
        element.bits,
        element.mantissa_bits,
        element.bias,
        element.specials,
        hardware_type,
        bool(hardware_type) and target.has("cvt fp8"),
        format.scale_type if format.reach == "block" else "none",
        format.block_rows,
        format.block_cols,
        format.has_row_scale,
        _TRITON_FP8.get((target.fp8 or "", f"{element.name}fnuz"), ""),
    )


def convert_method(format: Format, target: Target) -> str:
    """The best way in encode.py that this chip has to round to the format's elements."""
    converts_fp8 = encoding_of(format, target).hardware_converts
    if not target.has("cuda"):
        return "triton" if converts_fp8 else ""
    if converts_fp8 or (format.element.bits < 8 and target.has("cvt fp4")):
        return "ptx"
    return "ramps" if format.element.bits == 4 and target.has("mma.sync") else ""


def triton_type(dtype: torch.dtype) -> str:
    return PLAIN_FORMATS[dtype]  # our names for the plain types are Triton's


def row_scale_args(operand: Parts) -> tuple[Tensor, int, int]:
    """The row scales, with their strides by row and by expert. Where the format has none, they are never read."""
    scales = operand.row_scales
    if scales is None:
        return operand.codes, 0, 0
    return scales, scales.stride(-2), scales.stride(0) if scales.ndim == 3 else 0


def operand_args(operand: Tensor | Parts) -> Matrix:
    if not isinstance(operand, Parts):
        return Matrix(operand, operand, operand, operand.shape[1], 0, 0, 0)
    codes, (row_scales, *strides) = operand.codes, row_scale_args(operand)
    scales, blocks = (operand.scales, operand.scales.shape[-1]) if operand.format.reach == "block" else (codes, 0)
    return Matrix(codes, scales, row_scales, codes.shape[-1], blocks, *strides)
