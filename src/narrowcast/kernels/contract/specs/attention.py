"""`attention`, which may also write its tokens to the cache first."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import CanonicalCall, Operand, Spec, describe, format_name
from narrowcast.kernels.contract.samples import sums_difference
from narrowcast.kernels.contract.specs import write_cache
from narrowcast.kernels.contract.specs.write_cache import Steps, Stored, WriteCall, WriteVariant, sample_heads
from narrowcast.kernels.contract.step_operands import NewTokens, Paging

# A batch counts as the first of these sizes that holds it. A thread block holds that many lengths in registers.
BATCH_SIZES = (1, 32, 1024)
_SAMPLE_CONTEXT = 530  # enough to be split


class AttentionVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the queries and the keys
    keys: Stored
    values: Stored
    role: str = "token"  # or "prompt"
    kv_heads: int = 2
    group: int = 4  # query heads for each
    batch: int = 1  # for one token, one of BATCH_SIZES; 1 if none holds it
    steps: Steps | None = None  # None if nothing is written
    has_sinks: bool = False
    has_softcap: bool = False
    is_square: bool = False  # a prompt that fills its cache, with no window and no padding
    page: int = 0  # its size; 0 without pages
    has_qv: bool = False

    def __str__(self) -> str:
        return f"{describe(self)} for a {self.role}"


@dataclass(slots=True)
class AttentionCall(CanonicalCall):
    """Causal attention of each row's last tokens. With `new`, those tokens are written to the cache first."""

    op: ClassVar[str] = "attention"
    q: Tensor  # [batch, heads, tokens, size]
    keys: Tensor | Parts  # [batch, KV heads, capacity, size]; no scale block spans tokens
    values: Tensor | Parts
    lengths: Tensor  # int32 [batch]
    out: Tensor  # [batch, tokens, heads, the values' size], contiguous
    scale: float
    starts: Tensor | None = None  # int32 [batch]
    window: int | None = None
    sinks: Tensor | None = None  # [heads]
    softcap: float | None = None
    new: NewTokens | None = None
    paging: Paging | None = None
    # [batch, heads, tokens, the values' size]: queries whose products with the values are added to the scores.
    # In latent attention, the latents are the values and most of each key.
    qv: Tensor | None = None

    def __post_init__(self) -> None:
        if self.window is not None and self.window >= self.capacity:
            self.window = None

    @property
    def capacity(self) -> int:
        return write_cache.capacity_of(self.keys, self.paging)

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.q), format_name(self.keys)

    @property
    def rows(self) -> int:
        """The most tokens that a row brings."""
        return self.q.shape[2] if self.paging is None else self.paging.longest

    @property
    def write(self) -> WriteCall | None:
        return self.new and WriteCall(self.keys, self.values, self.lengths, self.new, self.paging)

    @property
    def variant(self) -> AttentionVariant:
        batch, heads, kv_heads, tokens = len(self.lengths), self.q.shape[1], self.keys.shape[1], self.rows
        return AttentionVariant(
            self.op,
            self.formats,
            write_cache.stored(self.keys),
            write_cache.stored(self.values),
            "token" if tokens == 1 else "prompt",
            kv_heads,
            heads // kv_heads,
            next((size for size in BATCH_SIZES if batch <= size), 1) if tokens == 1 else 1,
            self.new and write_cache.steps_of(self.new),
            self.sinks is not None,
            self.softcap is not None,
            1 < tokens == self.capacity
            and all(each is None for each in (self.window, self.starts, self.paging, self.qv)),
            write_cache.page_size(self.keys, self.paging),
            self.qv is not None,
        )

    @property
    def results(self) -> list[Tensor]:
        return [self.out, *(self.write.results if self.write else [])]


def typical(op: str, formats: tuple[str, ...], size: int = 128) -> AttentionVariant:
    kind = Stored(formats[1], size, by_token=formats[1].endswith(":row"))
    return AttentionVariant(op, formats, kind, kind)


