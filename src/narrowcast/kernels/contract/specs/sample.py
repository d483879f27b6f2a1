"""Choosing a token from each row of logits: penalties, temperature, top-k, top-p and min-p, in that order."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.kernels.contract.calls import CanonicalCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import bytes_difference, sample_values

NO_TOKEN = -1  # for a row that is drawn from, if it has NaN or its largest score is infinite


class Rule(NamedTuple):
    """How one row's token is chosen. The filters and the first penalty are transformers', the other two OpenAI's."""

    temperature: float = 0.0  # 0 takes the first of the largest scores, or the first NaN
    top_k: int = 0  # 0 keeps all; ties with the last one stay
    top_p: float = 1.0  # of equal scores, the later token counts as the likelier
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # divides the score of any token so far, or multiplies it if negative
    frequency_penalty: float = 0.0  # is subtracted for each time that the answer has the token
    presence_penalty: float = 0.0  # is subtracted if it has it at all

    @property
    def has_penalty(self) -> bool:
        return self[4:] != (1.0, 0.0, 0.0)


class SampleVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]
    has_rules: bool = True
    size: int = 5008  # of the vocabulary
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class SampleCall(CanonicalCall):
    """The token drawn is the one whose probability over its noise is largest, as in torch.multinomial."""

    op: ClassVar[str] = "sample"
    logits: Tensor  # [rows, vocabulary]. Every tensor is contiguous
    out: Tensor  # int64 [rows]
    rules: Tensor | None = None  # float32 [rows, 7]: a Rule for each; without them, the default
    noise: Tensor | None = None  # float32 like the logits, from an exponential distribution
    counts: Tensor | None = None  # int32 [rows, 2, vocabulary]: of each token in the prompt, and in the answer

    @property
    def device(self) -> torch.device:
        return self.logits.device

    @property
    def formats(self) -> tuple[str, ...]:
        return (format_name(self.logits),)

    @property
    def rows(self) -> int:
        return len(self.logits)

    @property
    def variant(self) -> SampleVariant:
        return SampleVariant(self.op, self.formats, self.rules is not None, self.logits.shape[1])

    @property
    def results(self) -> list[Tensor]:
        return [self.out]


_SAMPLE_RULES = (
    Rule(0.8, 40, 0.9, 0.0, 1.25),
    Rule(0.0, frequency_penalty=9.0),
    Rule(4.0, 0, 0.5),
    Rule(2.0, min_p=0.1),
)


def _sample(variant: SampleVariant, rows: int, device: torch.device) -> SampleCall:
    logits, noise, counts = (sample_values(rows, variant.size, device, seed) for seed in range(3))
    logits = logits.asinh().mul(8).round().div(4).to(device, PLAIN_DTYPES[variant.formats[0]])  # with ties
    call = SampleCall(logits, logits.new_full((rows,), -7, dtype=torch.int64))
    if variant.has_rules:
        call.rules = torch.tensor([_SAMPLE_RULES[row % len(_SAMPLE_RULES)] for row in range(rows)]).to(device)
        call.noise = (noise.abs() + 1e-4).to(device)
        call.counts = torch.stack([counts < -1, counts > 0], 1).to(device, torch.int32)
    return call


SPEC = Spec(
    ops=(SampleCall.op,),
    signature=(),
    typical=SampleVariant,
    sample=_sample,
    shrunk=lambda variant: variant._replace(size=min(variant.size, 4992 + variant.size % 16)),
    difference=bytes_difference,
    why_emulated=lambda formats, target: "it has no narrow operands",
    covering=(SampleVariant(SampleCall.op, ("bf16",)),),
)
