"""Operands that the ops of a decoding step share."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.samples import sample_values

# Where an RMS norm n rounds to its input's type: w * round(n), round(w * n), and round((1 + w) * n).
NormStyle = Literal["llama", "gpt_oss", "gemma"]
# Which values of a head turn as a pair, of the first R: i and i + R / 2; 2i and 2i + 1; or the latter, with the results
# in the places of the former.
RotaryPairs = Literal["halves", "neighbours", "unzipped"]
GateKind = Literal["clamped", "gelu_tanh", "silu"]


class Norm(NamedTuple):
    """An RMS norm over the last dimension."""

    weight: Tensor
    eps: float
    style: NormStyle = "llama"


class Rotary(NamedTuple):
    """Tables [batch or 1, tokens, R / 2]. They have the heads' type or float32, and each product is rounded to it."""

    cos: Tensor
    sin: Tensor
    pairs: RotaryPairs = "halves"


class NewTokens(NamedTuple):
    """Keys and values [batch, KV heads, tokens, size] to be written at the cache's end, and what precedes that."""

    k: Tensor
    v: Tensor
    rotary: Rotary | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None


class Paging(NamedTuple):
    """Makes caches [pages, KV heads, page size, size], and the tokens of all rows one batch of 1.

    A page's size is a power of two, from 16. The tensors are contiguous. They and the rows' lengths come from the host
    by a copy.
    """

    table: Tensor  # int32 [rows, most pages]: each row's pages, in the order of its positions
    ends: Tensor  # int32 [rows]: where each row's tokens end. The last is the number of tokens
    longest: int  # no row has more tokens. If it is 1, every row has just one


class Router(NamedTuple):
    """How logits become scores, by softmax or sigmoid; which experts those choose; and with what weights."""

    top_k: int
    dtype: torch.dtype  # of the weights
    normalize: bool = True  # whether a token's weights are scaled to sum to 1, before `scale`
    is_sigmoid: bool = False
    # Experts come in groups, and a token takes only from the best. A group counts by its best softmax score, as in
    # DeepSeek V2, or by the sum of its two best sigmoid scores, as in V3.
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0


class Routing(NamedTuple):
    """Tokens dealt out to their experts."""

    rows: Tensor  # [tokens * top_k, hidden], sorted by expert and then by token
    experts: Tensor  # int64 [tokens * top_k]: each row's
    offsets: Tensor  # int32 [experts]: where each one's rows end
    slots: Tensor  # int32 [tokens, top_k]: each token's rows, the best expert's first
    weights: Tensor  # [tokens, top_k]


def sample_norm(style: NormStyle | None, size: int, dtype: torch.dtype, device: torch.device, seed: int) -> Norm | None:
    return style and Norm((sample_values(1, size, device, seed)[0] / 4 + 0.5).to(device, dtype), 1e-6, style)


def token_tensors(cache: Tensor | Parts) -> list[Tensor]:
    """What a cache holds for each token: all but a static scale."""
    if isinstance(cache, Tensor):
        return [cache]
    return cache.tensors if is_scaled_by_token(cache) or not cache.format.has_row_scale else cache.tensors[:-1]


def is_scaled_by_token(cache: Parts) -> bool:
    """Whether writing a token also chooses its float32 scale. Otherwise that scale is static."""
    return cache.format.has_row_scale and cache.tensors[-1].shape == (*cache.shape[:-1], 1)
