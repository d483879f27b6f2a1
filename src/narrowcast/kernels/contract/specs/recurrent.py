"""The parts of a layer that carries a state of fixed size: its short convolution, its recurrence and its gated norm.

The tokens of all rows come one after another, as [tokens, size] with any stride between tokens. Weights, states and
outputs are contiguous.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import CanonicalCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import rounding_difference, sample_values

# norm(x * silu(gate)) as in Mamba 2, norm(x) * silu(gate) as in Qwen 3.5, or norm(x) * sigmoid(gate).
Gating = Literal["before", "after", "sigmoid"]
L2_EPS = 1e-6  # under the root, where the delta rule norms queries and keys
_LONGEST_STEP = 16  # tokens in a row; a pass with more is a prompt's


class Slots(NamedTuple):
    """Where each row's tokens and states are. The tensors are [rows], and come from the host by a copy.

    No slot that a call writes is one that it reads. A row that has only padding writes none.
    """

    ends: Tensor  # int32: where each row's tokens end. The last is the number of tokens
    counts: Tensor  # int32: how many of them are real. The rest are padding, which gets zeros and enters no state
    old: Tensor  # int64: the slot of its state before these tokens. 0 stands for zeros, at the start of a text
    new: Tensor  # int64: the slot for its state after them
    longest: int  # no row has more tokens

    @property
    def role(self) -> str:
        return "token" if self.longest <= _LONGEST_STEP else "prompt"

    def on_the_host(self) -> list[tuple[slice, int, int]]:
        """The real tokens and the two slots of each row that has any."""
        rows = zip([0, *self.ends.tolist()], self.counts.tolist(), self.old.tolist(), self.new.tolist(), strict=False)
        return [(slice(begin, begin + count), old, new) for begin, count, old, new in rows if count]


class Decay(NamedTuple):
    """For each head, a token's step is softplus(dt + bias), and it multiplies the state by exp(-exp(a_log) * step)."""

    a_log: Tensor
    bias: Tensor
    # Of Mamba's step. As in transformers, they do not bind a single token that follows a state.
    least: float = 0.0
    most: float = float("inf")


class ConvVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the tokens and of the weight
    channels: int = 384
    width: int = 4
    has_bias: bool = False
    role: str = "token"

    def __str__(self) -> str:
        return describe(self)


class RecurrenceVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the tokens and of a_log
    is_delta: bool = True
    heads: int = 2
    key_heads: int = 1
    key_size: int = 128
    value_size: int = 64
    role: str = "token"

    def __str__(self) -> str:
        return describe(self)

    @property
    def starts(self) -> tuple[int, int, int]:
        """Of the queries, keys and values among a token's channels. Mamba calls them C, B and x."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return (0, keys, 2 * keys) if self.is_delta else (values + keys, values, 0)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


class GatedNormVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the tokens and of the weight
    size: int = 384
    group: int = 128
    weights: int = 128
    gating: Gating = "after"
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


class _OnTokens(CanonicalCall):
    __slots__ = ()
    out: Tensor

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def rows(self) -> int:
        return len(self.out)


@dataclass(slots=True)
class ConvCall(_OnTokens):
    """SiLU of a causal convolution of each channel by itself."""

    op: ClassVar[str] = "short_conv"
    x: Tensor
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    states: Tensor  # [slots, channels, width], of x's type: a text's last inputs
    slots: Slots
    out: Tensor

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.weight)

    @property
    def variant(self) -> ConvVariant:
        channels, width = self.weight.shape
        return ConvVariant(self.op, self.formats, channels, width, self.bias is not None, self.slots.role)

    @property
    def results(self) -> list[Tensor]:
        return [self.out, self.states]


@dataclass(slots=True)
class RecurrenceCall(_OnTokens):
    """For each token and head, the state S decays, gains the outer product of k and u, and gives q S.

    With `beta` it is the gated delta rule: u = sigmoid(beta) * (v - k S), k has length 1, and q has 1 / sqrt(its size).
    With `skip` it is Mamba 2: u = step * v, and skip * v is added to the output.
    """

    op: ClassVar[str] = "recurrence"
    x: Tensor  # contiguous: queries, keys and values, as the variant's `starts` say. Neighbouring heads share q and k
    dt: Tensor  # [tokens, heads], of x's type
    beta: Tensor | None  # likewise
    skip: Tensor | None  # [heads]
    decay: Decay
    states: Tensor  # float32 [slots, heads, key size, value size]. Mamba has the last two the other way round
    slots: Slots
    out: Tensor  # [tokens, heads * value size]

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.decay.a_log)

    @property
    def variant(self) -> RecurrenceVariant:
        is_delta, heads = self.beta is not None, self.states.shape[1]
        key_size, value_size = self.states.shape[2:] if is_delta else self.states.shape[:1:-1]
        key_heads = (self.x.shape[1] - heads * value_size) // (2 * key_size)
        sizes = (heads, key_heads, key_size, value_size)
        return RecurrenceVariant(self.op, self.formats, is_delta, *sizes, self.slots.role)

    @property
    def results(self) -> list[Tensor]:
        return [self.out, self.states]


@dataclass(slots=True)
class GatedNormCall(_OnTokens):
    """An RMS norm of each `group` values, rounded as Llama's, with a gate."""

    op: ClassVar[str] = "gated_norm"
    x: Tensor  # contiguous
    gate: Tensor  # like x
    weight: Tensor  # for one group, or for all
    eps: float
    group: int
    gating: Gating
    out: Tensor

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), format_name(self.weight)

    @property
    def variant(self) -> GatedNormVariant:
        return GatedNormVariant(self.op, self.formats, self.x.shape[1], self.group, len(self.weight), self.gating)

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


