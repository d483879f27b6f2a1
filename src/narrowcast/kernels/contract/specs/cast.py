"""`quantize`, `quantize_both`, and the ops that are fused with a cast."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES, PLAIN_FORMATS
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Parts, empty_parts
from narrowcast.kernels.contract.calls import Operand, Reorder, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, sample_values
from narrowcast.kernels.contract.specs.prologue import (
    GATHER,
    MODULATED_NORM,
    Prologue,
    PrologueKind,
    result_like,
    sample_prologue,
)
from narrowcast.targets import Target

FUSED_OPS = ("silu_mul_quantize", "rms_norm_quantize")
MAX_ROW_IN_REGISTERS = 32768
# Every tile holds whole blocks of these sizes.
MAX_FUSED_HADAMARD, _MAX_HADAMARD_BY_COLUMNS = 128, 32


class Norm(NamedTuple):
    weight_dtype: torch.dtype
    has_residual: bool = False
    rounds_first: bool = True


class CastVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of x and of the result
    k: int = 4096  # the length of x's rows in memory
    is_static: bool = False
    rule: str | None = None
    swizzle: bool = False
    by_columns: bool = False  # blocks run down x's columns in memory; always so for quantize_both's second result
    norm: Norm | None = None
    hadamard: int = 0
    prologue: PrologueKind | None = None

    @property
    def has_norm(self) -> bool:
        return self.norm is not None or (self.prologue is not None and self.prologue.name == "layer_norm")

    @property
    def role(self) -> str:
        format = FORMATS[self.formats[1]]
        if format.block_rows > 1 or (self.by_columns and format.block_cols > 32):
            return "square"
        if self.by_columns:
            return "columns"
        needs_row = self.has_norm or (format.reach == "row" and not self.is_static)
        return "whole rows" if needs_row and self.k <= MAX_ROW_IN_REGISTERS else "rows"

    def __str__(self) -> str:
        return describe(self)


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
    hadamard: int = 0  # the size of the blocks that a plain `quantize` rotates first
    prologue: Prologue | None = None  # of a plain `quantize` that does not rotate; a gather, of `quantize_both` too

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), self.out.format.name

    @property
    def rows(self) -> int:
        return math.prod(result_like(self.x, self.prologue).shape[:-1])

    @property
    def is_column_major(self) -> bool:
        x = self.x
        may_be = self.op == "quantize" and self.prologue is None and self.hadamard <= _MAX_HADAMARD_BY_COLUMNS
        return may_be and x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1

    @property
    def variant(self) -> CastVariant:
        norm = None if self.weight is None else Norm(self.weight.dtype, self.other is not None, self.rounds_first)
        return CastVariant(
            self.op,
            self.formats,
            self.out.shape[-2 if self.is_column_major else -1],
            is_static=self.scale is not None,
            rule=self.rule,
            swizzle=self.out.layout == SWIZZLED,
            by_columns=self.is_column_major or self.out_transposed is not None,
            norm=norm,
            hadamard=self.hadamard,
            prologue=self.prologue and self.prologue.kind,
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
    like = result_like(x, fused.get("prologue"))
    call = QuantizeCall(op, x, empty_parts(FORMATS[format], like, scale, swizzle), scale, rule, **fused)
    if op == "quantize_both":
        call.out_transposed = empty_parts(FORMATS[format], like.mT, scale, swizzle)
    if call.weight is not None and call.other is not None:
        call.summed = x.new_empty(x.shape)
    return call


def _sample(variant: CastVariant, rows: int, device: torch.device) -> QuantizeCall:
    def values(rows: int, dtype: torch.dtype, seed: int) -> Tensor:
        return sample_values(rows, variant.k, device, seed).to(device, dtype)

    if variant.hadamard and variant.by_columns:
        rows += -rows % variant.hadamard
    dtype, norm = PLAIN_DTYPES[variant.formats[0]], variant.norm
    fused: dict[str, Any] = {"hadamard": variant.hadamard}
    x = values(rows, dtype, seed=0)
    if norm is not None:
        fused = {"weight": values(1, norm.weight_dtype, seed=2)[0], "eps": 1e-6, "rounds_first": norm.rounds_first}
    if variant.op == "silu_mul_quantize" or (norm is not None and norm.has_residual):
        fused["other"] = values(rows, dtype, seed=1)
    if variant.prologue is not None:
        x, fused["prologue"] = sample_prologue(variant.prologue, x, lambda seed: values(1, torch.float32, seed))
    elif variant.op not in FUSED_OPS and not x.is_meta:
        x[0] = (x[0] * 8).round() / 8  # ties, and zeros of either sign
        x[1] *= torch.logspace(0, -30, variant.k, base=2).to(x)  # subnormals
    x = x.T if variant.by_columns and variant.op == "quantize" else x
    scale = x.new_full((), 2.0**-6, dtype=torch.float32) if variant.is_static else None
    return quantize_call(variant.op, x, variant.formats[1], scale, variant.rule, variant.swizzle, **fused)


def _shrunk(variant: CastVariant) -> CastVariant:
    """Its tile may depend on k."""
    return variant._replace(k=min(variant.k, 2 * MAX_ROW_IN_REGISTERS + variant.k % 2048))


def _difference(call: QuantizeCall, expected: QuantizeCall) -> str | None:
    # `exp` and the order of a sum may move a scale's last bits, and a few codes.
    if call.op in FUSED_OPS or call.variant.prologue not in (None, GATHER):
        return bytes_difference(call, expected, slack=2**-7, share_wrong=1 / 50)
    return bytes_difference(call, expected)


def why_emulated(formats: tuple[str, ...], target: Target) -> str:
    element = next(FORMATS[name].element.name for name in formats if name in FORMATS)
    return f"we use no convert instruction for {element} on {target.name}"


def _usual(format: str, dtype: torch.dtype) -> list[CastVariant]:
    formats = (PLAIN_FORMATS[dtype], format)
    return [
        CastVariant("quantize", formats),
        CastVariant("quantize_both", formats, by_columns=True),
        CastVariant("silu_mul_quantize", formats),
        CastVariant("rms_norm_quantize", formats, norm=Norm(dtype)),
    ]


SPEC = Spec(
    ops=("quantize", "quantize_both", *FUSED_OPS),
    signature=(Operand("plain", "bf16"), Operand("narrow")),
    typical=lambda op, formats: next(each for each in _usual(formats[1], PLAIN_DTYPES[formats[0]]) if each.op == op),
    sample=_sample,
    shrunk=_shrunk,
    difference=_difference,
    why_emulated=why_emulated,
    usual=_usual,
    narrow_work="convert",
    covering=(
        CastVariant("quantize", ("bf16", "nvfp4"), swizzle=True),
        CastVariant("quantize", ("fp32", "mxfp6_e3m2"), rule="mse", hadamard=32),
        CastVariant("quantize", ("fp16", "fp8_e5m2fnuz:128x128"), by_columns=True),
        CastVariant("quantize_both", ("bf16", "mxfp8"), by_columns=True),
        CastVariant("quantize_both", ("bf16", "fp8_e4m3:row"), by_columns=True, prologue=GATHER),
        CastVariant("silu_mul_quantize", ("bf16", "fp8_e5m2:tensor"), is_static=True),
        CastVariant("quantize", ("bf16", "fp8_e4m3:row"), k=3072, prologue=MODULATED_NORM),
        CastVariant(
            "rms_norm_quantize", ("bf16", "fp8_e4m3:row"), k=MAX_ROW_IN_REGISTERS, norm=Norm(torch.bfloat16, True)
        ),
    ),
)
