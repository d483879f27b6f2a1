"""Choose a tile and a stream-K split from a cost model, so that no shape needs tuning.

The constants are microseconds, fitted on an H100 to 12 layer shapes at seven values of M.
Over those, the model's choice was on average 2% slower than the best one.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.entry import Tile

MIN_STEP = 128  # two chunks, so that their operand registers alternate

# By tile (m, n): 128 columns of K for a block alone on its processor and, if two fit, for two.
_STEP_COST = {
    (8, 128): (0.315, 0.45),
    (16, 64): (0.23, 0.345),
    (16, 128): (0.32, 0.47),
    (32, 64): (0.26, 0.35),
    (64, 64): (0.32, 0.50),
    (128, 64): (0.43,),
    (128, 128): (0.66,),
    (256, 128): (1.19,),
}
_WEIGHTS_PER_MICROSECOND = 5.35e6
_STORE_COST_PER_VALUE = 5e-5
_PUBLISH_COST, _PUBLISH_COST_PER_VALUE, _ADD_COST_PER_VALUE = 1.9, 1.8e-4, 6e-5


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
    step, values, step_costs = max(tile.k, MIN_STEP), tile.m * tile.n, _STEP_COST[tile.m, tile.n]
    tiles, steps = ceil_div(m, tile.m) * ceil_div(n, tile.n), ceil_div(k, step)
    rooms = [processors * resident for resident in range(1, len(step_costs) + 1)]
    for blocks, split_tiles, share in dict.fromkeys(each for room in rooms for each in _splits(tiles, steps, room)):
        resident, rounds = ceil_div(blocks, processors), ceil_div(tiles - split_tiles, blocks)
        longest = rounds * steps + (share if split_tiles else 0)
        work = longest * step / 128 * step_costs[resident - 1] + rounds * values * _STORE_COST_PER_VALUE
        # A soft maximum: near the memory limit, slack in the arithmetic still helps.
        cost = (work**4 + (n * k / _WEIGHTS_PER_MICROSECOND) ** 4) ** 0.25
        if split_tiles:
            publishes = 2 if steps % share else 1
            cost += publishes * (_PUBLISH_COST + resident * values * _PUBLISH_COST_PER_VALUE)
            cost += ceil_div(steps, share) * values * _ADD_COST_PER_VALUE
        yield Schedule(cost, blocks, tiles, steps, split_tiles, share)


def _splits(tiles: int, steps: int, room: int) -> Iterator[tuple[int, int, int]]:
    """Ways to treat the tiles that do not fill a round of `room` blocks, as (blocks, split tiles, share)."""
    yield min(room, tiles), 0, steps
    leftover = tiles % room
    even_shares = [ceil_div(steps, parts) for parts in (2, 3, 4, 6, 8) if leftover * parts <= room]
    for share in (ceil_div(leftover * steps, room), *even_shares):
        if leftover and share < steps:
            yield (ceil_div(tiles * steps, share) if tiles < room else room), leftover, share
