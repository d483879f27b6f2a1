"""For many rows: widen the weight to bf16 one slab at a time, and let the vendor's library multiply."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowcast.kernels.common.slabs import by_slabs
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.contract.specs.recast import RecastCall, recast_call
from narrowcast.kernels.portable import recast
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    """For compiling. A slab of any size needs the same binary."""
    return recast.plan(recast_call(call.weight, "bf16", (range(1),)), entry, target, tile)


def run(call: LinearCall, entry: Entry, target: Target, tile: Tile, start: Callable[[Launch], None]) -> None:
    def multiply(slab: RecastCall, bias: Tensor | None, out: Tensor) -> None:
        assert isinstance(call.x, Tensor) and isinstance(slab.out, Tensor)
        for launch in recast.plan(slab, entry, target, tile):
            start(launch)
        if bias is None:
            torch.mm(call.x, slab.out.T, out=out)
        else:
            torch.addmm(bias, call.x, slab.out.T, out=out)

    by_slabs(call, "bf16", multiply)
