"""What a model remembers of its texts: keys and values in pages, and states in slots.

A text can be appended to, trimmed, and forked to share its start. Nothing that another text may hold is written: a
page is copied first, and a pass puts its states into a new slot.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import foreach_copy
from narrowcast.engine.model import Model
from narrowcast.formats.catalog import ceil_div
from narrowcast.ops.step import cache_tensors

PAGE_SIZE = 256  # the longest step of the attention kernel
_MOST_SLACK = 4  # a cache this many times too large is given up
_MOST_VIEWED = 256  # places


class Pool:
    """Numbered places in some buffers, with a count of each one's holders.

    Place 0 is never handed out. It stands for a page that a text lacks, and takes what padding writes.
    """

    def __init__(self, makers: list[Callable[[int], Tensor]]) -> None:
        self._makers = makers
        self.buffers: list[Tensor] = []
        self.holders: list[int] = [0]
        self.free: list[int] = []
        self._views: dict[int, list[Tensor]] = {}  # by place, the least recently used first

    @property
    def size(self) -> int:
        return len(self.holders) - 1

    def take(self) -> int:
        place = self.free.pop()
        self.holders[place] = 1
        return place

    def share(self, places: Iterable[int]) -> None:
        for place in filter(None, places):
            self.holders[place] += 1

    def release(self, places: Iterable[int]) -> None:
        for place in filter(None, places):
            self.holders[place] -= 1
            if not self.holders[place]:
                self.free.append(place)

    def copy_of(self, place: int) -> int:
        new = self.take()
        # In one launch, since nearly every chat shares the start of a page with an earlier one.
        foreach_copy(self._views_of(new), self._views_of(place))
        self.release([place])
        return new

    @torch.inference_mode(False)
    def _views_of(self, place: int) -> list[Tensor]:
        """Making them takes the host a good part of a GPU's pass, and the same places come up again and again."""
        views = self._views.pop(place, None)
        self._views[place] = views or [each[place] for buffer in self.buffers for each in cache_tensors(buffer)]
        if len(self._views) > _MOST_VIEWED:
            del self._views[next(iter(self._views))]
        return self._views[place]

    @torch.inference_mode(False)  # a later call may be outside it, and could then not write them
    def resize(self, size: int) -> None:
        """Smaller only while it is unused. A buffer at a time, so that the old and the new are never all held."""
        self._views.clear()
        if len(self.free) == self.size:
            self.buffers, self.holders, self.free = [], [0], []
        for index, make in enumerate(self._makers):
            new, kept = make(size + 1), len(self.holders)
            for old in self.buffers[index : index + 1]:
                for target, source in zip(cache_tensors(new), cache_tensors(old), strict=True):
                    target[:kept] = source[:kept]
            self.buffers[index : index + 1] = [new]
        self.free[:0] = range(size, self.size, -1)
        self.holders += [0] * (size - self.size)


class State(NamedTuple):
    length: int  # of the text that led to it
    slot: int


@dataclass(eq=False)
class Text:
    """One sequence's share of the cache."""

    pages: dict[int | None, list[int]]  # by window; 0 for those that have fallen behind it
    states: list[State] = field(default_factory=list)  # the oldest first
    length: int = 0
    horizon: int = 0  # under which it was read


