"""`add_rms_norm`: a row at a time, in float32, rounded wherever the twin rounds."""

import struct
from typing import Any, NamedTuple

from torch import Tensor

from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.add_rms_norm import NormCall
from narrowcast.kernels.contract.step_operands import Norm
from narrowcast.kernels.cpu.codegen.function import Function, routine
from narrowcast.kernels.cpu.codegen.values import F32, I32, Value
from narrowcast.kernels.cpu.codegen.vectors import sum_of
from narrowcast.kernels.cpu.instruction_sets import InstructionSet
from narrowcast.kernels.cpu.launch import launch
from narrowcast.kernels.cpu.operands import VALUES_A_THREAD, read_words, scratch_of, share
from narrowcast.kernels.cpu.plain import TYPE_CODES, read_row, rounded, size_of, write_row

_STYLE_CODES = {"llama": 0, "gpt_oss": 1, "gemma": 2}


class _Operands(NamedTuple):
    x: Any
    summed: Any
    normed: Any
    residual: Any
    norm: Any
    first: Any
    slots: Any
    weights: Any
    workspace: Any
    threads: Any
    shared_bytes: Any
    scratch_bytes: Any  # two rows of float32
    rows: Any
    size: Any
    type: Any
    residual_type: Any
    norm_settings: Any
    first_settings: Any
    top_k: Any
    weights_type: Any


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def type_code(tensor: Tensor | None) -> int:
    return 0 if tensor is None else TYPE_CODES[tensor.dtype]


def float_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def as_float(bits: Value) -> Value:
    return bits.to(I32).view(F32)


def norm_operands(norm: Norm | None) -> tuple[Tensor | None, int]:
    """Its weight, and one word that holds its epsilon, its style and the weight's type."""
    if norm is None:
        return None, 0
    return norm.weight.contiguous(), float_bits(norm.eps) | _STYLE_CODES[norm.style] << 32 | type_code(
        norm.weight
    ) << 40


@routine
def norm_row(f: Function) -> None:
    """In place, on float32 values followed by zeros, and rounded to `type`. Nothing if the weight's address is 0."""
    row, spare, size, type, weight, settings = f.parameters(6)
    vector, style = F32[f.isa.lanes], settings >> 32 & 0xFF
    with f.when(weight.differs(0)):
        squares = f.variable(f.constant(vector, 0))
        for at in f.range(0, size * 4, vector.nbytes):
            values = (row + at).load(vector)
            squares.value = values.fma(values, squares.value)
        root = f.intrinsic("sqrt", F32, sum_of(squares.value) / size.to(F32) + as_float(settings))
        factor = root.like(1) / root
        offset = style.equals(_STYLE_CODES["gemma"]).to(I32).to(F32)
        f.call(read_row(f.isa), spare, weight, settings >> 40, size, size)
        for at in f.range(0, size * 4, vector.nbytes):
            normed = (row + at).load(vector) * factor
            normed = style.equals(_STYLE_CODES["llama"]).choose(rounded(normed, type), normed)
            (row + at).store(rounded(normed * ((spare + at).load(vector) + offset), type))


def _add_row(f: Function, row: Value, spare: Value, source: Value, type: Value, size: Value, factor: Any) -> None:
    vector = F32[f.isa.lanes]
    f.call(read_row(f.isa), spare, source, type, size, size)
    for at in f.range(0, size * 4, vector.nbytes):
        (row + at).store((spare + at).load(vector) * factor + (row + at).load(vector))


def _round_row(f: Function, row: Value, type: Value, size: Value) -> None:
    for at in f.range(0, size * 4, 4 * f.isa.lanes):
        (row + at).store(rounded((row + at).load(F32[f.isa.lanes]), type))


@routine
def add_rms_norm(f: Function) -> None:
    begin, end, arguments = f.parameters(3)
    given = read_words(_Operands, arguments)
    row, size, type = scratch_of(given, begin), given.size, given.type
    spare, row_bytes = row + (given.scratch_bytes >> 1), size * size_of(type)
    for token in f.range(*share(begin, end, given.threads, given.rows)):
        f.call(read_row(f.isa), row, given.x + token * row_bytes, type, given.top_k.equals(0).choose(size, 0), size)
        for at in f.range(token * given.top_k, (token + 1) * given.top_k):
            f.call(read_row(f.isa), spare, given.weights + at * size_of(given.weights_type), given.weights_type, 1, 1)
            slot = (given.slots + at * 4).load(I32).to(token.type)
            _add_row(f, row, spare, given.x + slot * row_bytes, type, size, spare.load(F32))
        with f.when(given.top_k > 0):
            _round_row(f, row, type, size)
        f.call(norm_row(f.isa), row, spare, size, type, given.first, given.first_settings)
        with f.when(given.residual.differs(0)):
            residual = given.residual + token * size * size_of(given.residual_type)
            _add_row(f, row, spare, residual, given.residual_type, size, 1)
            _round_row(f, row, type, size)
        with f.when(given.summed.differs(0)):
            f.call(write_row(f.isa), given.summed + token * row_bytes, type, row, size)
        with f.when(given.normed.differs(0)):
            f.call(norm_row(f.isa), row, spare, size, type, given.norm, given.norm_settings)
            f.call(write_row(f.isa), given.normed + token * row_bytes, type, row, size)


def kernels(call: NormCall, isa: InstructionSet) -> list[Function]:
    return [add_rms_norm(isa)]


def run(call: NormCall, isa: InstructionSet, tile: Tile | None) -> None:
    (norm, norm_settings), (first, first_settings) = norm_operands(call.norm), norm_operands(call.first)
    size, tensors = call.x.shape[-1], (call.x, call.summed, call.normed, call.residual, norm, first)
    operands = _Operands(  # type: ignore[misc]
        *map(address, (*tensors, call.slots, call.weights)),
        workspace=0,
        threads=0,
        shared_bytes=0,
        scratch_bytes=2 * 4 * (size + -size % 16),
        rows=call.rows,
        size=size,
        type=type_code(call.x),
        residual_type=type_code(call.residual),
        norm_settings=norm_settings,
        first_settings=first_settings,
        top_k=call.variant.top_k,
        weights_type=type_code(call.weights),
    )
    launch(kernels(call, isa), operands, min(call.rows, call.x.numel() // VALUES_A_THREAD))
