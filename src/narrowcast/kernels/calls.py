"""The operands that an op hands to whichever kernel serves it: validated, never empty, outputs included."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from narrowcast.formats import fragments
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.formats.parts import CANONICAL, Parts


class Variant(NamedTuple):
    """Everything about a call, but for its number of rows, that can decide which binaries it needs."""

    op: str
    formats: tuple[str, ...]  # as `supports` takes them
    k: int = 4096
    n: int = 4096
    out_dtype: torch.dtype | None = None  # None: x's, or bf16
    bias_dtype: torch.dtype | None = None  # None: the output's
    is_static: bool = False
    rule: str | None = None

    def __str__(self) -> str:
        return f"{self.op}({', '.join(self.formats)})"


class Call(Protocol):
    op: ClassVar[str]

    @property
    def device(self) -> torch.device: ...

    @property
    def formats(self) -> tuple[str, ...]: ...

    @property
    def layout(self) -> str:
        """The order its quantized input is stored in."""

    @property
    def variant(self) -> Variant: ...

    @property
    def results(self) -> list[Tensor]: ...

    def canonical(self) -> "Call": ...


def format_name(operand: Tensor | Parts) -> str:
    return operand.format.name if isinstance(operand, Parts) else PLAIN_FORMATS[operand.dtype]


@dataclass(slots=True)
class LinearCall:
    """out = x @ weight.T + bias. Every tensor is contiguous, and a plain x starts on a 16-byte boundary."""

    op: ClassVar[str] = "linear"
    x: Tensor | Parts  # [M, K]
    weight: Parts  # [N, K]
    bias: Tensor | None  # [N]
    out: Tensor  # [M, N]

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), self.weight.format.name

    @property
    def layout(self) -> str:
        return self.weight.layout

    @property
    def variant(self) -> Variant:
        (n, k), bias = self.weight.shape, self.out if self.bias is None else self.bias
        return Variant(self.op, self.formats, k, n, self.out.dtype, bias.dtype)

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def canonical(self) -> "LinearCall":
        return self if self.layout == CANONICAL else replace(self, weight=fragments.to_canonical(self.weight))


@dataclass(slots=True)
class QuantizeCall:
    """Fill `out` from x, which may have any strides. With `is_static`, its row scales are already there."""

    op: ClassVar[str] = "quantize"
    layout: ClassVar[str] = CANONICAL
    x: Tensor
    out: Parts
    is_static: bool
    rule: str | None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), self.out.format.name

    @property
    def variant(self) -> Variant:
        return Variant(self.op, self.formats, self.x.shape[-1], is_static=self.is_static, rule=self.rule)

    @property
    def results(self) -> list[Tensor]:
        return self.out.tensors

    def canonical(self) -> "QuantizeCall":
        return self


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
    def variant(self) -> Variant:
        return Variant(self.op, self.formats, self.out.shape[-1])

    @property
    def results(self) -> list[Tensor]:
        return [self.out]

    def canonical(self) -> "DequantizeCall":
        return replace(self, source=fragments.to_canonical(self.source))
