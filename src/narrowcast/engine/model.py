"""What the engine must know of a model, and the record that it hands to a forward pass."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from narrowcast.ops.latent import Expansion, attend_latents
from narrowcast.ops.recurrent import Slots
from narrowcast.ops.step import Paging, attend, empty_cache


class Heads(NamedTuple):
    """What a layer stores of each token, as keys or as values."""

    number: int
    size: int
    dtype: torch.dtype
    format: str | None = None
    scale: Tensor | None = None  # the checkpoint's; without one, each head of each token gets its own

    def empty(self, pages: int, page_size: int, device: torch.device) -> Tensor:
        return empty_cache((pages, self.number, page_size, self.size), self.dtype, device, self.format, self.scale)


class Layer(NamedTuple):
    """A layer with attention."""

    heads: tuple[Heads, ...]  # keys and values; or with latent attention, the latents and the rotary keys
    window: int | None = None
    is_chunked: bool = False  # as in Llama 4: the text is cut into windows, and a token sees only its own
    expansion: Expansion | None = None  # with latent attention

    def in_pass(self, buffers: list[Tensor], lengths: Tensor, paging: Paging, starts: Tensor) -> "LayerCache":
        return LayerCache(buffers, lengths, paging, starts if self.is_chunked else None, self.expansion)


class LayerCache(NamedTuple):
    """A layer's part of the cache, as one pass reads and writes it."""

    buffers: list[Tensor]  # one for each of its `heads`
    lengths: Tensor  # [rows], with this pass's tokens
    paging: Paging
    starts: Tensor | None  # [rows]: where the chunk begins, in a chunked layer
    expansion: Expansion | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
        """Takes [1, heads, tokens, size] and the options of `ops.step.attend`. Gives [1, tokens, heads, size].

        With latent attention, the operands and options are those of `attend_latents`.
        """
        (first, second), lengths, paging, options["starts"], expansion = self
        q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
        if expansion is None:
            return attend(q, k, v, first, second, lengths, paging, **options)  # type: ignore[arg-type]
        return attend_latents(q, k, v, second, first, lengths, paging, expansion, **options)  # type: ignore[arg-type]


class Batch(NamedTuple):
    """One pass: the next tokens of some sequences, its rows, one row after another."""

    tokens: Tensor  # [tokens]
    vectors: Tensor | None  # [tokens, size]: what the sequences give beside them, such as embeddings
    positions: Tensor  # [tokens]
    offsets: Tensor  # [tokens]: how many tokens precede each in its text, with the text's padding
    wanted: Tensor | None  # the tokens whose logits are needed; None for all
    rows: int
    layers: Mapping[int, LayerCache]
    states: list[Tensor] | None  # [rows, ...] for each of the model's states; None at the start of the texts
    horizon: int
    slots: Slots | None = None  # for a model that takes them. Its `states` are then [slots, ...], and it writes them


class Output(NamedTuple):
    logits: Tensor  # [wanted, vocabulary]
    states: list[Tensor]  # after the pass, unless it has written them
    hidden: Tensor | None = None  # [tokens, size], for a drafter that reads it


def _no_horizon(position: int) -> int:
    return 0


@dataclass(frozen=True)
class Model:
    forward: Callable[[Batch], Output]
    device: torch.device
    layers: Mapping[int, Layer]
    states: tuple[Tensor, ...] = ()  # like one sequence's, for layers that carry a state of fixed size, as Mamba's do
    takes_slots: bool = False  # whether it reads and writes those where they are kept, and knows padding from tokens
    # Which rows may share a pass: any; those with as many tokens; or those that are also as far into their texts.
    rows: Literal["ragged", "even", "aligned"] = "ragged"
    can_capture: bool = True
    resumes: bool = True  # whether it can go on from its states with several tokens at once
    mixes_tokens: bool = False  # whether a surplus token could change a pass's others, as when they share a scale
    # Some rotary frequencies depend on how long the text is. For a text's last position, this gives the least one
    # that has the same frequencies.
    horizon: Callable[[int], int] = _no_horizon
    restarts: bool = False  # whether a text is read again when its horizon moves
    context: int = sys.maxsize  # past this many positions it may fail, so nothing is run there on a guess

    @property
    def attention_chunk(self) -> int | None:
        return next((layer.window for layer in self.layers.values() if layer.is_chunked), None)
