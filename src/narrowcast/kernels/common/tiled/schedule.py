"""Choose a tile and a stream-K split from a cost model, so that no shape needs tuning."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Tile
from narrowcast.stores import remembered

MOST_BLOCKS = 512  # each has a counter in scratch memory
MIN_STEP = 128  # two chunks, so that their operand registers alternate
LEFTOVER_TILE = (64, 128)  # for the few rows by which a group overflows a large tile
_LEFTOVER_ALIGNMENT = 128  # of its first row: no tile loads x in larger boxes
_LEAST_ROWS_BEFORE_LEFTOVER = 256  # after fewer, one larger tile is faster

_LAST_ROUND = 0.25  # what a grouped matmul loses at its end, in rounds of tiles
_LEFTOVER_COST = 3.0
_MOST_PARTS = 8  # of a tile that is split evenly


@dataclass(frozen=True, eq=False)
class Costs:
    """What one kernel's work takes, in microseconds."""

    # By tile (m, n): 128 columns of K for a block alone on its SM, then for two blocks, as far as they fit.
    steps: Mapping[tuple[int, int], tuple[float, ...]]
    bits_read: float  # from memory, in a microsecond
    store: float  # a value of the output
    publish: float  # a block's part of a split tile
    publish_value: float
    add_value: float
    uneven_slowdown: float = 1.0  # where shares do not divide a tile, and blocks split two
    # With a block for each SM and room for two, some share one and leave another idle.
    crowded_slowdown: float = 1.0


class Work(NamedTuple):
    costs: Costs
    tiles: tuple[Tile, ...]  # to choose from
    bits: int  # of a weight's element
    m: int
    n: int
    k: int
    experts: int = 0
    may_split: bool = True
    may_fold: bool = False
    allows_leftovers: bool = False  # only launches that can overlap gain from it
    cast_blocks: int = 0  # of a cast that is still running when this kernel starts


class Schedule(NamedTuple):
    """See stream_k.py for what these mean. With experts, the device finds its own tiles and splits."""

    cost: float
    blocks: int
    tiles: int
    steps: int
    split_tiles: int
    share: int
    span: int
    is_folded: bool = False  # see placement.py
    has_leftovers: bool = False  # the rows after the last whole tile, or groups' last few, go to a second launch


@remembered
def best_tile(work: Work, processors: int) -> Tile:
    return min(work.tiles, key=lambda tile: best_schedule(work, tile, processors).cost)


@remembered
def best_schedule(work: Work, tile: Tile, processors: int) -> Schedule:
    return min(schedules(work, tile, processors))


def can_fold(tile: Tile) -> bool:
    return tile.n == 128 and 16 <= tile.m <= 32


def leftover_of(work: Work, tile: Tile) -> Work:
    """The rows after the last whole tile."""
    return work._replace(m=work.m % tile.m, cast_blocks=0)