def _values(format: str, device: torch.device, seed: int, *shape: int) -> Tensor:
    values = sample_values(torch.Size(shape[:-1]).numel(), shape[-1], device, seed)
    return values.view(shape).to(device, PLAIN_DTYPES[format])


def _sample_slots(tokens: int, role: str, device: torch.device) -> Slots:
    """A step, an empty row, and rows whose last token is padding. Every third row starts its text."""
    longest = 3 if role == "token" else max(tokens, _LONGEST_STEP + 1)
    spans = [1, 0, *(min(longest, tokens - begin) for begin in range(1, tokens, longest))]
    counts = [span - (span > 1) for span in spans]
    old = [0 if row % 3 == 1 else 2 * row + 1 for row in range(len(spans))]
    ends, new = list(itertools.accumulate(spans)), [2 * row + 2 for row in range(len(spans))]
    narrow = (torch.tensor(each, dtype=torch.int32, device=device) for each in (ends, counts))
    return Slots(*narrow, torch.tensor(old, device=device), torch.tensor(new, device=device), longest)  # type: ignore[call-arg, arg-type]


def _sample_conv(variant: ConvVariant, rows: int, device: torch.device) -> ConvCall:
    (format, of_weight), shape = variant.formats, (variant.channels, variant.width)
    x, slots = _values(format, device, 0, rows, variant.channels), _sample_slots(rows, variant.role, device)
    bias = _values(of_weight, device, 1, variant.channels) if variant.has_bias else None
    states = _values(format, device, 2, 2 * len(slots.ends) + 1, *shape)
    return ConvCall(x, _values(of_weight, device, 3, *shape), bias, states, slots, torch.full_like(x, torch.nan))


def _sample_recurrence(variant: RecurrenceVariant, rows: int, device: torch.device) -> RecurrenceCall:
    (format, of_decay), heads, slots = variant.formats, variant.heads, _sample_slots(rows, variant.role, device)
    x = _values(format, device, 0, rows, variant.channels).tanh()
    dt, beta = (_values(format, device, seed, rows, heads) for seed in (1, 2))
    a_log, bias, skip = (_values(of_decay, device, seed, heads).tanh() for seed in (3, 4, 5))
    sizes = (variant.key_size, variant.value_size)[:: 1 if variant.is_delta else -1]
    states = _values("fp32", device, 6, 2 * len(slots.ends) + 1, heads, *sizes)
    out = x.new_full((rows, heads * variant.value_size), torch.nan)
    if variant.is_delta:
        return RecurrenceCall(x, dt, beta, None, Decay(a_log - 2, bias), states, slots, out)
    return RecurrenceCall(x, dt, None, skip, Decay(a_log - 2, bias, 0.25, 1.5), states, slots, out)


def _sample_norm(variant: GatedNormVariant, rows: int, device: torch.device) -> GatedNormCall:
    x, gate = (_values(variant.formats[0], device, seed, rows, variant.size) for seed in (0, 1))
    weight = _values(variant.formats[1], device, 2, variant.weights)
    return GatedNormCall(x, gate, weight, 1e-6, variant.group, variant.gating, torch.full_like(x, torch.nan))


_spec = functools.partial(
    Spec,
    signature=(),
    shrunk=lambda variant: variant,
    difference=rounding_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
)
_BF16 = ("bf16", "bf16")
SPECS = (
    _spec(
        ops=(ConvCall.op,),
        typical=ConvVariant,
        sample=_sample_conv,
        covering=(ConvVariant(ConvCall.op, _BF16), ConvVariant(ConvCall.op, _BF16, has_bias=True, role="prompt")),
    ),
    _spec(
        ops=(RecurrenceCall.op,),
        typical=RecurrenceVariant,
        sample=_sample_recurrence,
        covering=(
            RecurrenceVariant(RecurrenceCall.op, _BF16, is_delta=False),
            RecurrenceVariant(RecurrenceCall.op, _BF16, role="prompt"),
        ),
    ),
    _spec(
        ops=(GatedNormCall.op,),
        typical=GatedNormVariant,
        sample=_sample_norm,
        covering=(GatedNormVariant(GatedNormCall.op, _BF16),),
    ),
)
