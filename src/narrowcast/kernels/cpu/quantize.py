"""The casts. A fused op's intermediate is made by torch, as in the reference; the kernels quantize it."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from narrowcast.formats import codec, scale_rules
from narrowcast.formats.catalog import Format, ceil_div
from narrowcast.formats.packing import split_blocks
from narrowcast.formats.parts import Parts
from narrowcast.formats.surgery import cut
from narrowcast.formats.windows import CPU_WINDOW
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.cast import QuantizeCall
from narrowcast.kernels.cpu import encode
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.hadamard import rotate, rotate_into
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.operands import NO_OPERANDS, VALUES_A_THREAD, Coding, matrix_operands
from narrowcast.kernels.cpu.plain import TYPE_CODES
from narrowcast.kernels.reference import casts as reference


def kernels_for(format: Format, rule: str | None, isa: InstructionSet) -> list[Function]:
    """The one that encodes, and the one that float32 scales need before it."""
    carry = scale_rules.mx_carry(rule, format.element) if format.scale_type == "e8m0" else 0
    encoder = encode.quantize(isa, Coding.of(format), encode.Rule(carry, rule == "mse"))
    if format.scale_type == "e8m0":
        return [encoder]
    return [encoder, encode.largest_magnitudes(isa, _width(format), format.has_global_scale)]


def kernels(call: QuantizeCall, isa: InstructionSet) -> list[Function]:
    return kernels_for(call.out.format, call.rule, isa) + ([rotate(isa, call.hadamard)] if call.hadamard else [])


def run(call: QuantizeCall, isa: InstructionSet, tile: Tile | None) -> None:
    if call.hadamard:
        x = rotate_into(call.x.new_empty(call.x.shape), call.x.contiguous(), call.hadamard, isa)
        call = replace(call, x=x, hadamard=0)
    reference.quantize(call, partial(quantize_into, isa=isa))


def quantize_into(out: Parts, x: Tensor, scale: Tensor | None, rule: str | None, isa: InstructionSet) -> None:
    """As `codec.quantize_into`, for an `out` whose codes and block scales are contiguous."""
    format = out.format
    if x.ndim == 2 and not x.is_contiguous() and len(x) > (step := max(128, CPU_WINDOW // x.shape[1] // 128 * 128)):
        if format.has_row_scale:
            out.tensors[-1].copy_(codec.dynamic_scale(x, format) if scale is None else scale)
        for top in range(0, len(x), step):  # the kernels read rows, and a copy of all of x could be large
            piece = cut(out, 0, top, min(top + step, len(x)))
            quantize_into(piece, x[top : top + step], piece.tensors[-1] if format.has_row_scale else None, rule, isa)
        return
    x = x.contiguous()
    encoder, *finder = kernels_for(format, rule, isa)
    if scale is not None:
        out.tensors[-1].copy_(scale)
    elif format.has_row_scale:
        out.tensors[-1].copy_(codec.dynamic_scale(_largest_magnitudes(x, format, finder), format))
    elif format.scale_type == "float32":
        largest = _largest_magnitudes(x, format, finder)
        if format.block_rows > 1:
            largest = split_blocks(largest.mT, format.block_rows).amax(-1).mT
        out.scales.copy_(scale_rules.fp8_scale(largest, format.element))
    matrix = out.as_matrix().map(Tensor.contiguous)  # what it copies are float32 scales, which are only read
    operands = matrix_operands(matrix)._replace(x=x.data_ptr(), x_type=TYPE_CODES[x.dtype])
    launch([encoder], operands, x.numel() // VALUES_A_THREAD)


def _width(format: Format) -> int:
    return encode.SEGMENT if format.has_row_scale else format.block_cols


def _largest_magnitudes(x: Tensor, format: Format, finder: list[Function]) -> Tensor:
    """Of each run of `_width` values in a row."""
    k = x.shape[-1]
    largest = x.new_empty((*x.shape[:-1], ceil_div(k, _width(format))), dtype=torch.float32)
    operands = NO_OPERANDS._replace(
        x=x.data_ptr(), x_type=TYPE_CODES[x.dtype], out=largest.data_ptr(), n=x.numel() // k, k=k
    )
    launch(finder, operands, x.numel() // VALUES_A_THREAD)
    return largest
