"""What a cast may do to its input first: GELU, a layer norm, or a gather. The result has the input's type."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PrologueKind(NamedTuple):
    """All that the machine code depends on."""

    name: Literal["gelu", "gelu_tanh", "layer_norm", "gather"]
    operands: tuple[torch.dtype, ...] = ()  # of the tensors that it has
    adds_one: bool = False
    rounds_each_step: bool = False


class Gelu(NamedTuple):
    is_tanh: bool
    head: Tensor | None = None  # like x but for its last size; it comes first in the result, as it is

    @property
    def kind(self) -> PrologueKind:
        return PrologueKind("gelu_tanh" if self.is_tanh else "gelu", () if self.head is None else (self.head.dtype,))

    def applied(self, x: Tensor) -> Tensor:
        values = F.gelu(x, approximate="tanh" if self.is_tanh else "none")
        return values if self.head is None else torch.cat([self.head, values], -1)


class LayerNorm(NamedTuple):
    """norm(x) * weight + bias. Both are [groups, K], and x's rows are split evenly among the groups."""

    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None  # only with a weight
    adds_one: bool = False  # to the weight
    rounds_each_step: bool = False  # to x's type, which the weight and the bias then have; else steps are in float32

    @property
    def kind(self) -> PrologueKind:
        operands = tuple(each.dtype for each in (self.weight, self.bias) if each is not None)
        return PrologueKind("layer_norm", operands, self.adds_one, self.rounds_each_step)

    def applied(self, x: Tensor) -> Tensor:
        values = F.layer_norm(x if self.rounds_each_step else x.float(), x.shape[-1:], eps=self.eps)
        if self.weight is not None:
            weight = self.weight + 1 if self.adds_one else self.weight
            values = values.reshape(len(weight), -1, x.shape[-1]) * weight[:, None]
        if self.bias is not None:
            values += self.bias[:, None]
        return values.to(x.dtype).reshape(x.shape)


class Gather(NamedTuple):
    """Rows of a matrix, and zeros where the index is past its last."""

    rows: Tensor  # int32, contiguous

    @property
    def kind(self) -> PrologueKind:
        return GATHER

    def applied(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 1)).index_select(0, self.rows.clamp(max=x.shape[0]))


Prologue = Gelu | LayerNorm | Gather


def result_like(x: Tensor, prologue: Prologue | None) -> Tensor:
    """The shape, type and device of the values that are cast."""
    if isinstance(prologue, Gelu) and prologue.head is not None:
        return x[..., :1].expand(*x.shape[:-1], prologue.head.shape[-1] + x.shape[-1])
    return x.new_empty(()).expand(prologue.rows.shape[0], x.shape[1]) if isinstance(prologue, Gather) else x


def sample_prologue(kind: PrologueKind, x: Tensor, values: Callable[[int], Tensor]) -> tuple[Tensor, Prologue]:
    """An input and a prologue whose result is like x. `values(seed)` makes a row."""
    if kind.name == "layer_norm":
        weight, bias, *_ = (*(values(2 + at).to(dtype) for at, dtype in enumerate(kind.operands)), None, None)
        return x, LayerNorm(1e-6, weight, bias, kind.adds_one, kind.rounds_each_step)
    if kind.name == "gather":
        return x[: len(x) // 2 + 1], Gather(torch.arange(len(x), device=x.device).int() * 7 % (len(x) // 2 + 2))
    width = x.shape[-1] // 64 * 16 if kind.operands else 0
    return x[:, width:].contiguous(), Gelu(kind.name == "gelu_tanh", x[:, :width].clone() if kind.operands else None)


GATHER = PrologueKind("gather")
# As Flux has them.
MODULATED_NORM = PrologueKind("layer_norm", (torch.bfloat16, torch.bfloat16), adds_one=True, rounds_each_step=True)
GELU_AFTER_HEAD = PrologueKind("gelu_tanh", (torch.bfloat16,))
