"""Dequantize any format on any GPU."""

from torch import Tensor

from narrowcast.kernels.common.dequantize import launch
from narrowcast.kernels.contract.entry import Entry, Tile, least_padded
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.targets import Target


def choose_tile(call: DequantizeCall, entry: Entry, target: Target) -> Tile:
    return least_padded(entry.tiles, call.rows, call.out.shape[-1])


def plan(call: DequantizeCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    source = call.source.as_matrix().map(Tensor.contiguous)
    return [launch(source, call.out.view(source.shape), target, tile, with_row_scales=True)]
