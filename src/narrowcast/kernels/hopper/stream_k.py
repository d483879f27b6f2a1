"""Stream-K: share a matmul evenly among a fixed number of thread blocks, and add up the tiles they split.

A tile takes `steps` steps along K. The first `split_tiles` tiles form one run of steps, of which
every block takes `share`; the other tiles are dealt out whole. A block does its split work first,
so that adding the parts up rarely delays the kernel's end.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.hopper.compat import barrier

# Arrival counters live in uninitialised scratch memory, so that a call needs no memset and shares
# no state with other streams or graphs. A word counts only while its upper 48 bits hold this tag,
# which the last arrival erases. Old memory holds it with probability 2^-48.
COUNTER_TAG = gl.constexpr(0x6B1D_93E5_C7A9)


class Schedule(NamedTuple):
    tiles: gl.tensor
    steps: gl.tensor
    split_tiles: gl.tensor
    share: gl.tensor


@gluon.jit
def schedule_for(tiles: gl.tensor, steps: gl.tensor, most_parts: gl.tensor) -> Schedule:
    """Split the last round's tiles evenly among the blocks that it would leave idle."""
    leftover = tiles % gl.num_programs(0)
    share = gl.cdiv(steps, gl.minimum(gl.num_programs(0) // gl.maximum(leftover, 1), most_parts))
    return Schedule(tiles, steps, gl.where(share < steps, leftover, 0), share)


@gluon.jit
def _split_steps(schedule: Schedule) -> gl.tensor:
    left = schedule.split_tiles * schedule.steps - gl.program_id(0) * schedule.share
    return gl.maximum(gl.minimum(left, schedule.share), 0)


@gluon.jit
def total_steps(schedule: Schedule) -> gl.tensor:
    whole_tiles = gl.cdiv(schedule.tiles - schedule.split_tiles - gl.program_id(0), gl.num_programs(0))
    return _split_steps(schedule) + whole_tiles * schedule.steps


@gluon.jit
def locate(schedule: Schedule, done: gl.tensor) -> gl.tuple:
    """After `done` steps, this block's tile, its next step in it, and how many steps it stays there."""
    split_left = _split_steps(schedule) - done
    is_split = split_left > 0
    position = gl.where(is_split, gl.program_id(0) * schedule.share + done, -split_left)
    index = position // schedule.steps
    step = position - index * schedule.steps
    tile = gl.where(is_split, index, schedule.split_tiles + gl.program_id(0) + index * gl.num_programs(0))
    return tile, step, gl.minimum(schedule.steps - step, gl.where(is_split, split_left, schedule.steps))


@gluon.jit
def _first_block(schedule: Schedule, tile: gl.tensor) -> gl.tensor:
    return tile * schedule.steps // schedule.share


@gluon.jit
def claim_counters(schedule: Schedule, counters: gl.tensor) -> None:
    """Start the counters of this block's split tiles at zero, unless another block already has."""
    tile, _, count = locate(schedule, 0)
    splits_first, splits_second = count < schedule.steps, count < _split_steps(schedule)
    first, second = counters + _first_block(schedule, tile), counters + gl.program_id(0)
    old_first = gl.load(first, mask=splits_first, other=0, volatile=True)
    old_second = gl.load(second, mask=splits_second, other=0, volatile=True)
    if splits_first:
        _claim(first, old_first)
    if splits_second:
        _claim(second, old_second)


@gluon.jit
def _claim(counter: gl.tensor, old: gl.tensor) -> None:
    gl.atomic_cas(counter, old, gl.where(old >> 16 == COUNTER_TAG, old, COUNTER_TAG << 16), sem="relaxed")


@gluon.jit
def combine(schedule: Schedule, tile: gl.tensor, acc: gl.tensor, partials: gl.tensor, counters: gl.tensor) -> gl.tuple:
    """Publish this block's part of a tile. The last block to arrive gets the sum and True.

    Nobody waits for anybody, and parts are added in block order, so the result is deterministic.
    """
    ROWS: gl.constexpr = acc.shape[0]
    COLS: gl.constexpr = acc.shape[1]
    SIZE: gl.constexpr = ROWS * COLS
    BY_THREAD: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    # Parts in flight at once, as far as registers allow.
    BATCH: gl.constexpr = 4 if 256 * gl.num_warps() >= SIZE else 1
    first = _first_block(schedule, tile)
    last = ((tile + 1) * schedule.steps - 1) // schedule.share
    # A block splits at most two tiles, and they are consecutive, so the tile's parity tells them apart.
    parts = partials + tile % 2 * SIZE + gl.arange(0, SIZE, BY_THREAD)

    # Parts are stored as the registers lie, which makes every access 16 bytes wide and coalesced.
    flat = acc.reshape(ROWS // 16, 2, 8, COLS // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(SIZE)
    gl.store(parts + gl.program_id(0) * (2 * SIZE), gl.convert_layout(flat, BY_THREAD, assert_trivial=True))
    barrier()
    is_last = (gl.atomic_add(counters + first, 1, sem="acq_rel") & 0xFFFF) == last - first
    total = gl.full([SIZE], 0.0, gl.float32, BY_THREAD)
    if is_last:
        gl.store(counters + first, 0)
        for block in range(first, last + 1, BATCH):
            for i in gl.static_range(BATCH):
                total += gl.load(parts + (block + i) * (2 * SIZE), block + i <= last, 0.0, cache_modifier=".cg")
    total = total.reshape(COLS // 8, ROWS // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, COLS)
    return gl.convert_layout(total, acc.type.layout, assert_trivial=True), is_last
