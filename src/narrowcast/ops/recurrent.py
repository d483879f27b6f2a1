"""The ops of a layer that carries a state. Like those of `step`, they are internal and check little.

They take and give [1, tokens, size]. Their calls in `specs.recurrent` say what they compute.
"""

from collections.abc import Callable

from torch import Tensor

from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.specs.recurrent import ConvCall, Decay, GatedNormCall, Gating, RecurrenceCall, Slots
from narrowcast.runtime import dispatch
from narrowcast.runtime.selection import serving_entries
from narrowcast.targets import target_of

__all__ = ["Decay", "Gating", "Slots"]

Run = Callable[[Call], None]


def has_kernels(x: Tensor) -> bool:
    """For its type and device. The twin takes a prompt a token at a time, which is slower than a model's own code."""
    formats = (PLAIN_FORMATS[x.dtype],) * 2
    return not serving_entries(RecurrenceCall.op, formats, target_of(x.device))[0].is_reference


def short_conv(
    states: Tensor, slots: Slots, x: Tensor, weight: Tensor, bias: Tensor | None, run: Run = dispatch.run
) -> Tensor:
    """The weight is nn.Conv1d's, [channels, 1, width]."""
    out = x.new_empty(x.shape)
    run(ConvCall(_tokens(x), weight[:, 0].contiguous(), bias, states, slots, out[0]))
    return out


def recurrence(
    states: Tensor,
    slots: Slots,
    x: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    skip: Tensor | None,
    decay: Decay,
    run: Run = dispatch.run,
) -> Tensor:
    out = x.new_empty((1, x.shape[1], states.shape[1] * states.shape[2 if beta is None else 3]))
    beta = None if beta is None else _tokens(beta.to(x.dtype))
    run(RecurrenceCall(x[0].contiguous(), _tokens(dt.to(x.dtype)), beta, skip, decay, states, slots, out[0]))
    return out


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, gating: Gating, run: Run = dispatch.run
) -> Tensor:
    out = x.new_empty(x.shape)
    run(GatedNormCall(x[0].contiguous(), _tokens(gate.to(x.dtype)), weight, eps, group, gating, out[0]))
    return out


def _tokens(x: Tensor) -> Tensor:
    return x[0] if x.stride(2) == 1 else x[0].contiguous()
