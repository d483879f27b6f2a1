"""LoRA adapters for a few tokens on any GPU, in two launches for all the layers that share an input.

Both are bound by latency, so every block has little to read. A block of `shrink` multiplies a piece of one row of a
layer's A. A block of `expand` adds those pieces up, and multiplies some rows of B.

A tile's m is the most blocks that share the tokens, its n a block's values of B, and its k those of A.
"""

import torch
import triton
import triton.language as tl

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.lora import MOST_LAYERS, LoraCall
from narrowcast.kernels.portable.heads import rounded
from narrowcast.kernels.portable.overlap import let_next_kernel_start, prefetch, wait_for_previous_kernel
from narrowcast.targets import Target

choose_tile = only_tile


def plan(call: LoraCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    (rank, k), count = call.layers[0].a.shape, len(call.layers)
    ys, firsts, seconds, scalings = zip(*(call.layers * MOST_LAYERS)[:MOST_LAYERS], strict=True)
    widths = [len(each.b) for each in call.layers] + [0] * (MOST_LAYERS - count)
    pieces, cols = ceil_div(k, tile.k), tile.n // triton.next_power_of_2(rank)
    sums = firsts[0].new_empty((call.rows, count, pieces, rank), dtype=torch.float32)
    share = ceil_div(call.rows, tile.m)
    tokens, groups = (call.rows, share), ceil_div(call.rows, share)
    tiles = sum(ceil_div(width, cols) for width in widths[: 1 if call.is_gated else None])
    outputs = (*ys, *(y.stride(0) for y in ys), *seconds, *map(float, scalings))
    common = {"LAYERS": count, "RANK": rank, "PIECES": pieces, "OVERLAPS": target.overlaps_launches}
    options = common | {"num_warps": tile.warps} | overlap_options(target)
    return [
        Launch(shrink, groups * count * pieces * rank, (call.x, *firsts, sums, *tokens, k, tile.k), options),
        Launch(expand, groups * tiles, (sums, *outputs, call.out, *tokens, *widths, cols, call.is_gated), options),
    ]


@triton.jit
def _of_layer(layer: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(layer == 0, first, tl.where(layer == 1, second, third))


@triton.jit(do_not_specialize=["tokens", "share"])
def shrink(
    x: tl.tensor,
    a0: tl.tensor,
    a1: tl.tensor,
    a2: tl.tensor,
    sums: tl.tensor,  # [tokens, LAYERS, PIECES, RANK]
    tokens: tl.tensor,
    share: tl.tensor,  # a block's tokens
    K: tl.constexpr,
    PIECE: tl.constexpr,
    LAYERS: tl.constexpr,
    RANK: tl.constexpr,
    PIECES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    SUMS: tl.constexpr = LAYERS * PIECES * RANK
    first, place = tl.program_id(0) // SUMS * share, tl.program_id(0) % SUMS
    row, start = _of_layer(place // (PIECES * RANK), a0, a1, a2) + place % RANK * K, place // RANK % PIECES * PIECE
    prefetch(row + start, tl.where(first == 0, tl.minimum(PIECE, K - start), 0), OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    at = start + tl.arange(0, PIECE)
    factors = tl.load(row + at, at < K, 0.0)
    for token in range(first, tl.minimum(first + share, tokens)):
        inputs = rounded(tl.load(x + token * K + at, at < K, 0.0).to(tl.float32), factors.dtype)
        tl.store(sums + token * SUMS + place, tl.sum(inputs * factors.to(tl.float32)))


@triton.jit
def _rows_of(b: tl.tensor, rows: tl.tensor, height: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
    return tl.load(b + rows[:, None] * RANK + at, (rows[:, None] < height) & (at < RANK), 0.0)


@triton.jit
def _adapted(
    y: tl.tensor, b: tl.tensor, sums: tl.tensor, scaling: tl.tensor, RANK: tl.constexpr, PIECES: tl.constexpr
) -> tl.tensor:
    """Rounded after each step, as eager PyTorch rounds."""
    at, narrow = tl.arange(0, b.shape[1])[None, :], tl.zeros([1, b.shape[1]], tl.float32)
    for piece in tl.static_range(PIECES):
        narrow += tl.load(sums + piece * RANK + at, at < RANK, 0.0)
    change = rounded(tl.sum(b.to(tl.float32) * rounded(narrow, b.dtype), 1), b.dtype)
    return rounded(y.to(tl.float32) + rounded(change * scaling, b.dtype), y.dtype)


@triton.jit(
    do_not_specialize=["stride0", "stride1", "stride2", "tokens", "share"],
    do_not_specialize_on_alignment=["y0", "y1", "y2"],
)
def expand(
    sums: tl.tensor,
    y0: tl.tensor,
    y1: tl.tensor,
    y2: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    scaling0: tl.tensor,
    scaling1: tl.tensor,
    scaling2: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    COLS: tl.constexpr,
    GATED: tl.constexpr,
    LAYERS: tl.constexpr,
    RANK: tl.constexpr,
    PIECES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAPS)
    END0: tl.constexpr = (N0 + COLS - 1) // COLS  # of each layer's tiles
    END1: tl.constexpr = END0 + (N1 + COLS - 1) // COLS
    TILES: tl.constexpr = END0 if GATED else END1 + (N2 + COLS - 1) // COLS
    first, tile = tl.program_id(0) // TILES * share, tl.program_id(0) % TILES
    # For AMD, Triton 3.8 and 3.9 abort if they have to find out for themselves that the layer is always the first.
    layer = 0 if TILES == END0 else (tile >= END0).to(tl.int32) + (tile >= END1).to(tl.int32)
    y, stride = _of_layer(layer, y0, y1, y2), _of_layer(layer, stride0, stride1, stride2)
    b, scaling = _of_layer(layer, b0, b1, b2), _of_layer(layer, scaling0, scaling1, scaling2)
    start, width = (tile - _of_layer(layer, 0, END0, END1)) * COLS, _of_layer(layer, N0, N1, N2)
    ahead = tl.where(first == 0, tl.minimum(COLS, width - start) * RANK, 0)
    prefetch(b + start * RANK, ahead, OVERLAPS)
    if GATED:
        prefetch(b1 + start * RANK, ahead, OVERLAPS)
    wait_for_previous_kernel(OVERLAPS)
    cols = start + tl.arange(0, COLS)
    factors = _rows_of(b, cols, width, RANK)
    if GATED:
        up_factors = _rows_of(b1, cols, width, RANK)
    for token in range(first, tl.minimum(first + share, tokens)):
        own = sums + (token * LAYERS + layer) * (PIECES * RANK)
        values = _adapted(tl.load(y + token * stride + cols, cols < width), factors, own, scaling, RANK, PIECES)
        if GATED:
            up = tl.load(y1 + token * stride1 + cols, cols < width)
            up = _adapted(up, up_factors, own + PIECES * RANK, scaling1, RANK, PIECES)
            values = rounded(values * tl.sigmoid(values), out.dtype.element_ty) * up
        row = out + token * (N0 if GATED else N0 + N1 + N2) + _of_layer(layer, 0, N0, N0 + N1)
        tl.store(row + cols, values, cols < width)
