"""Device code that finds a row's positions in a paged cache, and its tokens among those of all rows.

A cache without pages counts as one page for each row. Tables and their lengths are never written by a kernel, so
they may be read before the previous one has ended.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.kernels.contract.step_operands import Paging
from narrowcast.targets import Target

_ROWS_AT_ONCE = tl.constexpr(128)


class PageKind(NamedTuple):
    """Compile-time constants."""

    size: int = 0  # positions in a page; 0 without pages
    is_ragged: bool = False  # whether rows bring any number of tokens each
    ptx: bool = False


class Pages(NamedTuple):
    table: tl.tensor
    capacity: tl.tensor  # the positions that a row of the table covers
    known: tl.tuple  # entries that have been read already, each as its index and its page


class Places(NamedTuple):
    """Of some positions: their pages, and where they lie in them."""

    page: tl.tensor
    at: tl.tensor


def page_kind(paging: Paging | None, size: int, target: Target) -> PageKind:
    return PageKind() if paging is None else PageKind(size, paging.longest > 1, target.has("cuda"))


def ragged_tiles(queries: int, rows: int, size: int) -> int:
    """As `find_tile` counts them."""
    return -(-queries // size) + rows - 1


@triton.jit
def _entry(pages: Pages, row: tl.tensor, position: tl.tensor, PAGING: tl.constexpr) -> tl.tuple:
    index, page = tl.minimum(tl.maximum(position, 0), pages.capacity - 1) // PAGING.size, -1
    for known in tl.static_range(len(pages.known)):
        page = tl.where(index == pages.known[known][0], pages.known[known][1], page)
    entry = pages.table + row * (pages.capacity // PAGING.size) + index
    if PAGING.ptx:  # a load that Triton could see would get half of a loop's stages, and leave the cache the other half
        PTX: tl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $2, 0; mov.s32 $0, $2; @p ld.global.s32 $0, [$1]; }"
        return index, tl.inline_asm_elementwise(PTX, "=r,l,r", [entry, tl.cast(page, tl.int32)], tl.int32, True, 1)
    else:
        return index, tl.load(entry, page < 0, page)


@triton.jit
def _page(pages: Pages, row: tl.tensor, position: tl.tensor, PAGING: tl.constexpr) -> tl.tensor:
    return _entry(pages, row, position, PAGING)[1]


@triton.jit
def knowing(pages: Pages, row: tl.tensor, first: tl.tensor, last: tl.tensor, PAGING: tl.constexpr) -> Pages:
    """With the pages of two positions read ahead. A short stretch has no others, and so waits for no table."""
    return Pages(pages.table, pages.capacity, (_entry(pages, row, first, PAGING), _entry(pages, row, last, PAGING)))


@triton.jit
def place_of(pages: Pages, row: tl.tensor, position: tl.tensor, PAGING: tl.constexpr) -> Places:
    if PAGING.size == 0:
        return Places(row, position)
    else:
        return Places(_page(pages, row, position, PAGING), position & PAGING.size - 1)


@triton.jit
def places_from(
    pages: Pages, row: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, PAGING: tl.constexpr
) -> Places:
    """Of COUNT positions, as far as they precede `end`. No page is smaller, so they lie in two at most."""
    if PAGING.size == 0:
        return Places(tl.full([COUNT], 0, tl.int32) + row, first + tl.arange(0, COUNT))
    else:
        at = (first & PAGING.size - 1) + tl.arange(0, COUNT)
        page = tl.where(
            at < PAGING.size,
            _page(pages, row, first, PAGING),
            _page(pages, row, tl.minimum(first + COUNT, end) - 1, PAGING),
        )
        return Places(page, at & PAGING.size - 1)


@triton.jit
def find_tile(ends: tl.tensor, rows: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """A tile's row, that row's first token and number of tokens, and the tile's first query among the row's.

    Each token has GROUP queries. A row begins a new tile, one later than it would if tiles could span rows. So a
    tile may lie past its row's end.
    """
    row = 0
    for first in tl.range(0, rows - 1, _ROWS_AT_ONCE, num_stages=1):
        before = first + tl.arange(0, _ROWS_AT_ONCE)
        first_tiles = tl.load(ends + before, before < rows - 1, 0) * GROUP // SIZE + before + 1
        row += tl.sum(((before < rows - 1) & (first_tiles <= tile)).to(tl.int32))
    begin = tl.load(ends + row - 1, row > 0, 0)
    return row, begin, tl.load(ends + row) - begin, (tile - begin * GROUP // SIZE - row) * SIZE
