"""The arguments of the kernels that read a quantized matrix, on both sides of the call."""

from typing import Any, Generic, NamedTuple, TypeVar

import torch

from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import Format
from narrowcast.formats.elements import Element
from narrowcast.formats.parts import Parts
from narrowcast.kernels.cpu.codegen.values import F32, I64, Value

Word = TypeVar("Word", int, Value)  # a number in Python, a value in a kernel

CHUNK = 32  # values decoded or encoded at a time: whole bytes of every element, and at most one MX block
VALUES_A_THREAD = 1 << 14  # in a cast: about four microseconds, or twice what waking a thread costs
EPILOGUE_CODES = {None: 0, "relu": 1, "gelu": 2, "silu": 3, "silu_mul": 4}


class Coding(NamedTuple):
    """What a kernel is compiled for. Formats that differ only in how rows share scales have one."""

    element: Element
    scale_type: str | None  # of a block's scale, if it has blocks
    block: int

    @staticmethod
    def of(format: Format) -> "Coding":
        return Coding(format.element, format.scale_type if format.reach == "block" else None, format.block_cols)

    def __str__(self) -> str:
        return f"{self.element.name}/{self.scale_type}"

    @property
    def scale_bytes(self) -> int:
        return 4 if self.scale_type == "float32" else 1

    def code_bytes(self, count: Value) -> Value:
        bits = self.element.bits
        return count.ceil_div(4) * 3 if bits == 6 else (count * bits).ceil_div(8)


# An unquantized weight, for the kernel for few rows.
BF16_CODING = Coding(Element("bf16", 8, 7, 127, torch.finfo(torch.bfloat16).max, "ieee"), None, 1)


class Operands(NamedTuple, Generic[Word]):
    """As a kernel gets them, in 64 bits each. x is [m, k] and the quantized matrix [n, k], both contiguous."""

    # The addresses of tensors, or 0.
    x: Word
    out: Word
    codes: Word
    scales: Word
    row_scales: Word
    bias: Word
    int8_scales: Word  # one a row of x, or of out, where that is in INT8
    # Filled in at the launch.
    workspace: Word  # `shared_bytes`, then `scratch_bytes` for each thread
    threads: Word
    shared_bytes: Word
    scratch_bytes: Word
    m: Word
    n: Word
    k: Word
    row_scale_step: Word  # bytes from one row's scale to the next: 0 where all rows share one
    block_shift: Word  # row >> block_shift is the row of block scales
    x_type: Word
    out_type: Word
    bias_type: Word
    epilogue: Word
    first_row: Word  # of the m rows that are recast
    most_rows: Word  # of x, that the kernel for few rows multiplies at once


NO_OPERANDS = Operands(*[0] * len(Operands._fields))


def check_sizes(parts: Parts) -> None:
    """A kernel would read past parts that are too small."""
    format = parts.format
    has_its_scales = format.reach != "block" or parts.scales.shape == format.scales_shape(parts.shape)
    if parts.codes.shape != format.codes_shape(parts.shape) or not has_its_scales:
        raise ArgumentError(f"these codes and scales are not those of {format.name} values of shape {parts.shape}")


def matrix_operands(parts: Parts) -> Operands[int]:
    """Of a canonical matrix that the caller keeps alive. Its parts are contiguous, or one row scale is repeated."""
    format, (n, k) = parts.format, parts.shape
    check_sizes(parts)
    row_scales = parts.tensors[-1] if format.has_row_scale else None
    return NO_OPERANDS._replace(
        codes=parts.codes.data_ptr(),
        scales=parts.scales.data_ptr() if format.reach == "block" else 0,
        row_scales=0 if row_scales is None else row_scales.data_ptr(),
        n=n,
        k=k,
        row_scale_step=0 if row_scales is None or row_scales.numel() == 1 else 4 * row_scales.stride(0),
        block_shift=format.block_rows.bit_length() - 1,
    )


def scratch_of(given: Operands[Value], thread: Value) -> Value:
    return given.workspace + given.shared_bytes + thread * given.scratch_bytes


def read_words(kind: Any, address: Value) -> Any:
    """`kind` is a NamedTuple that begins as Operands does: addresses, then the four words about the workspace."""
    return kind(*((address + 8 * at).load(I64) for at in range(len(kind._fields))))


def read_operands(address: Value) -> Operands[Value]:
    return read_words(Operands, address)  # type: ignore[no-any-return]


def row_addresses(given: Operands[Value], coding: Coding, row: Value) -> tuple[Value, Value]:
    """Of a row's codes and block scales. A tile that reaches past the matrix repeats its last row."""
    row = row.min(given.n - 1)
    scale_bytes = given.k.ceil_div(coding.block) * coding.scale_bytes
    return given.codes + row * coding.code_bytes(given.k), given.scales + (row >> given.block_shift) * scale_bytes


def row_scale(given: Operands[Value], row: Value) -> Value:
    one = row.function.table("one", F32, [1.0])
    return given.row_scales.equals(0).choose(one, given.row_scales + row * given.row_scale_step).load(F32)


def share(begin: Value, end: Value, threads: Value, total: Value, multiple: int = 1) -> tuple[Value, Value]:
    """The part of range(total) that falls to the threads from `begin` to `end`."""
    units = total.ceil_div(multiple)
    return units * begin // threads * multiple, (units * end // threads * multiple).min(total)