class Cache:
    """With `tokens` it has room for so many. Without, it grows as needed."""

    def __init__(self, model: Model, tokens: int | None = None, page_size: int = PAGE_SIZE) -> None:
        self.model, self.page_size, self.is_bounded = model, page_size, tokens is not None
        self.version = 0  # counts the moves of its buffers, whose addresses graphs hold
        makers: dict[int | None, list[Callable[[int], Tensor]]] = {}
        self._places: dict[int, slice] = {}
        for index, layer in model.layers.items():
            own = makers.setdefault(layer.window, [])
            self._places[index] = slice(len(own), len(own) + len(layer.heads))
            own += (functools.partial(each.empty, page_size=page_size, device=model.device) for each in layer.heads)
        self.pools = {window: Pool(each) for window, each in makers.items()}  # layers with one window share a table
        self.slots = Pool([functools.partial(_stacked, state) for state in model.states])
        for pool in self.pools.values() if tokens is not None else ():
            self._resize(pool, self.pages_for(tokens or 1))

    def buffers(self, layer: int) -> list[Tensor]:
        return self.pools[self.model.layers[layer].window].buffers[self._places[layer]]

    def pages_for(self, length: int) -> int:
        return ceil_div(length, self.page_size)

    @property
    def capacity(self) -> int:
        return min(pool.size for pool in self.pools.values()) * self.page_size

    def expect(self, lengths: list[int], budget: int, keeps_all: bool) -> None:
        """Size an empty cache for texts of these lengths, so that it need not move while they grow."""
        for window, pool in self.pools.items():
            wanted = sum(map(self.pages_for, lengths))
            if window is not None and not keeps_all:
                wanted = min(wanted, len(lengths) * (self.pages_for(window) + 1) + self.pages_for(budget))
            if not wanted <= pool.size <= _MOST_SLACK * max(wanted, self.pages_for(budget)):
                self._resize(pool, wanted)
        wanted = 3 * len(lengths) if self.model.states else 0  # the one to return to, and those of two passes
        if not wanted <= self.slots.size <= _MOST_SLACK * wanted:
            self._resize(self.slots, wanted)

    def new_text(self) -> Text:
        return Text({window: [] for window in self.pools})

    def append(self, text: Text, count: int, skips_behind_windows: bool = False) -> bool:
        """Make room for a pass to write `count` more tokens. False, with nothing changed, if there is none."""
        end, last = text.length + count, text.length // self.page_size
        wanted: dict[int | None, tuple[int, int, bool]] = {}
        for window, pages in text.pages.items():
            pool, skipped = self.pools[window], self._behind(window, end) if skips_behind_windows else 0
            is_shared = last < len(pages) and pool.holders[pages[last]] > 1
            wanted[window] = skipped, self.pages_for(end) - len(pages) - skipped, is_shared
            if (missing := wanted[window][1] + is_shared - len(pool.free)) > 0:
                if self.is_bounded:
                    return False
                self._resize(pool, pool.size + max(missing, pool.size // 4))
        for window, (skipped, new, is_shared) in wanted.items():
            pool, pages = self.pools[window], text.pages[window]
            if is_shared:
                pages[last] = pool.copy_of(pages[last])
            pages += [0] * skipped + [pool.take() for _ in range(new)]
        if self.model.states:
            if not self.slots.free:
                self._resize(self.slots, 2 * self.slots.size + 2)
            text.states.append(State(end, self.slots.take()))
        text.length = end
        return True

    def usable_length(self, text: Text, length: int) -> int:
        """The most of a text's first `length` tokens that it can go on from."""
        length = min(length, text.length)
        if self.model.states:
            length = max((state.length for state in text.states if state.length <= length), default=0)
        needed = (pages[self._behind(window, length) : self.pages_for(length)] for window, pages in text.pages.items())
        return length if all(pages[0] for pages in needed if pages) else 0

    def trim(self, text: Text, length: int) -> None:
        """To `length` tokens at most. What else it loses must be read again."""
        text.length = self.usable_length(text, length)
        kept = self.pages_for(text.length)
        for window, pages in text.pages.items():
            self.pools[window].release(pages[kept:])
            del pages[kept:]
        while text.states and text.states[-1].length > text.length:
            self.slots.release([text.states.pop().slot])

    def fork(self, text: Text, length: int) -> Text:
        """A new text that shares as much as it can of the first `length` tokens."""
        fork = Text({window: pages.copy() for window, pages in text.pages.items()}, text.states.copy(), text.length)
        for window, pages in fork.pages.items():
            self.pools[window].share(pages)
        self.slots.share(state.slot for state in fork.states)
        self.trim(fork, length)
        fork.horizon = text.horizon
        return fork

    def settle(self, text: Text, length: int, keeps_all: bool) -> None:
        """Free what only a trim to fewer than `length` tokens would need."""
        while len(text.states) > 1 and text.states[1].length <= length:
            self.slots.release([text.states.pop(0).slot])
        length = min(length, text.states[0].length if text.states else text.length)
        for window, pages in text.pages.items():
            index = 0 if keeps_all else self._behind(window, length)
            while index and pages[index - 1]:
                index -= 1
                self.pools[window].release([pages[index]])
                pages[index] = 0

    def store(self, layer: int, texts: list[Text], indices: Tensor, rows: list[Tensor]) -> None:
        """Copy from unpaged caches, one for each of the layer's `heads`, that have a row for each text.

        `indices` is [texts, positions]: the index in its text of each of their first positions, or -1.
        """
        pages, places = self._locate(layer, texts, indices)
        for buffer, row in zip(self.buffers(layer), rows, strict=True):
            for target, source in zip(cache_tensors(buffer), cache_tensors(row), strict=True):
                target[pages, :, places] = source[:, :, : indices.shape[1]].transpose(1, 2)

    def load(self, layer: int, texts: list[Text], indices: Tensor, rows: list[Tensor]) -> None:
        """The other way. What a text lacks comes as zeros."""
        pages, places = self._locate(layer, texts, indices)
        for buffer, row in zip(self.buffers(layer), rows, strict=True):
            for source, target in zip(cache_tensors(buffer), cache_tensors(row), strict=True):
                found = source[pages, :, places].masked_fill_((pages == 0)[..., None, None], 0)
                target[:, :, : indices.shape[1]] = found.transpose(1, 2)

    def _locate(self, layer: int, texts: list[Text], indices: Tensor) -> tuple[Tensor, Tensor]:
        lists = [text.pages[self.model.layers[layer].window] for text in texts]
        table = torch.tensor([pages + [0] * (max(map(len, lists)) + 1 - len(pages)) for pages in lists])
        pages = table[torch.arange(len(texts))[:, None], indices // self.page_size]
        return pages.to(self.model.device), (indices % self.page_size).to(self.model.device)

    def _behind(self, window: int | None, length: int) -> int:
        """How many pages the token after `length` others cannot see."""
        return 0 if window is None else max(length + 1 - window, 0) // self.page_size

    def _resize(self, pool: Pool, size: int) -> None:
        self.version += 1
        pool.resize(size)


def _stacked(state: Tensor, slots: int) -> Tensor:
    return state.new_zeros((slots, *state.shape))


def bytes_a_token(model: Model) -> int:
    """Of keys and values."""
    heads = (each._replace(scale=None) for layer in model.layers.values() for each in layer.heads)
    return sum(tensor.nbytes for each in heads for tensor in cache_tensors(each.empty(1, 1, torch.device("meta"))))
