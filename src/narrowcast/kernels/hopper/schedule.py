"""Choose a tile and a stream-K split from a cost model, so that no shape needs tuning."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.entry import Tile

MIN_STEP = 128  # two chunks, so that their operand registers alternate

# Measured on an H100, in microseconds. By tile (m, n): 128 columns of K for a block alone on
# its processor, and for each of two blocks that share one (None: two do not fit).
_STEP_COST = {
    (16, 64): (0.20, 0.15),
    (16, 128): (0.32, 0.28),
    (64, 64): (0.26, 0.24),
    (64, 128): (0.43, 0.40),
    (128, 64): (0.39, None),
    (128, 128): (0.65, None),
    (256, 128): (1.17, None),
}
_WEIGHTS_PER_MICROSECOND = 5.3e6
_SPLIT_COST, _SPLIT_COST_PER_VALUE, _PART_COST_PER_VALUE = 1.6, 1.5e-4, 5e-5


class Schedule(NamedTuple):
    """See stream_k.py for what these mean."""

    cost: float
    blocks: int
    tiles: int
    steps: int
    split_tiles: int
    share: int


@functools.lru_cache(maxsize=4096)
def best_tile(m: int, n: int, k: int, tiles: tuple[Tile, ...], processors: int) -> Tile:
    return min(tiles, key=lambda tile: best_schedule(m, n, k, tile, processors).cost)


@functools.lru_cache(maxsize=4096)
def best_schedule(m: int, n: int, k: int, tile: Tile, processors: int) -> Schedule:
    return min(schedules(m, n, k, tile, processors))


def schedules(m: int, n: int, k: int, tile: Tile, processors: int) -> Iterator[Schedule]:
    step = max(tile.k, MIN_STEP)
    tiles, steps = ceil_div(m, tile.m) * ceil_div(n, tile.n), ceil_div(k, step)
    for resident, step_cost in enumerate(_STEP_COST.get((tile.m, tile.n), (1, 1)), 1):
        if step_cost is None:
            continue
        room = resident * processors
        leftover = tiles % room
        splits = [(0, steps)]
        if leftover:
            splits.append((leftover, ceil_div(leftover * steps, room)))
            splits += [(leftover, ceil_div(steps, parts)) for parts in (2, 3, 4, 6, 8) if leftover * parts <= room]
        for split_tiles, share in dict.fromkeys(splits):
            blocks = ceil_div(tiles * steps, share) if split_tiles == tiles else min(room, tiles)
            if split_tiles and share == steps:
                continue
            longest = ceil_div(tiles - split_tiles, room) * steps + (share if split_tiles else 0)
            cost = max(longest * resident * step_cost * step / 128, n * k / _WEIGHTS_PER_MICROSECOND)
            if split_tiles:
                values = tile.m * tile.n
                publishes = 1 if steps % share == 0 else 2
                cost += publishes * (_SPLIT_COST + values * _SPLIT_COST_PER_VALUE)
                cost += ceil_div(steps, share) * values * _PART_COST_PER_VALUE
            yield Schedule(cost, blocks, tiles, steps, split_tiles, share)
