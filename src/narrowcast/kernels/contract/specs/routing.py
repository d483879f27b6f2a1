"""A mixture of experts' routing: the rows that a router's logits deal to each expert."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import CanonicalCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, sample_values
from narrowcast.kernels.contract.step_operands import Routing


class RouterVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of x, the logits and the weights
    size: int = 2048
    experts: int = 128
    top_k: int = 0
    normalize: bool = True
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class RouteCall(CanonicalCall):
    """Softmax, top-k, and the sort by expert."""

    op: ClassVar[str] = "route"
    x: Tensor  # [tokens, hidden]. Every tensor is plain and contiguous
    logits: Tensor  # [tokens, experts]
    normalize: bool  # whether a token's weights are scaled to sum to 1
    out: Routing

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def rows(self) -> int:
        return len(self.x)

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.logits), format_name(self.out.weights)

    @property
    def variant(self) -> RouterVariant:
        sizes, top_k = (self.x.shape[1], self.logits.shape[1]), self.out.slots.shape[1]
        return RouterVariant(self.op, self.formats, *sizes, top_k=top_k, normalize=self.normalize)

    @property
    def results(self) -> list[Tensor]:
        return list(self.out)


def route_call(x: Tensor, logits: Tensor, top_k: int, normalize: bool, weights_dtype: torch.dtype) -> RouteCall:
    """A call with room for its results."""
    tokens, experts = logits.shape
    out = Routing(
        x.new_empty((tokens * top_k, x.shape[1])),
        x.new_empty(tokens * top_k, dtype=torch.int64),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty((tokens, top_k), dtype=torch.int32),
        x.new_empty((tokens, top_k), dtype=weights_dtype),
    )
    return RouteCall(x, logits, normalize, out)


def _sample_route(variant: RouterVariant, rows: int, device: torch.device) -> RouteCall:
    dtype, logits_dtype, weights_dtype = (PLAIN_DTYPES[name] for name in variant.formats)
    x = sample_values(rows, variant.size, device, seed=0).to(device, dtype)
    # The best logits are exact and all differ, since torch leaves the winner of a tie open.
    logits = 1 - sample_values(rows, variant.experts, device, seed=1).argsort() / 4
    return route_call(x, logits.to(device, logits_dtype), variant.top_k, variant.normalize, weights_dtype)


SPEC = Spec(
    ops=(RouteCall.op,),
    signature=(),
    typical=RouterVariant,
    sample=_sample_route,
    shrunk=lambda variant: variant,
    difference=lambda call, expected: bytes_difference(call, expected, slack=2**-7),
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(RouterVariant(RouteCall.op, ("bf16",) * 3, 640, 24, top_k=3),),
)
