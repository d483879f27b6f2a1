"""A product's operands for each group of rows."""

from collections.abc import Iterator

from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.cpu.operands import Operands, matrix_operands
from narrowcast.kernels.cpu.plain import TYPE_CODES
from narrowcast.kernels.reference.groups import groups


def group_operands(
    x: Tensor, weight: Parts, offsets: Tensor | None, out: Tensor
) -> Iterator[tuple[int, Operands[int]]]:
    """Each expert that has rows, or without offsets the one matrix. Rows past the last group become zeros."""
    if offsets is None:
        yield 0, _operands(x, weight, out)
        return
    end = 0
    for expert, rows, matrix in groups(weight, offsets, len(x)):
        yield expert, _operands(x[rows], matrix, out[rows])
        end = rows.stop
    out[end:].zero_()


def _operands(x: Tensor, weight: Parts, out: Tensor) -> Operands[int]:
    types = {"x_type": TYPE_CODES[x.dtype], "out_type": TYPE_CODES[out.dtype]}
    return matrix_operands(weight)._replace(x=x.data_ptr(), out=out.data_ptr(), m=x.shape[0], **types)