def schedules(work: Work, tile: Tile, processors: int) -> Iterator[Schedule]:
    if work.experts:
        yield from _grouped_schedules(work, tile, processors)
        return
    yield from _dense_schedules(work, tile, processors)
    if work.may_fold and can_fold(tile) and 2 * work.m <= tile.m and work.k % 256 == 0:
        folded = work._replace(n=2 * (work.n + -work.n % 64), k=work.k // 2)
        yield from (each._replace(is_folded=True) for each in _dense_schedules(folded, tile, processors))
    leftover = leftover_of(work, tile)
    if (
        tile.m % _LEFTOVER_ALIGNMENT == 0
        and leftover.m
        and work.allows_leftovers
        and work.m > _LEAST_ROWS_BEFORE_LEFTOVER
    ):
        rest = best_schedule(leftover, best_tile(leftover, processors), processors)
        for whole in _dense_schedules(work._replace(m=work.m - leftover.m), tile, processors):
            # The leftover starts on the SMs that these blocks leave idle.
            exposed = max(0.0, rest.cost - _idle_share(whole, processors) * whole.cost)
            yield whole._replace(cost=whole.cost + exposed + _LEFTOVER_COST, has_leftovers=True)


def _idle_share(schedule: Schedule, processors: int) -> float:
    """Of the SMs' time until the busiest block ends, with one block to an SM."""
    rounds = ceil_div(schedule.tiles - schedule.split_tiles, schedule.blocks)
    longest = rounds * schedule.steps + (schedule.share if schedule.split_tiles else 0)
    return max(0.0, 1 - schedule.tiles * schedule.steps / (longest * processors))


def _dense_schedules(work: Work, tile: Tile, processors: int) -> Iterator[Schedule]:
    step, values, step_costs = max(tile.k, MIN_STEP), tile.m * tile.n, work.costs.steps[tile.m, tile.n]
    tiles, steps = ceil_div(work.m, tile.m) * ceil_div(work.n, tile.n), ceil_div(work.k, step)
    rooms = [min(processors * resident, MOST_BLOCKS) for resident in range(1, len(step_costs) + 1)]
    ways = [way for room in rooms for way in _splits(tiles, steps, room) if work.may_split or not way[1]]
    for blocks, split_tiles, share, span in dict.fromkeys(ways):
        # The GPU doubles blocks up on free processors before it puts one beside a cast's.
        resident = min(len(step_costs), ceil_div(blocks + work.cast_blocks, processors))
        rounds = ceil_div(tiles - split_tiles, blocks)
        longest = rounds * steps + (share if split_tiles else 0)
        cost = _time(work, longest * step / 128 * step_costs[resident - 1] + rounds * values * work.costs.store, 1)
        if blocks == processors and resident < len(step_costs):
            cost *= work.costs.crowded_slowdown
        if split_tiles:
            publishes, cost = (2, cost * work.costs.uneven_slowdown) if span % share else (1, cost)
            cost += publishes * (work.costs.publish + resident * values * work.costs.publish_value)
            cost += ceil_div(steps, share) * values * work.costs.add_value
        yield Schedule(cost, blocks, tiles, steps, split_tiles, share, span)


def _grouped_schedules(work: Work, tile: Tile, processors: int) -> Iterator[Schedule]:
    def cost_of(shape: tuple[int, int], row_tiles: float) -> float:
        costs = work.costs.steps[shape]
        rounds = row_tiles * ceil_div(work.n, shape[1]) / (processors * len(costs))
        computing = (rounds + _LAST_ROUND) * (work.k / 128 * costs[-1] + math.prod(shape) * work.costs.store)
        return _time(
            work, computing, min(row_tiles, _expected_tiles(work, work.m)) * (1 + _LAST_ROUND / max(rounds, 1))
        )

    steps, row_tiles = ceil_div(work.k, max(tile.k, MIN_STEP)), _expected_tiles(work, tile.m)
    blocks = min(processors * len(work.costs.steps[tile.m, tile.n]), MOST_BLOCKS)
    tiles = math.ceil(row_tiles) * ceil_div(work.n, tile.n)
    whole = Schedule(cost_of((tile.m, tile.n), row_tiles), blocks, tiles, steps, 0, steps, steps)
    yield whole
    if work.allows_leftovers and tile.m > 2 * LEFTOVER_TILE[0]:
        fewer = _expected_tiles(work, tile.m, LEFTOVER_TILE[0])
        cost = cost_of((tile.m, tile.n), fewer) + cost_of(LEFTOVER_TILE, row_tiles - fewer) + _LEFTOVER_COST
        yield whole._replace(cost=cost, has_leftovers=True)


def _time(work: Work, computing: float, matrices_read: float) -> float:
    """A soft maximum: near the memory limit, slack in the arithmetic still helps."""
    reading = matrices_read * work.n * work.k * (work.bits + 0.5) / work.costs.bits_read
    return float((computing**4 + reading**4) ** 0.25)


def _expected_tiles(work: Work, tile_rows: int, leftover_rows: int = 0) -> float:
    """Tiles of more than `leftover_rows` rows over all experts, if rows choose their expert at random."""
    mean = work.m / work.experts
    sizes, starts = NormalDist(mean, math.sqrt(mean)), range(leftover_rows, min(work.m, int(2 * mean) + 16), tile_rows)
    return work.experts * sum(1 - (sizes.cdf(start + 0.5) if start else math.exp(-mean)) for start in starts)


def _splits(tiles: int, steps: int, room: int) -> Iterator[tuple[int, int, int, int]]:
    """Ways to treat the tiles that do not fill a round of `room` blocks, as (blocks, split tiles, share, span)."""
    yield min(room, tiles), 0, steps, steps
    if leftover := tiles % room:
        in_parts = [ceil_div(steps, parts) for parts in range(2, min(_MOST_PARTS, room // leftover) + 1)]
        ways = [(ceil_div(leftover * steps, room), steps), *((share, steps + -steps % share) for share in in_parts)]
        for share, span in ways:
            if share < steps:
                yield (ceil_div(tiles * span, share) if tiles < room else room), leftover, share, span
