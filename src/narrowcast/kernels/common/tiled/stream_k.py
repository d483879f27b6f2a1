"""Stream-K: share a matmul evenly among a fixed number of thread blocks, and add up the tiles they split.

A tile takes `steps` steps along K. The first `split_tiles` tiles form one run of steps, of which
every block takes `share`; the other tiles are dealt out whole. A block does its split work first,
so that adding the parts up rarely delays the kernel's end.

In that run a tile has room for `span` steps. Where that is padded to whole shares, no block splits two tiles.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.tiled.compat import barrier
from narrowcast.kernels.common.tiled.schedule import MOST_BLOCKS

# Arrival counters live in uninitialised scratch memory, so that a call needs no memset and shares
# no state with other streams or graphs. A word counts only while its upper 48 bits hold this tag,
# which the last arrival erases. Old memory holds it with probability 2^-48.
COUNTER_TAG = gl.constexpr(0x6B1D_93E5_C7A9)
COUNTER_WORDS = gl.constexpr(2 * MOST_BLOCKS)  # they are int64, and the parts follow them


class Split(NamedTuple):
    tiles: gl.tensor
    steps: gl.tensor
    split_tiles: gl.tensor
    share: gl.tensor
    span: gl.tensor
    most_parts: gl.tensor  # of a tile, where only the device knows how many tiles there are


class Partition(NamedTuple):
    tiles: gl.tensor
    steps: gl.tensor
    split_tiles: gl.tensor
    share: gl.tensor
    span: gl.tensor
    split_steps: gl.tensor  # this block's


@gluon.jit
def partition_of(split: Split) -> Partition:
    tiles, steps, split_tiles, share, span, _ = split
    start = gl.program_id(0) * share
    split_steps = gl.maximum(gl.minimum(split_tiles * span - start, share), 0)
    if span != steps:
        split_steps = gl.minimum(split_steps, steps - start % span)
    return Partition(tiles, steps, split_tiles, share, span, split_steps)


@gluon.jit
def partition_for(tiles: gl.tensor, split: Split) -> Partition:
    """Split the last round's tiles evenly among the blocks that it would leave idle."""
    steps, most_parts, leftover = split.steps, split.most_parts, tiles % gl.num_programs(0)
    share = gl.cdiv(steps, gl.minimum(gl.num_programs(0) // gl.maximum(leftover, 1), most_parts))
    split_tiles, span = gl.where(share < steps, leftover, 0), gl.cdiv(steps, share) * share
    return partition_of(Split(tiles, steps, split_tiles, share, span, most_parts))  # type: ignore[no-any-return]


@gluon.jit
def total_steps(partition: Partition) -> gl.tensor:
    whole_tiles = gl.cdiv(partition.tiles - partition.split_tiles - gl.program_id(0), gl.num_programs(0))
    return partition.split_steps + whole_tiles * partition.steps


@gluon.jit
def locate(partition: Partition, done: gl.tensor) -> gl.tuple:
    """After `done` steps, this block's tile, its next step in it, and how many steps it stays there."""
    split_left = partition.split_steps - done
    is_split = split_left > 0
    position = gl.where(is_split, gl.program_id(0) * partition.share + done, -split_left)
    period = gl.where(is_split, partition.span, partition.steps)
    index = position // period
    step = position - index * period
    tile = gl.where(is_split, index, partition.split_tiles + gl.program_id(0) + index * gl.num_programs(0))
    return tile, step, gl.minimum(partition.steps - step, gl.where(is_split, split_left, partition.steps))


@gluon.jit
def _first_block(partition: Partition, tile: gl.tensor) -> gl.tensor:
    return tile * partition.span // partition.share


@gluon.jit
def claim_counters(partition: Partition, scratch: gl.tensor) -> None:
    """Start the counters of this block's split tiles at zero, unless another block already has."""
    counters = scratch.to(gl.pointer_type(gl.int64))
    tile, _, count = locate(partition, 0)
    splits_first, splits_second = count < partition.steps, count < partition.split_steps
    first, second = counters + _first_block(partition, tile), counters + gl.program_id(0)
    old_first = gl.load(first, mask=splits_first, other=0, volatile=True)
    old_second = gl.load(second, mask=splits_second, other=0, volatile=True)
    if splits_first:
        _claim(first, old_first)
    if splits_second:
        _claim(second, old_second)


@gluon.jit
def _claim(counter: gl.tensor, old: gl.tensor) -> None:
    gl.atomic_cas(counter, old, gl.where(old >> 16 == COUNTER_TAG, old, COUNTER_TAG << 16), sem="relaxed")


@gluon.constexpr_function
def _by_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([4], [32], [warps], [0])


@gluon.jit
def _publish(sums: gl.tensor, start: gl.tensor) -> None:
    """Stored as the registers lie, which makes every access 16 bytes wide and coalesced."""
    ROWS: gl.constexpr = sums.shape[0]
    COLS: gl.constexpr = sums.shape[1]
    LAYOUT: gl.constexpr = _by_thread(gl.num_warps())
    flat = sums.reshape(ROWS // 16, 2, 8, COLS // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(ROWS * COLS)
    gl.store(start + gl.arange(0, ROWS * COLS, LAYOUT), gl.convert_layout(flat, LAYOUT, assert_trivial=True))


@gluon.jit
def _add_published(like: gl.tensor, start: gl.tensor, count: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Each block has room for two tiles, which is the stride."""
    ROWS: gl.constexpr = like.shape[0]
    COLS: gl.constexpr = like.shape[1]
    LAYOUT: gl.constexpr = _by_thread(gl.num_warps())
    # Parts in flight at once, as far as registers allow: four, if a thread has at most eight values of the tile.
    BATCH: gl.constexpr = 4 if 512 * gl.num_warps() >= STRIDE else 1
    total, at = gl.full([ROWS * COLS], 0.0, gl.float32, LAYOUT), start + gl.arange(0, ROWS * COLS, LAYOUT)
    for part in range(0, count, BATCH):
        for i in gl.static_range(BATCH):
            total += gl.load(at + (part + i) * STRIDE, part + i < count, 0.0, cache_modifier=".cg")
    total = total.reshape(COLS // 8, ROWS // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, COLS)
    return gl.convert_layout(total, like.type.layout, assert_trivial=True)


@gluon.jit
def combine(partition: Partition, tile: gl.tensor, sums: gl.tuple, scratch: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Publish this block's part of a tile. The last block to arrive gets the total and True.

    Nobody waits for anybody, and parts are added in block order, so the result is deterministic.
    """
    SIZE: gl.constexpr = SPEC.BN * SPEC.BM
    counters, partials = scratch.to(gl.pointer_type(gl.int64)), scratch + COUNTER_WORDS
    first = _first_block(partition, tile)
    count = (tile * partition.span + partition.steps - 1) // partition.share - first + 1
    # A block splits at most two tiles, and they are consecutive, so the tile's parity tells them apart.
    parts = partials + tile % 2 * SIZE
    for i in gl.static_range(len(sums)):
        _publish(sums[i], parts + gl.program_id(0) * (2 * SIZE) + i * SPEC.BN * SPEC.head)
    barrier()
    is_last = (gl.atomic_add(counters + first, 1, sem="acq_rel") & 0xFFFF) == count - 1
    gl.store(counters + first, 0, mask=is_last)
    totals: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        start = parts + first * (2 * SIZE) + i * SPEC.BN * SPEC.head
        totals += (_add_published(sums[i], start, gl.where(is_last, count, 0), 2 * SIZE),)
    return totals, is_last
