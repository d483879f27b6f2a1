"""A mixture of experts' routing: the rows that a router's logits deal to each expert."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import RowsCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, sample_values
from narrowcast.kernels.contract.step_operands import Router, Routing


class RouterVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of x and the logits
    size: int = 2048
    experts: int = 128
    router: Router = Router(8, torch.bfloat16)
    has_bias: bool = False
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class RouteCall(RowsCall):
    """Scores, top-k, and the sort by expert."""

    op: ClassVar[str] = "route"
    x: Tensor  # [tokens, hidden]. Every tensor is plain and contiguous
    logits: Tensor  # [tokens, experts]
    router: Router
    bias: Tensor | None  # float32 [experts]: added to the scores for the choice, but not for the weights
    out: Routing

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.logits)

    @property
    def variant(self) -> RouterVariant:
        return RouterVariant(
            self.op, self.formats, self.x.shape[1], self.logits.shape[1], self.router, self.bias is not None
        )

    @property
    def results(self) -> list[Tensor]:
        return list(self.out)


def route_call(x: Tensor, logits: Tensor, router: Router, bias: Tensor | None = None) -> RouteCall:
    """A call with room for its results."""
    (tokens, experts), top_k = logits.shape, router.top_k
    out = Routing(
        x.new_empty((tokens * top_k, x.shape[1])),
        x.new_empty(tokens * top_k, dtype=torch.int64),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty((tokens, top_k), dtype=torch.int32),
        x.new_empty((tokens, top_k), dtype=router.dtype),
    )
    return RouteCall(x, logits, router, None if bias is None else bias.float(), out)


def _sample_route(variant: RouterVariant, rows: int, device: torch.device) -> RouteCall:
    dtype, logits_dtype = (PLAIN_DTYPES[name] for name in variant.formats)
    x = sample_values(rows, variant.size, device, seed=0).to(device, dtype)
    # The best logits are exact and all differ, since torch leaves the winner of a tie open.
    logits = 1 - sample_values(rows, variant.experts, device, seed=1).argsort() / 4
    if variant.router.is_sigmoid:  # nor may those flatten out, or their sums be equal
        logits = sample_values(rows, variant.experts, device, seed=1).tanh()
    bias = sample_values(1, variant.experts, device, seed=2)[0].to(device) / 8 if variant.has_bias else None
    return route_call(x, logits.to(device, logits_dtype), variant.router, bias)


SPEC = Spec(
    ops=(RouteCall.op,),
    signature=(),
    typical=RouterVariant,
    sample=_sample_route,
    shrunk=lambda variant: variant,
    difference=lambda call, expected: bytes_difference(call, expected, slack=2**-7),
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(
        RouterVariant(RouteCall.op, ("bf16", "bf16"), 640, 24, Router(3, torch.bfloat16)),
        RouterVariant(RouteCall.op, ("bf16", "fp32"), 640, 24, Router(3, torch.float32, True, True, 4, 2, 2.5), True),
    ),
)
