"""A product's operands for each group of rows."""

from collections.abc import Iterator

from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.cpu.operands import Operands, check_sizes, matrix_operands
from narrowcast.kernels.cpu.plain import TYPE_CODES
from narrowcast.kernels.reference.experts import rows_of_groups


def group_operands(
    x: Tensor, weight: Parts, offsets: Tensor | None, out: Tensor
) -> Iterator[tuple[int, Operands[int]]]:
    """Each expert that has rows, or without offsets the one matrix. Rows past the last group become zeros."""
    types = {"x_type": TYPE_CODES[x.dtype] if x.is_floating_point() else 0, "out_type": TYPE_CODES[out.dtype]}
    matrix = matrix_operands(weight if offsets is None else weight.expert(0))
    first = matrix._replace(x=x.data_ptr(), out=out.data_ptr(), m=x.shape[0], **types)
    if offsets is None:
        yield 0, first
        return
    # Views of each expert would take as long as a small expert's product, so addresses are stepped instead.
    check_sizes(weight)
    block_scales = weight.scales if weight.format.reach == "block" else None
    x_step, out_step = x.shape[1] * x.itemsize, out.shape[1] * out.itemsize
    codes_step, scales_step, row_scales_step = map(_expert_step, (weight.codes, block_scales, weight.row_scales))
    end = 0
    for expert, start, end in rows_of_groups(offsets, x.shape[0]):
        operands = first._replace(
            x=first.x + start * x_step,
            out=first.out + start * out_step,
            codes=first.codes + expert * codes_step,
            scales=first.scales + expert * scales_step,
            row_scales=first.row_scales + expert * row_scales_step,
            m=end - start,
        )
        yield expert, operands
    if end < out.shape[0]:
        out[end:].zero_()


def _expert_step(part: Tensor | None) -> int:
    return 0 if part is None else part.stride(0) * part.itemsize
