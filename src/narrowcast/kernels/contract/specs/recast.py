"""Rows of a matmul's operand, in the type that the matmul is to multiply. The twin says how they are rounded."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES, Format
from narrowcast.formats.elements import Element
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.kernels.contract.calls import Reorder, Spec, describe, format_name
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX
from narrowcast.kernels.contract.samples import bytes_difference, quantized, sample_operand, sample_values
from narrowcast.kernels.contract.specs.prologue import (
    GELU_AFTER_HEAD,
    Prologue,
    PrologueKind,
    result_like,
    sample_prologue,
)

# Two's complement codes of rotated rows. It lives for one product only, so it is not among the FORMATS.
INT8 = Format("int8", Element("int8", 0, 7, 0, 127.0, "none", torch.int8), "float32", "row")
INT8_HADAMARD = 64
INT8_ROW_MULTIPLE = 128  # rows are padded with zeros, so that a matmul's steps need no masks
LEAST_INT8_AMAX = 2.0**-120  # keeps a row of zeros away from 0/0


class RecastVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the source, and INT8, FP8 by rows or a plain type
    k: int = 4096
    prologue: PrologueKind | None = None

    @property
    def role(self) -> str:
        return "plain" if self.formats[0] in PLAIN_DTYPES else "packed"

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class RecastCall:
    """Every tensor is contiguous, and starts on a 16-byte boundary if it holds values or codes."""

    op: ClassVar[str] = "recast"
    source: Tensor | Parts  # [N, K], or if quantized perhaps [E, N, K]
    spans: tuple[range, ...]  # of N
    out: Tensor | Parts  # those rows of each matrix, one span after the other
    prologue: Prologue | None = None  # of a plain source, all of whose rows are recast

    @property
    def device(self) -> torch.device:
        return self.results[0].device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.source), format_name(self.out)

    @property
    def layout(self) -> str:
        return self.source.layout if isinstance(self.source, Parts) else CANONICAL

    @property
    def rows(self) -> int:
        return math.prod(self.source.shape[:-1])

    @property
    def variant(self) -> RecastVariant:
        return RecastVariant(self.op, self.formats, self.k, self.prologue and self.prologue.kind)

    @property
    def k(self) -> int:
        return (result_like(self.source, self.prologue) if isinstance(self.source, Tensor) else self.source).shape[-1]

    def without_prologue(self) -> "RecastCall":
        """Torch runs it first."""
        if self.prologue is None or isinstance(self.source, Parts):
            return self
        return replace(self, source=self.prologue.applied(self.source), prologue=None)

    @property
    def results(self) -> list[Tensor]:
        return self.out.tensors if isinstance(self.out, Parts) else [self.out]

    def reordered(self, reorder: Reorder) -> "RecastCall":
        return replace(self, source=reorder(self.source)) if isinstance(self.source, Parts) else self


def recast_call(source: Tensor | Parts, to: str, spans: tuple[range, ...] = ()) -> RecastCall:
    """A call with room for its result. Without `spans`, of all rows."""
    *experts, n, k = source.shape
    like, spans = source.codes if isinstance(source, Parts) else source, spans or (range(n),)
    rows = (*experts, sum(map(len, spans)))
    if to in PLAIN_DTYPES:
        return RecastCall(source, spans, like.new_empty((*rows, k), dtype=PLAIN_DTYPES[to]))
    format, shape = (INT8, (*rows, k + -k % INT8_ROW_MULTIPLE)) if to == INT8.name else (FORMATS[to], (*rows, k))
    codes = like.new_empty(shape, dtype=torch.int8 if format is INT8 else torch.uint8)
    return RecastCall(source, spans, Parts(format, shape, codes, like.new_empty((*rows, 1), dtype=torch.float32)))


def has_narrow_indices(variant: RecastVariant) -> bool:
    return 16 * variant.k <= MOST_NARROW_INDEX  # the words of a strip, in a fragment order


def _sample(variant: RecastVariant, rows: int, device: torch.device) -> RecastCall:
    name, to = variant.formats
    if variant.role == "plain":
        call = recast_call(sample_operand(name, rows, variant.k, device, seed=0), to)
        if variant.prologue is not None and isinstance(call.source, Tensor):
            call.source, call.prologue = sample_prologue(
                variant.prologue, call.source, lambda seed: sample_values(1, variant.k, device, seed).to(device)
            )
        return call
    n = 70 + rows  # more than a strip, and spans that start and end inside a tile
    stack = quantized(name, sample_values(2 * n, variant.k, device, seed=0).view(2, n, -1), device)
    return recast_call(stack, to, (range(3, 21), range(60, n)))


def _difference(call: RecastCall, expected: RecastCall) -> str | None:
    """A plain result may be rounded in another order than `dequantize` has."""
    if call.prologue is not None:  # as a fused cast; and a value that moves reaches all of its rotated block
        return bytes_difference(call, expected, slack=2**-7, share_wrong=1 / 20)
    return bytes_difference(call, expected, slack=0 if isinstance(call.out, Parts) else 2**-7)


SPEC = Spec(
    ops=(RecastCall.op,),
    signature=(),
    typical=RecastVariant,
    sample=_sample,
    shrunk=lambda variant: variant._replace(k=min(variant.k, 65536 + variant.k % 2048)),
    difference=_difference,
    why_emulated=lambda formats, target: "it multiplies nothing",
    covering=(
        RecastVariant(RecastCall.op, ("bf16", INT8.name)),
        RecastVariant(RecastCall.op, ("bf16", INT8.name), k=5120, prologue=GELU_AFTER_HEAD),
        RecastVariant(RecastCall.op, ("nvfp4", INT8.name), k=8192),
        RecastVariant(RecastCall.op, ("mxfp4", "fp8_e4m3:row"), k=16384),
        RecastVariant(RecastCall.op, ("nvfp4", "fp8_e4m3:row"), k=4104),
        RecastVariant(RecastCall.op, ("nvfp4", "fp8_e4m3:row"), k=28672),
        RecastVariant(RecastCall.op, ("mxfp8", "bf16")),
    ),
)
