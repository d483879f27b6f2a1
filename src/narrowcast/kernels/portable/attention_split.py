"""Device code that shares long contexts among thread blocks, and merges their results.

The blocks of one head and one tile of queries form a column of the grid. A column has a block for each row of the
batch, and `spare` more, which the rows share by their lengths. Nobody waits for anybody: the last block of a row to
arrive merges the parts, in their own order, so the result is deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Arrival counters live in uninitialised scratch memory, so that a call needs no memset. A word counts only while its
# upper 48 bits hold this tag, which the last arrival erases. Old memory holds it with probability 2^-48.
COUNTER_TAG = tl.constexpr(0x4C2F_A85B_91D7)
LOWEST = tl.constexpr(-1e30)  # the largest score so far, before any: finite, so that differences are never NaN


class Batch(NamedTuple):
    lengths: tl.tensor
    starts: tl.tensor
    has_starts: tl.tensor
    rows: tl.tensor
    capacity: tl.tensor
    window: tl.tensor
    spare: tl.tensor


class Share(NamedTuple):
    """A block is part `index` of up to `most` that work on one row."""

    row: tl.tensor
    start: tl.tensor
    length: tl.tensor
    index: tl.tensor
    most: tl.tensor


class Stretch(NamedTuple):
    """A block's positions, and how many parts there really are."""

    first: tl.tensor
    end: tl.tensor
    parts: tl.tensor


@triton.jit
def _bounds(batch: Batch, rows: tl.tensor) -> tl.tuple:
    """Volatile, since a look before the previous kernel has ended must leave no stale copy in L1."""
    exists = rows < batch.rows
    lengths = tl.load(batch.lengths + rows, exists, 0, volatile=True)
    starts = tl.load(batch.starts + rows, exists & (batch.has_starts != 0), 0, volatile=True)
    return tl.minimum(tl.maximum(starts, 0), batch.capacity), tl.minimum(tl.maximum(lengths, 0), batch.capacity)


@triton.jit
def even_row(batch: Batch, place: tl.tensor) -> tl.tensor:
    return place // (1 + batch.spare)


@triton.jit
def share_of(batch: Batch, place: tl.tensor, ROWS: tl.constexpr) -> Share:
    """For the block at `place` in its column. With ROWS = 0, each row has `spare` blocks to itself."""
    if ROWS == 0:
        row = even_row(batch, place)
        start, length = _bounds(batch, row)
        return Share(row, start, length, place - row * (1 + batch.spare), 1 + batch.spare)
    else:
        rows = tl.arange(0, ROWS)
        starts, lengths = _bounds(batch, rows)
        used = tl.minimum(tl.maximum(lengths - starts, 0), batch.window).to(tl.float32)
        # The excess keeps a whole share from being rounded down.
        counts = 1 + (used * ((batch.spare + 0.01) / tl.maximum(tl.sum(used), 1.0))).to(tl.int32)
        indices = place - (tl.cumsum(counts, 0) - counts)
        is_mine = (indices >= 0) & (indices < counts) & (rows < batch.rows)
        # A block that is left over finds no row, and gets a `most` of 0.
        return Share(
            tl.max(tl.where(is_mine, rows, 0)),
            tl.max(tl.where(is_mine, starts, 0)),
            tl.max(tl.where(is_mine, lengths, 0)),
            tl.max(tl.where(is_mine, indices, 0)),
            tl.max(tl.where(is_mine, counts, 0)),
        )


@triton.jit
def stretch_of(share: Share, first: tl.tensor, end: tl.tensor, UNSPLIT: tl.constexpr, LEAST: tl.constexpr) -> Stretch:
    """Cut the positions `first` to `end` into equal parts, but no more than it takes to bring them down to LEAST."""
    span, parts = end - first, tl.minimum(share.most, 1)
    if (span > UNSPLIT) & (share.most > 1):
        size = tl.cdiv(span, tl.minimum(share.most, tl.cdiv(span, LEAST)))
        first, parts = first + share.index * size, tl.cdiv(span, size)
        end = tl.minimum(first + size, end)
    return Stretch(first, end, parts)


@triton.jit
def claim(counter: tl.tensor, old: tl.tensor) -> None:
    """Start a counter, which held `old` some time ago, at zero, unless another block already has."""
    tl.atomic_cas(counter, old, tl.where(old >> 16 == COUNTER_TAG, old, COUNTER_TAG << 16), sem="relaxed")


@triton.jit
def arrives_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    tl.debug_barrier()  # so that one thread's release covers the stores of all
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") & 0xFFFF == parts - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def publish(partials: tl.tensor, means: tl.tensor, log_totals: tl.tensor, KEPT: tl.constexpr) -> None:
    """A block's scratch holds the first KEPT rows of its result, then the logarithms of their weights."""
    SIZE: tl.constexpr = means.shape[1]
    rows, start = tl.arange(0, means.shape[0])[:, None], partials + tl.program_id(0) * (KEPT * (SIZE + 4))
    tl.store(start + (rows * SIZE + tl.arange(0, SIZE)[None, :]), means, rows < KEPT)
    tl.store(start + KEPT * SIZE + rows, log_totals, rows < KEPT)


@triton.jit
def merged(
    partials: tl.tensor,
    first_block: tl.tensor,
    columns: tl.tensor,
    parts: tl.tensor,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """The weighted sums, the score that has weight 1 and the weights' total, as if one block had done all parts."""
    rows, at = tl.arange(0, KEPT)[:, None], tl.arange(0, SIZE)[None, :]
    sums, total = tl.zeros([KEPT, SIZE], tl.float32), tl.zeros([KEPT, 1], tl.float32)
    largest = tl.full([KEPT, 1], LOWEST, tl.float32)
    for first in tl.range(0, parts, AT_ONCE, num_stages=1):
        means: tl.tuple = ()
        log_totals: tl.tuple = ()
        new_largest, start = largest, partials + (first_block + first * columns) * (KEPT * (SIZE + 4))
        mean_at, log_total_at = start + (rows * SIZE + at), start + KEPT * SIZE + rows
        for i in tl.static_range(AT_ONCE):
            offset, exists = i * columns * (KEPT * (SIZE + 4)), i < parts - first
            means += (tl.load(mean_at + offset, exists, 0.0, cache_modifier=".cg"),)
            log_totals += (tl.load(log_total_at + offset, exists, float("-inf"), cache_modifier=".cg"),)
        for i in tl.static_range(AT_ONCE):
            new_largest = tl.maximum(new_largest, log_totals[i])
        decay = tl.exp2(largest - new_largest)
        sums, total, largest = sums * decay, total * decay, new_largest
        for i in tl.static_range(AT_ONCE):
            weight = tl.exp2(log_totals[i] - largest)
            sums, total = tl.fma(means[i], weight, sums), total + weight
    return sums, largest, total
