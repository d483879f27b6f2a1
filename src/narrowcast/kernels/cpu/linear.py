"""`linear` and `grouped_linear`: choose the kernel by the rows of x, for each group."""

from collections.abc import Iterator

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.cpu import dequantize, few_rows, many_rows, quantize
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.entries import FEW_ROWS, MANY_ROWS, ONE_ROW
from narrowcast.kernels.cpu.groups import group_operands
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.operands import EPILOGUE_CODES, Coding, Operands
from narrowcast.kernels.cpu.plain import TYPE_CODES
from narrowcast.kernels.cpu.streams import has_wide_stream, streams_pairs

_PRODUCTS_A_THREAD = 1 << 17  # about four microseconds, or twice what waking a thread costs


def _for_many_rows(coding: Coding, isa: InstructionSet) -> list[Function]:
    as_pairs = _widens_to_pairs(coding, isa)
    return [many_rows.stage_x(isa, as_pairs, False), many_rows.many_rows(isa, coding, as_pairs)]


def _widens_to_pairs(coding: Coding, isa: InstructionSet) -> bool:
    """A code times a one-byte scale is a bf16 value, and a row's scale can wait for the sum."""
    return isa.multiplies_bf16 and coding.scale_type != "float32"


def _streams_wide(k: int, coding: Coding, isa: InstructionSet) -> bool:
    """It is a tenth faster on Zen 4, unless much of a row's last step is padding."""
    return has_wide_stream(coding.element, isa) and (k % 256 == 0 or k > 2048)


def kernels(call: LinearCall, isa: InstructionSet) -> Iterator[Function]:
    coding = Coding.of(call.weight.format)
    yield few_rows.few_rows(isa, coding, False)
    if _streams_wide(call.weight.shape[-1], coding, isa):
        yield few_rows.few_rows(isa, coding, True)
    if not call.batch_invariant:
        yield from _for_many_rows(coding, isa)
    if isinstance(call.x, Parts):
        yield dequantize.kernel_for(call.x.format, isa)
    if isinstance(call.out, Parts):
        yield from quantize.kernels_for(call.out.format, None, isa)


def run(call: LinearCall, isa: InstructionSet, tile: Tile | None) -> None:
    x, out, bias = call.x, call.out, call.bias
    if isinstance(x, Parts):
        x = dequantize.dequantize_into(x.codes.new_empty(x.shape, dtype=torch.float32), x, isa)
    if not isinstance(out, Tensor):
        out = x.new_empty(out.shape, dtype=call.rounds_to)
    coding, epilogue = Coding.of(call.weight.format), EPILOGUE_CODES[call.epilogue]
    for expert, operands in group_operands(x, call.weight, call.offsets, out):
        if bias is not None:
            address = bias.data_ptr() + expert * operands.n * bias.element_size()
            operands = operands._replace(bias=address, bias_type=TYPE_CODES[bias.dtype])
        chosen = ONE_ROW if call.batch_invariant else tile or _choose_tile(operands.m, coding, isa)
        if chosen == MANY_ROWS:
            launch_passes(
                _for_many_rows(coding, isa), operands._replace(epilogue=epilogue), x, out, _widens_to_pairs(coding, isa)
            )
        else:
            launch_few_rows(operands._replace(epilogue=epilogue), coding, isa, chosen)
    if isinstance(call.out, Parts):
        quantize.quantize_into(call.out, out, call.out_scale, None, isa)


def _choose_tile(rows: int, coding: Coding, isa: InstructionSet) -> Tile:
    """Widening a slab costs several rows' products, and rows are padded to whole vectors. Measured on Zen 4."""
    if isa.has_pair_products and streams_pairs(coding.element):
        fills_a_vector = coding.element.bits == 4 and 12 < rows <= isa.lanes
        return MANY_ROWS if (rows > 24 or fills_a_vector) and _widens_to_pairs(coding, isa) else FEW_ROWS
    return FEW_ROWS if rows <= (12 if isa.has_avx512 and not isa.has_tiles else 8) else MANY_ROWS


def most_threads(operands: Operands[int]) -> int:
    return operands.m * operands.n * operands.k // _PRODUCTS_A_THREAD


def launch_few_rows(operands: Operands[int], coding: Coding, isa: InstructionSet, tile: Tile) -> None:
    most_rows, scratch = min(tile.m, few_rows.most_rows(isa)), few_rows.scratch_bytes(operands.m, operands.k)
    is_wide = min(most_rows, operands.m) == 1 and _streams_wide(operands.k, coding, isa)
    operands = operands._replace(most_rows=1 if is_wide else most_rows, scratch_bytes=scratch)
    launch([few_rows.few_rows(isa, coding, is_wide)], operands, most_threads(operands))


def launch_passes(kernels: list[Function], operands: Operands[int], x: Tensor, out: Tensor, as_pairs: bool) -> None:
    """The kernels for many rows, on so many at a time that their transposed copy stays in the cache."""
    depth, width = x.shape[1], out.shape[1]
    for top in range(0, operands.m, many_rows.PASS_ROWS):
        rows = min(operands.m - top, many_rows.PASS_ROWS)
        one_pass = operands._replace(
            x=operands.x + top * depth * x.element_size(),
            out=operands.out + top * width * out.element_size(),
            m=rows,
            shared_bytes=many_rows.staged_bytes(rows, depth, as_pairs),
            scratch_bytes=many_rows.scratch_bytes(depth),
        )
        launch(kernels, one_pass, most_threads(one_pass))