def latent(format: str, role: str, steps: Steps) -> AttentionVariant:
    """With DeepSeek-V2-Lite's sizes."""
    variant = typical(AttentionCall.op, ("bf16", format), 64)
    values = variant.values._replace(size=512)
    return variant._replace(values=values, role=role, kv_heads=1, group=16, steps=steps, page=256, has_qv=True)


def _sample(variant: AttentionVariant, rows: int, device: torch.device) -> AttentionCall:
    tokens = 1 if variant.role == "token" else (rows // variant.group // 16 + 1) * 16
    batch = 1 + max((size for size in BATCH_SIZES if size < variant.batch), default=0)
    batch += bool(variant.page and tokens > 1)
    lengths = [tokens] if variant.is_square else [_SAMPLE_CONTEXT + tokens, *range(tokens + 6, tokens + 5 + batch)]
    written = WriteVariant(
        "", variant.formats, variant.keys, variant.values, variant.kv_heads, variant.steps or Steps(), variant.page
    )
    write, heads = write_cache.sample(written, tokens, device, lengths), variant.kv_heads * variant.group
    batch, _, tokens, _ = write.new.k.shape
    q = sample_heads((batch, heads, tokens, variant.keys.size), PLAIN_DTYPES[variant.formats[0]], device, seed=8)
    out = q.new_full((batch, tokens, heads, variant.values.size), torch.nan)
    call = AttentionCall(
        q, write.keys, write.values, write.lengths, out, 2 * variant.keys.size**-0.5, paging=write.paging
    )
    if variant.is_square:
        call.keys, call.values = write.new.k, write.new.v
    else:
        call.starts, call.window = torch.full_like(write.lengths, 3), _SAMPLE_CONTEXT - 9
    call.sinks = sample_heads((1, 1, 1, heads), q.dtype, device, seed=9).flatten() * 8 if variant.has_sinks else None
    call.softcap, call.new = 2.0 if variant.has_softcap else None, variant.steps and write.new
    if variant.has_qv:
        call.qv = sample_heads((batch, heads, tokens, variant.values.size), q.dtype, device, seed=11)
        call.scale = 2 * (variant.keys.size + variant.values.size) ** -0.5
    return call


def _shrunk(variant: AttentionVariant) -> AttentionVariant:
    is_plain = variant.formats[0] == variant.keys.format == variant.values.format and variant.steps is None
    return variant._replace(batch=min(variant.batch, BATCH_SIZES[1]), is_square=variant.is_square and is_plain)


def _difference(call: AttentionCall, expected: AttentionCall) -> str | None:
    fault = call.write and expected.write and write_cache.difference(call.write, expected.write)
    # A token's heads as one row: a mean of many values can be small by chance.
    return fault or sums_difference(call.out.flatten(2), expected.out.flatten(2))


SPEC = Spec(
    ops=(AttentionCall.op,),
    signature=(Operand("plain", "bf16"), Operand("either")),
    typical=typical,
    sample=_sample,
    shrunk=_shrunk,
    difference=_difference,
    why_emulated=lambda formats, target: "attention never rounds queries to a narrower type",
    covering=(
        typical(AttentionCall.op, ("bf16", "bf16"))._replace(role="prompt"),
        typical(AttentionCall.op, ("bf16", "fp8_e4m3:row"), 64)._replace(role="prompt"),
        typical(AttentionCall.op, ("bf16", "fp8_e4m3:row"), 64)._replace(role="prompt", steps=Steps(64), page=256),
        typical(AttentionCall.op, ("bf16", "bf16"))._replace(steps=Steps(128, "llama", "llama"), page=256),
        typical(AttentionCall.op, ("bf16", "fp8_e4m3:row"), 64)._replace(steps=Steps(64), has_sinks=True),
        typical(AttentionCall.op, ("fp16", "nvfp4"), 64)._replace(batch=32, has_softcap=True),
        latent("bf16", "token", Steps(64, v_norm="llama", pairs="neighbours", rotates_in_float32=True)),
        latent("fp8_e4m3:row", "prompt", Steps(64, v_norm="llama", pairs="unzipped")),
    ),
)
