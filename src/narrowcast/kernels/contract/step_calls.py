"""The calls of attention and of the small ops around it: validated, never empty, outputs included."""

from dataclasses import dataclass

from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.step_operands import GateKind, NewTokens, Norm, Routing


@dataclass(slots=True)
class WriteCall:
    """The new tokens become each row's last. Those that would lie before position 0 are padding, and are left out."""

    keys: Tensor | Parts  # [batch, KV heads, capacity, size]
    values: Tensor | Parts
    lengths: Tensor  # int32 [batch]
    new: NewTokens


@dataclass(slots=True)
class AttentionCall:
    """Causal attention of each row's last tokens. With `new`, those tokens are written to the cache first."""

    q: Tensor  # [batch, heads, tokens, size]
    keys: Tensor | Parts  # [batch, KV heads, capacity, size]; canonical, and no scale block spans tokens
    values: Tensor | Parts
    lengths: Tensor  # int32 [batch]
    out: Tensor  # [batch, tokens, heads, the values' size], contiguous
    scale: float
    starts: Tensor | None = None  # int32 [batch]
    window: int | None = None
    sinks: Tensor | None = None  # [heads]
    softcap: float | None = None
    new: NewTokens | None = None

    def __post_init__(self) -> None:
        if self.window is not None and self.window >= self.keys.shape[2]:
            self.window = None


@dataclass(slots=True)
class NormCall:
    """summed = residual + first(x), and normed = norm(summed). Each step is optional; every tensor is contiguous.

    With `slots`, x holds the experts' rows, and a token's input is its rows' weighted sum.
    """

    x: Tensor
    summed: Tensor | None  # None: it would equal x
    normed: Tensor | None = None
    residual: Tensor | None = None
    norm: Norm | None = None
    first: Norm | None = None
    slots: Tensor | None = None  # int32 [tokens, top_k]
    weights: Tensor | None = None  # like slots


@dataclass(slots=True)
class RouterCall:
    """out = x @ weight.T + bias. Every tensor is plain and contiguous."""

    x: Tensor  # [tokens, hidden]
    weight: Tensor  # [experts, hidden]
    bias: Tensor | None
    out: Tensor


@dataclass(slots=True)
class RouteCall:
    """Softmax, top-k, and the sort by expert. Every tensor is contiguous."""

    x: Tensor  # [tokens, hidden]
    logits: Tensor  # [tokens, experts]
    normalize: bool  # whether a token's weights are scaled to sum to 1
    out: Routing


@dataclass(slots=True)
class GateCall:
    """A gated activation. Both tensors are contiguous."""

    gate_up: Tensor  # [..., 2 * N]: in turns if clamped, else in halves
    kind: GateKind
    alpha: float
    limit: float
    out: Tensor
