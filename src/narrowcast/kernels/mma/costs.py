"""How much of an SM a tile takes, and what its work costs.

The costs are fitted to 1600 timings of this kernel on an H100. They rank tiles and splits, and `narrowcast tune`
corrects the ranking of tiles for another card.
"""

import functools
import math
from typing import NamedTuple

from narrowcast.kernels.common.tiled.schedule import Costs
from narrowcast.kernels.contract.entry import Tile
from narrowcast.targets import Target

_REGISTERS = 1 << 16  # of an SM
_RESERVED_BYTES = 1 << 10  # of shared memory, for each block


# By tile (m, n), in microseconds for 128 columns: what a block waits however few share its SM, and its use of that SM.
_HALF_BYTE_STEPS = {
    (8, 64): (0.192, 0.137),
    (8, 128): (0.31, 0.252),
    (16, 64): (0.236, 0.154),
    (16, 128): (0.376, 0.298),
    (32, 64): (0.313, 0.224),
    (32, 128): (0.437, 0.415),
    (64, 64): (0.409, 0.39),
    (64, 128): (0.734, 0.698),
    (128, 128): (1.16, 1.23),
}
_BYTE_STEPS = {
    (8, 64): (0.263, 0.219),
    (16, 64): (0.25, 0.251),
    (16, 128): (0.529, 0.516),
    (32, 64): (0.372, 0.315),
    (64, 64): (0.508, 0.469),
    (64, 128): (0.514, 0.958),
    (128, 128): (1.03, 1.39),
}


class RingSize(NamedTuple):
    blocks: int  # on an SM at once
    slots: int


def ring_size(target: Target, tile: Tile, has_half_bytes: bool) -> RingSize:
    """As many blocks as registers allow, if each has room for two slots; then as many slots as fit."""
    assert tile.registers is not None
    bits = 4.5 if has_half_bytes else 8.5  # with its share of a scale
    slot_bytes = int(tile.k * (2 * tile.m + tile.n * bits / 8))
    on_sm = (target.shared_kib << 10) + _RESERVED_BYTES
    blocks = min(_REGISTERS // (32 * tile.warps * tile.registers), on_sm // (2 * slot_bytes + _RESERVED_BYTES)) or 1
    return RingSize(blocks, min(tile.stages, (on_sm // blocks - _RESERVED_BYTES) // slot_bytes))


@functools.cache
def costs_on(target: Target, tiles: tuple[Tile, ...], has_half_bytes: bool) -> Costs:
    def steps(tile: Tile) -> tuple[float, ...]:
        waiting, working = (_HALF_BYTE_STEPS if has_half_bytes else _BYTE_STEPS)[tile.m, tile.n]
        most = ring_size(target, tile, has_half_bytes).blocks
        return tuple(math.hypot(waiting, working * blocks) for blocks in range(1, most + 1))

    return Costs(
        {(tile.m, tile.n): steps(tile) for tile in tiles},
        bits_read=23.6e6,
        store=5.1e-5,
        publish=1.9,
        publish_value=1.9e-4,
        add_value=4.5e-5,
        uneven_slowdown=1.005,  # where the two are level in this model, even shares were 8% faster
    )
