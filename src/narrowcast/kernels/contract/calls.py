"""The operands that an op hands to whichever kernel serves it: validated, never empty, outputs included."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Parts, empty_parts

FUSED_OPS = ("silu_mul_quantize", "rms_norm_quantize")
CAST_OPS = ("quantize", "quantize_both", *FUSED_OPS)
LINEAR_OPS = ("linear", "grouped_linear")
MAX_ROW_IN_REGISTERS = 32768
MAX_EXPERTS = 4096  # one block holds all offsets in registers

Reorder = Callable[[Parts], Parts]


class Norm(NamedTuple):
    weight_dtype: torch.dtype
    has_residual: bool = False
    rounds_first: bool = True


class Variant(NamedTuple):
    """Everything about a call, but for its number of rows, that can decide which binaries it needs."""

    op: str
    formats: tuple[str, ...]  # as `supports` takes them
    k: int = 4096
    n: int = 4096
    out_dtype: torch.dtype | None = None  # None: x's, or bf16
    bias_dtype: torch.dtype | None = None  # None: the output's
    has_bias: bool = True
    experts: int = 0
    epilogue: str | None = None
    out_format: str | None = None
    batch_invariant: bool = False
    fast_accumulation: bool = False
    # The rest is for casts, where k is the length of x's rows in memory.
    is_static: bool = False
    rule: str | None = None
    swizzle: bool = False
    by_columns: bool = False  # blocks run down x's columns in memory; always so for quantize_both's second result
    norm: Norm | None = None

    @property
    def role(self) -> str:
        """The shape of tile that it needs."""
        if self.op not in CAST_OPS:
            return "groups" if self.experts else "matrix"
        format = FORMATS[self.formats[1]]
        if format.block_rows > 1 or (self.by_columns and format.block_cols > 32):
            return "square"
        if self.by_columns:
            return "columns"
        needs_row = self.norm is not None or (format.reach == "row" and not self.is_static)
        return "whole rows" if needs_row and self.k <= MAX_ROW_IN_REGISTERS else "rows"

    def __str__(self) -> str:
        after = [each for each in (self.epilogue, self.out_format) if each]
        return " to ".join([f"{self.op}({', '.join(self.formats)})", *after])


class Call(Protocol):
    @property
    def op(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def formats(self) -> tuple[str, ...]: ...

    @property
    def layout(self) -> str:
        """The order its quantized input is stored in."""

    @property
    def rows(self) -> int: ...

    @property
    def variant(self) -> Variant: ...

    @property
    def results(self) -> list[Tensor]: ...

    def reordered(self, reorder: Reorder) -> "Call":
        """The same call, with `reorder` applied to its quantized input."""


def aligned(x: Tensor, boundary: int = 16) -> Tensor:
    """Strides and alignment are part of a Triton binary's identity, so kernels see one kind only."""
    return x if x.is_contiguous() and x.data_ptr() % boundary == 0 else x.clone(memory_format=torch.contiguous_format)


def format_name(operand: Tensor | Parts) -> str:
    return operand.format.name if isinstance(operand, Parts) else PLAIN_FORMATS[operand.dtype]


@dataclass(slots=True)
class LinearCall:
    """out = epilogue(x @ weight.T + bias), by groups of rows if there are offsets.

    Every tensor is contiguous, and x and the weight's codes start on a 16-byte boundary.
    """

    x: Tensor | Parts  # [M, K]
    weight: Parts  # [N, K], or [E, N, K] with offsets
    bias: Tensor | None  # [N] or [E, N]
    out: Tensor | Parts  # [M, N]; half as wide after silu_mul
    offsets: Tensor | None = None
    epilogue: str | None = None
    batch_invariant: bool = False
    fast_accumulation: bool = False
    # For a quantized `out`: its one static or global scale, and the type that values are rounded to first.
    out_scale: Tensor | None = None
    rounds_to: torch.dtype = torch.float32

    @property
    def op(self) -> str:
        return "linear" if self.offsets is None else "grouped_linear"

    @property
    def device(self) -> torch.device:
        return self.weight.codes.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), self.weight.format.name

    @property
    def layout(self) -> str:
        return self.weight.layout

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    @property
    def out_dtype(self) -> torch.dtype:
        return self.rounds_to if isinstance(self.out, Parts) else self.out.dtype

    @property
    def variant(self) -> Variant:
        *experts, n, k = self.weight.shape
        return Variant(
            self.op,
            self.formats,
            k,
            n,
            self.out_dtype,
            None if self.bias is None else self.bias.dtype,
            has_bias=self.bias is not None,
            experts=sum(experts),
            epilogue=self.epilogue,
            out_format=self.out.format.name if isinstance(self.out, Parts) else None,
            batch_invariant=self.batch_invariant,
            fast_accumulation=self.fast_accumulation,
        )

    @property
    def results(self) -> list[Tensor]:
        return self.out.tensors if isinstance(self.out, Parts) else [self.out]

    def reordered(self, reorder: Reorder) -> "LinearCall":
        return replace(self, weight=reorder(self.weight))


