"""Writing new tokens at the end of the caches of keys and values, after their norms and the keys' rotation."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.catalog import PLAIN_DTYPES
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import CanonicalCall, Spec, describe, format_name
from narrowcast.kernels.contract.samples import quantized, sample_values
from narrowcast.kernels.contract.step_operands import (
    NewTokens,
    NormStyle,
    Paging,
    Rotary,
    RotaryPairs,
    is_scaled_by_token,
    sample_norm,
    token_tensors,
)


class Stored(NamedTuple):
    """What kind of cache it is."""

    format: str
    size: int = 128  # of a head
    by_token: bool = False


class Steps(NamedTuple):
    """What is done to new queries, keys and values."""

    rotated: int = 0  # values of a head
    q_norm: NormStyle | None = None
    k_norm: NormStyle | None = None
    v_norm: NormStyle | None = None
    pairs: RotaryPairs = "halves"
    rotates_in_float32: bool = False


class WriteVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of the new tokens, and of the cache of keys
    keys: Stored
    values: Stored
    kv_heads: int = 2
    steps: Steps = Steps()
    page: int = 0  # its size; 0 without pages
    role: str = ""

    def __str__(self) -> str:
        return describe(self)


@dataclass(slots=True)
class WriteCall(CanonicalCall):
    """The new tokens become each row's last. Those that would lie before position 0 are padding, and are left out."""

    op: ClassVar[str] = "write_cache"
    keys: Tensor | Parts  # [batch, KV heads, capacity, size]
    values: Tensor | Parts
    lengths: Tensor  # int32 [batch]
    new: NewTokens
    paging: Paging | None = None

    @property
    def device(self) -> torch.device:
        return self.lengths.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.new.k), format_name(self.keys)

    @property
    def rows(self) -> int:
        return self.new.k.shape[2]

    @property
    def variant(self) -> WriteVariant:
        caches = (stored(self.keys), stored(self.values))
        page = page_size(self.keys, self.paging)
        return WriteVariant(self.op, self.formats, *caches, self.keys.shape[1], steps_of(self.new), page)

    @property
    def results(self) -> list[Tensor]:
        return token_tensors(self.keys) + token_tensors(self.values)


def stored(cache: Tensor | Parts) -> Stored:
    return Stored(format_name(cache), cache.shape[3], isinstance(cache, Parts) and is_scaled_by_token(cache))


def page_size(cache: Tensor | Parts, paging: Paging | None) -> int:
    return 0 if paging is None else cache.shape[2]


def capacity_of(cache: Tensor | Parts, paging: Paging | None) -> int:
    """The most positions that a row can have."""
    return cache.shape[2] * (1 if paging is None else paging.table.shape[1])


def steps_of(new: NewTokens) -> Steps:
    steps = Steps(0, new.q_norm and new.q_norm.style, new.k_norm and new.k_norm.style, new.v_norm and new.v_norm.style)
    if new.rotary is None:
        return steps
    cos, _, pairs = new.rotary
    return steps._replace(rotated=2 * cos.shape[2], pairs=pairs, rotates_in_float32=cos.dtype != new.k.dtype)


def sample_heads(shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Of about one size, so that no score swamps the rest."""
    values = sample_values(shape[0] * shape[1] * shape[2], shape[3], device, seed).tanh()
    return values.view(shape).to(device, dtype)


def sample_cache(kind: Stored, shape: tuple[int, int, int], device: torch.device, seed: int) -> Tensor | Parts:
    if kind.format in PLAIN_DTYPES:
        return sample_heads((*shape, kind.size), PLAIN_DTYPES[kind.format], device, seed)
    drawn_on = device if device.type == "meta" else torch.device("cpu")
    cache = quantized(kind.format, sample_heads((*shape, kind.size), torch.float32, drawn_on, seed), device)
    if (scales := cache.row_scales) is None:
        return cache
    return cache.with_row_scales(scales.contiguous() if kind.by_token else scales.amax())


def _sample_paging(lengths: list[int], tokens: int, page: int, device: torch.device) -> tuple[Paging, int]:
    """With the number of tokens. Pages are out of order, and later rows bring fewer tokens."""
    counts = [max(tokens - 3 * row, 1) for row in range(len(lengths))]
    table = torch.arange(len(lengths) * (max(lengths) // page + 1), dtype=torch.int32).flip(0).view(-1, len(lengths))
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    return Paging(table.T.contiguous().to(device), ends.to(device), tokens), sum(counts)


def sample(variant: WriteVariant, tokens: int, device: torch.device, lengths: list[int] | None = None) -> WriteCall:
    lengths = lengths or [tokens + 9, tokens]
    dtype, steps, batch, heads = PLAIN_DTYPES[variant.formats[0]], variant.steps, len(lengths), variant.kv_heads
    shape, kinds, paging = (batch, heads, max(lengths) // 16 * 16 + 16), (variant.keys, variant.values), None
    if variant.page:
        paging, tokens = _sample_paging(lengths, tokens, variant.page, device)
        shape, batch = (paging.table.numel(), heads, variant.page), 1
    keys, values = (sample_cache(kind, shape, device, seed) for seed, kind in enumerate(kinds))
    k, v = (sample_heads((batch, heads, tokens, kind.size), dtype, device, seed) for seed, kind in enumerate(kinds, 2))
    of_tables = torch.float32 if steps.rotates_in_float32 else dtype
    cos, sin = (sample_heads((batch, 1, tokens, steps.rotated // 2), of_tables, device, seed)[:, 0] for seed in (4, 5))
    norms = (
        sample_norm(steps.q_norm, k.shape[3], dtype, device, 6),
        sample_norm(steps.k_norm, k.shape[3], dtype, device, 7),
        sample_norm(steps.v_norm, v.shape[3], dtype, device, 10),
    )
    new = NewTokens(k, v, Rotary(cos, sin, steps.pairs) if steps.rotated else None, *norms)
    return WriteCall(keys, values, torch.tensor(lengths, dtype=torch.int32).to(device), new, paging)


def difference(call: WriteCall, expected: WriteCall) -> str | None:
    """Token by token. The order of a norm's sum may move a key by a last place, and so a few codes."""
    for name, *caches in (("keys", call.keys, expected.keys), ("values", call.values, expected.values)):
        actual, wanted = (
            codec.dequantize(each.map(Tensor.cpu), torch.float32) if isinstance(each, Parts) else each.cpu().float()
            for each in caches
        )
        if wrong := int((~((actual - wanted).norm(dim=-1) <= 0.1 * wanted.norm(dim=-1))).sum()):
            return f"has {wrong} {name} wrong"
    return None


def _typical(op: str, formats: tuple[str, ...]) -> WriteVariant:
    return WriteVariant(op, formats, Stored(formats[1]), Stored(formats[1]))


SPEC = Spec(
    ops=(WriteCall.op,),
    signature=(),
    typical=_typical,
    sample=sample,
    shrunk=lambda variant: variant,
    difference=difference,
    why_emulated=lambda formats, target: "it rounds by float32 arithmetic",
    covering=(
        WriteVariant(
            WriteCall.op, ("bf16", "nvfp4"), Stored("nvfp4", 64, True), Stored("fp8_e4m3:tensor", 64), page=256
        ),
    ),
)
