"""The gradients of a gated activation, in one pass on any GPU. Inductor's two kernels for them take thrice as long."""

import triton
import triton.language as tl

from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.gate_gradient import GateGradientCall
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: GateGradientCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    args = (call.x, call.shares, call.gradient, call.for_x, call.for_shares, call.gradient.shape[1], tile.k)
    return [Launch(gate_gradient, call.rows, args, {"num_warps": tile.warps})]


@triton.jit
def gate_gradient(
    x: tl.tensor,
    shares: tl.tensor,
    gradient: tl.tensor,
    for_x: tl.tensor,
    for_shares: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    share, products = tl.load(shares + row), tl.zeros([COUNT], tl.float32)
    for first in range(0, SIZE, COUNT):
        cols = first + tl.arange(0, COUNT)
        at, inside = row * (2 * SIZE) + cols, cols < SIZE
        gate, up = tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(x + at + SIZE, inside, 0.0).to(tl.float32)
        given = tl.load(gradient + row * SIZE + cols, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        products += given * (gate * sigmoid * up)
        tl.store(for_x + at, given * share * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(for_x + at + SIZE, given * share * gate * sigmoid, inside)
    tl.store(for_shares + row, tl.sum(products))
