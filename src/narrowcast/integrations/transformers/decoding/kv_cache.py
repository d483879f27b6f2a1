"""What a model remembers of a batch of texts, in buffers whose addresses a CUDA graph can keep."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.ops.step import copy_cache, empty_cache, shift_cache

_ALIGNMENT = 16  # of a capacity; any other would compile the kernels again


class Heads(NamedTuple):
    """What a layer stores of each token, as keys or as values."""

    number: int
    size: int
    dtype: torch.dtype
    format: str | None = None
    scale: Tensor | None = None  # the checkpoint's; without one, each head of each token gets its own

    def empty(self, batch: int, capacity: int, device: torch.device) -> Tensor:
        return empty_cache((batch, self.number, capacity, self.size), self.dtype, device, self.format, self.scale)


class Layer(NamedTuple):
    """With latent attention, transformers caches two small tensors and expands them at each step. We keep all four."""

    heads: tuple[Heads, ...]  # keys, values, and then any latents
    window: int | None
    is_chunked: bool  # as in Llama 4: the text is cut into windows, and a token sees only its own
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None


class Track:
    """Where the tokens lie in the buffers of the layers that share a window."""

    def __init__(self, window: int | None, lengths: Tensor) -> None:
        self.window = window
        self.dropped = 0  # the text's first tokens, which the buffers no longer hold; the next two do not count them
        self.lengths = lengths  # with the tokens of the forward pass in progress
        self.starts = torch.zeros_like(lengths)  # each row's padding


class KVCache:
    """Every row has the same length, which counts any padding on its left.

    With `spare`, a layer that has a window holds only that and so many more tokens, and no pass may bring more.
    """

    def __init__(
        self, layers: dict[int, Layer], batch: int, device: torch.device, spare: int = 0, states: Sequence[Any] = ()
    ) -> None:
        self.layers, self.batch, self.device, self.spare = layers, batch, device, spare
        self.buffers: dict[int, list[Tensor]] = {}  # [batch, heads, capacity, size] for each of a layer's `heads`
        self.states = list(states)  # see states.py
        self.rotary_tables: dict[Any, Any] = {}  # see rotary.py
        self.capacity = 0
        self.length = 0  # the tokens before the forward pass in progress
        windows = dict.fromkeys([None, *(layer.window for layer in layers.values() if spare)])
        self.lengths = torch.zeros((len(windows), batch), dtype=torch.int32, device=device)  # the whole text's first
        self._tracks = {window: Track(window, row) for window, row in zip(windows, self.lengths, strict=True)}

    def track(self, index: int) -> Track:
        return self._tracks[self.layers[index].window if self.spare else None]

    def starts(self, index: int, count: int) -> Tensor:
        """Where attention begins for a pass of `count` tokens. Several must all lie in the text's first chunk."""
        layer, track, whole = self.layers[index], self.track(index), self._tracks[None]
        if not layer.is_chunked or layer.window is None or count > 1:
            return track.starts
        earlier_in_chunk = (whole.lengths - 1 - whole.starts) % layer.window
        return torch.maximum(track.lengths - 1 - earlier_in_chunk, track.starts)

    def begin(self, length: int, padding: Tensor | None) -> None:
        """Start a text, whose first `length` tokens the caller is about to write."""
        self.length = length
        for track in self._tracks.values():
            track.dropped = 0
            track.lengths.fill_(length)
            track.starts[:] = 0 if padding is None else padding
            if track.window is not None and length >= track.window:
                self._drop(track, length - (track.window - 1))

    def make_room(self, count: int) -> None:
        """Where a window has reached the end of its buffers, move it to their start."""
        for track in self._tracks.values():
            held = self.length - track.dropped
            if track.window is not None and held + count > self._capacity_of(track, self.capacity):
                first = held - (track.window - 1)
                for index, buffers in self.buffers.items():
                    for buffer in buffers if self.track(index) is track else ():
                        shift_cache(buffer, first, held)
                self._drop(track, first)

    def resize(self, capacity: int) -> None:
        """A layer at a time, so that the old and the new buffers are never all held at once."""
        self.capacity = min(self.capacity, capacity)  # true even if memory runs out half way
        self.rotary_tables.clear()
        for index, layer in self.layers.items():
            if not self.length:
                self.buffers.pop(index, None)
            track = self.track(index)
            buffers = [each.empty(self.batch, self._capacity_of(track, capacity), self.device) for each in layer.heads]
            for new, old in zip(buffers, self.buffers.get(index, ()), strict=False):
                copy_cache(new, old, self.length - track.dropped)
            self.buffers[index] = buffers
        self.capacity = capacity

    def _capacity_of(self, track: Track, capacity: int) -> int:
        if track.window is None:
            return capacity
        enough = track.window + self.spare
        return min(capacity, enough + -enough % _ALIGNMENT)

    @staticmethod
    def _drop(track: Track, count: int) -> None:
        track.dropped += count
        track.lengths.sub_(count)
        track.starts.sub_(count).clamp_(min=0)