@dataclass(slots=True)
class InputGradientCall:
    """out = gradient @ weight, by groups of rows. Every tensor is contiguous."""

    op: ClassVar[str] = "grouped_input_gradient"
    gradient: Tensor  # [M, N]
    weight: Parts  # [E, N, K]
    offsets: Tensor
    out: Tensor  # [M, K]

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.gradient), self.weight.format.name

    @property
    def layout(self) -> str:
        return self.weight.layout

    @property
    def rows(self) -> int:
        return len(self.out)

    @property
    def variant(self) -> Variant:
        experts, n, k = self.weight.shape
        return Variant(self.op, self.formats, k, n, experts=experts)

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def reordered(self, reorder: Reorder) -> "InputGradientCall":
        return replace(self, weight=reorder(self.weight))


@dataclass(slots=True)
class QuantizeCall:
    """Fill `out` from x, or from what a fused op makes of it. Inputs may have any strides."""

    layout: ClassVar[str] = CANONICAL
    op: str
    x: Tensor
    out: Parts
    scale: Tensor | None = None  # static
    rule: str | None = None
    out_transposed: Parts | None = None  # quantize_both: x.mT quantized
    other: Tensor | None = None  # like x: silu_mul's up, or the norm's residual
    weight: Tensor | None = None  # the norm's
    eps: float = 0.0
    rounds_first: bool = True  # round to x's type before the norm's weight, as transformers does; else after
    summed: Tensor | None = None  # receives x + residual; contiguous, in any shape

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), self.out.format.name

    @property
    def rows(self) -> int:
        return self.x.numel() // self.x.shape[-1]

    @property
    def is_column_major(self) -> bool:
        x = self.x
        return self.op == "quantize" and x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1

    @property
    def variant(self) -> Variant:
        norm = None if self.weight is None else Norm(self.weight.dtype, self.other is not None, self.rounds_first)
        return Variant(
            self.op,
            self.formats,
            self.x.shape[-2 if self.is_column_major else -1],
            is_static=self.scale is not None,
            rule=self.rule,
            swizzle=self.out.layout == SWIZZLED,
            by_columns=self.is_column_major or self.out_transposed is not None,
            norm=norm,
        )

    @property
    def results(self) -> list[Tensor]:
        transposed = [] if self.out_transposed is None else self.out_transposed.tensors
        return self.out.tensors + transposed + ([] if self.summed is None else [self.summed])

    def reordered(self, reorder: Reorder) -> "QuantizeCall":
        return self


def quantize_call(
    op: str, x: Tensor, format: str, scale: Tensor | None, rule: str | None, swizzle: bool, **fused: Any
) -> QuantizeCall:
    """A call with room for its results."""
    call = QuantizeCall(op, x, empty_parts(FORMATS[format], x, scale, swizzle), scale, rule, **fused)
    if op == "quantize_both":
        call.out_transposed = empty_parts(FORMATS[format], x.mT, scale, swizzle)
    if call.weight is not None and call.other is not None:
        call.summed = x.new_empty(x.shape)
    return call


@dataclass(slots=True)
class DequantizeCall:
    op: ClassVar[str] = "dequantize"
    source: Parts
    out: Tensor

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return self.source.format.name, format_name(self.out)

    @property
    def layout(self) -> str:
        return self.source.layout

    @property
    def rows(self) -> int:
        return self.out.numel() // self.out.shape[-1]

    @property
    def variant(self) -> Variant:
        return Variant(self.op, self.formats, self.out.shape[-1])

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def reordered(self, reorder: Reorder) -> "DequantizeCall":
        return replace(self, source=reorder(self.source))
