"""What every op gives to the machinery around its kernels. Each op's own is in specs/."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.targets import Target

Reorder = Callable[[Parts], Parts]


class Variant(Protocol):
    """Everything about a call, but for its number of rows, that can decide which binaries it needs. A NamedTuple."""

    @property
    def op(self) -> str: ...

    @property
    def formats(self) -> tuple[str, ...]:
        """As `supports` takes them."""

    @property
    def role(self) -> str:
        """The shape of tile that it needs, if its op's tiles have roles."""


class Call(Protocol):
    """The operands that an op hands to whichever kernel serves it: validated, never empty, outputs included."""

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


class Operand(NamedTuple):
    """One of the formats that `supports` takes for an op. One with a default may be left out."""

    kind: Literal["plain", "narrow", "either"]
    default: str | None = None


@dataclass(frozen=True)
class Spec:
    """All that dispatch, `supports`, the self-check, `doctor`, `build` and the proof know about some ops.

    The ops of one spec share their kernels, which the table lists under the first op's name.
    """

    ops: tuple[str, ...]
    signature: tuple[Operand, ...]  # empty for an op that users do not call
    typical: Callable[[str, tuple[str, ...]], Variant]  # of an op and formats: the variant that `supports` speaks of
    # A made-up call of (variant, rows, device), canonical, with the same values on every device. Also on meta.
    sample: Callable[[Any, int, torch.device], Call]
    shrunk: Callable[[Any], Variant]  # a small variant that needs the same binaries
    difference: Callable[[Any, Any], str | None]  # what is wrong with a finished call, given its twin's on a CPU
    why_emulated: Callable[[tuple[str, ...], Target], str]  # for formats that no native entry takes on a chip
    covering: tuple[Variant, ...]  # together they reach every entry, tile and defect
    usual: Callable[[str, torch.dtype], Iterable[Variant]] = lambda format, dtype: ()  # for `build` without a model
    narrow_work: Literal["matrix", "convert"] = "matrix"  # the kind of instruction that would make it native

    @property
    def name(self) -> str:
        return self.ops[0]


def describe(variant: Variant, *after: str | None) -> str:
    return " to ".join([f"{variant.op}({', '.join(variant.formats)})", *filter(None, after)])


def aligned(x: Tensor, boundary: int = 16) -> Tensor:
    """Strides and alignment are part of a Triton binary's identity, so kernels see one kind only."""
    return x if x.is_contiguous() and x.data_ptr() % boundary == 0 else x.clone(memory_format=torch.contiguous_format)


def format_name(operand: Tensor | Parts) -> str:
    return operand.format.name if isinstance(operand, Parts) else PLAIN_FORMATS[operand.dtype]


class CanonicalCall:
    """For a call whose operands are never stored in a kernel's own order."""

    __slots__ = ()
    layout: ClassVar[str] = CANONICAL

    def reordered(self, reorder: Reorder) -> Self:
        return self


class RowsCall(CanonicalCall):
    """For a call that works through the rows of a matrix `x`."""

    __slots__ = ()
    x: Tensor

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def rows(self) -> int:
        return len(self.x)
