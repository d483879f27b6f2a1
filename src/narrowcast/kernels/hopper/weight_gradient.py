"""The gradient of each expert's weight on Hopper, from FP8 operands with one scale or one a row.

An expert has few tokens, so a tile takes only some eight steps. Blocks therefore stay, and go from tile to tile: one
warp keeps a ring of slots full, while two warpgroups multiply half a tile each and leave its storing to TMA. The two do
not wait for each other, so one adds a step's product in float32 while the other has the tensor cores.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from narrowcast.formats.catalog import ceil_div
from narrowcast.kernels.common.encoding import row_scale_args
from narrowcast.kernels.common.tiled.compat import tma_load
from narrowcast.kernels.common.tiled.spec import sums_layout
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.weight_gradient import GROUP_MULTIPLE, WeightGradientCall
from narrowcast.kernels.hopper.multiply import in_place
from narrowcast.targets import Target

choose_tile = only_tile
STEP = gl.constexpr(GROUP_MULTIPLE)
PART = gl.constexpr(64)  # the rows of one wgmma; a warpgroup has two such parts of a tile
ROWS, COLS = gl.constexpr(256), gl.constexpr(128)
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def plan(call: WeightGradientCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    (experts, n, k), operands = call.out.shape, (call.gradient, call.x)
    g, x = (each.codes.view(each.format.element.dtype or torch.uint8) for each in operands)
    described = (_described(g, ROWS.value, STEP.value), _described(x, COLS.value, STEP.value))
    out = _described(call.out.view(-1, k), PART.value, COLS.value)
    scales = [arg for each in operands for arg in row_scale_args(each)[:2]]
    tiles = experts * ceil_div(n, ROWS.value) * ceil_div(k, COLS.value)
    constants = (any(each.format.reach == "row" for each in operands), tile.stages - (call.out.element_size() == 4))
    args = (*described, out, *scales, call.offsets, call.rows // GROUP_MULTIPLE, n, k, tiles, *constants)
    options = {"num_warps": tile.warps, "maxnreg": tile.registers}
    return [Launch(hopper_weight_gradient, min(tiles, target.processors or 1), args, options)]


def _described(matrix: Tensor, rows: int, cols: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * matrix.element_size(), rank=2)
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], [rows, cols], layout)


class Problem(NamedTuple):
    offsets: gl.tensor
    steps: gl.tensor  # of all tokens
    n: gl.tensor
    k: gl.tensor
    tiles: gl.tensor


class Place(NamedTuple):
    expert: gl.tensor
    row: gl.tensor
    col: gl.tensor
    start: gl.tensor  # its tokens, as the offsets have them
    end: gl.tensor


class Ring(NamedTuple):
    g: gl.shared_memory_descriptor
    x: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def _place_of(problem: Problem, tile: gl.tensor) -> Place:
    """An expert's tiles follow one another, so its operands come from memory once."""
    across = gl.cdiv(problem.k, COLS)
    each = gl.cdiv(problem.n, ROWS) * across
    expert, within = gl.minimum(tile, problem.tiles - 1) // each, tile % each
    start, end = gl.load(problem.offsets + expert - 1, expert > 0, 0), gl.load(problem.offsets + expert)
    return Place(expert, within // across * ROWS, within % across * COLS, start, end)


@gluon.jit
def _steps_of(problem: Problem, place: Place) -> gl.tuple:
    return gl.maximum(place.start // STEP, 0), gl.minimum(place.end // STEP, problem.steps)


@gluon.jit
def _advance(ring: Ring, slot: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = slot == ring.g.shape[0] - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _produce(g: tma.tensor_descriptor, x: tma.tensor_descriptor, ring: Ring, problem: Problem) -> None:
    slot, phase = 0, 1
    for tile in range(gl.program_id(0), problem.tiles, gl.num_programs(0)):
        place = _place_of(problem, tile)
        first, last = _steps_of(problem, place)
        for step in range(first, last):
            filled = ring.filled.index(slot)
            mbarrier.wait(ring.emptied.index(slot), phase)
            mbarrier.expect(filled, g.block_type.nbytes + x.block_type.nbytes)
            tma_load(g, [place.row, step * STEP], filled, ring.g.index(slot))
            tma_load(x, [place.col, step * STEP], filled, ring.x.index(slot))
            slot, phase = _advance(ring, slot, phase)


@gluon.jit
def _product(ring: Ring, slot: gl.tensor, FIRST: gl.constexpr, zeros: gl.tensor) -> gl.tensor:
    g, x = ring.g.index(slot).slice(FIRST, PART), ring.x.index(slot).permute((1, 0))
    return hopper.warpgroup_mma_wait(0, [hopper.warpgroup_mma(g, x, zeros, use_acc=False, is_async=True)])


@gluon.jit
def _scales_at(scales: gl.tuple, first: gl.tensor, count: gl.tensor, SIZE: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    return gl.load(scales[0] + gl.minimum(first + gl.arange(0, SIZE, L), count - 1) * scales[1])


@gluon.jit
def _consume(
    ring: Ring,
    problem: Problem,
    out: tma.tensor_descriptor,
    staged: gl.shared_memory_descriptor,
    g_scales: gl.tuple,
    x_scales: gl.tuple,
    FIRST: gl.constexpr,  # of this warpgroup's rows in a tile
    BY_ROW: gl.constexpr,
) -> None:
    MMA: gl.constexpr = sums_layout(4, COLS, True)
    zeros = gl.full([PART, COLS], 0.0, gl.float32, MMA)
    g_scale, x_scale = gl.load(g_scales[0]), gl.load(x_scales[0])
    slot, phase, coming = 0, 0, _place_of(problem, gl.program_id(0))
    for tile in range(gl.program_id(0), problem.tiles, gl.num_programs(0)):
        place, coming = coming, _place_of(problem, tile + gl.num_programs(0))
        first, last = _steps_of(problem, place)
        upper, lower = zeros, zeros
        for _ in range(first, last):
            mbarrier.wait(ring.filled.index(slot), phase)
            upper = in_place(upper + _product(ring, slot, FIRST, zeros))
            product = _product(ring, slot, FIRST + PART, zeros)
            mbarrier.arrive(ring.emptied.index(slot))
            lower = in_place(lower + product)
            slot, phase = _advance(ring, slot, phase)
        by_col = (
            _scales_at(x_scales, place.col, problem.k, COLS, gl.SliceLayout(0, MMA))[None, :] if BY_ROW else x_scale
        )
        for part in gl.static_range(2):
            row = place.row + FIRST + part * PART
            by_row = _scales_at(g_scales, row, problem.n, PART, gl.SliceLayout(1, MMA))[:, None] if BY_ROW else g_scale
            values = ((lower if part else upper) * by_row * by_col).to(out.dtype)
            if row < problem.n:
                tma.store_wait(0)
                staged.store(values)
                hopper.fence_async_shared()
                _tma_store(out, [place.expert * problem.n + row, place.col], staged)
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=["g_scale_stride", "x_scale_stride", "steps", "n", "k", "tiles"],
    do_not_specialize_on_alignment=["offsets"],
)
def hopper_weight_gradient(
    g: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    g_scales: gl.tensor,
    g_scale_stride: gl.tensor,
    x_scales: gl.tensor,
    x_scale_stride: gl.tensor,
    offsets: gl.tensor,
    steps: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    tiles: gl.tensor,
    BY_ROW: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    ring = Ring(
        gl.allocate_shared_memory(g.dtype, [SLOTS, ROWS, STEP], g.layout),
        gl.allocate_shared_memory(x.dtype, [SLOTS, COLS, STEP], x.layout),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring.filled.index(slot), count=1)
        mbarrier.init(ring.emptied.index(slot), count=2)
    hopper.fence_async_shared()
    staged = gl.allocate_shared_memory(out.dtype, [2, PART, COLS], out.layout)
    problem, by_g, by_x = Problem(offsets, steps, n, k, tiles), (g_scales, g_scale_stride), (x_scales, x_scale_stride)
    gl.warp_specialize(
        [
            (_consume, (ring, problem, out, staged.index(0), by_g, by_x, gl.constexpr(0), BY_ROW)),
            (_consume, (ring, problem, out, staged.index(1), by_g, by_x, 2 * PART, BY_ROW)),
            (_produce, (g, x, ring, problem)),
        ],
        [4, 1],
        [232, 40],
    )
