"""The mma.sync matmul: tile choice and launch."""

import torch
import torch.nn.functional as F
from triton.experimental.gluon import language as gl

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.kernels.common.groups import tile_tables
from narrowcast.kernels.common.tiled.arguments import FRAGMENT_GAINS, row_words, shared_arguments, widened, word_cols
from narrowcast.kernels.common.tiled.placement import Problem
from narrowcast.kernels.common.tiled.schedule import MIN_STEP, Schedule, Work, best_schedule, best_tile
from narrowcast.kernels.common.tiled.spec import Spec
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.mma.costs import costs_on, ring_size
from narrowcast.kernels.mma.linear_kernel import Operands, mma_linear
from narrowcast.targets import Target

_ZERO = gl.constexpr(0)  # for what only Hopper has


def choose_tile(call: LinearCall, entry: Entry, target: Target) -> Tile:
    return best_tile(work_of(call, entry, target), target.processors)


def work_of(call: LinearCall, entry: Entry, target: Target) -> Work:
    *experts, n, k = call.weight.shape
    tiles, bits = entry.tiles_for(call.variant, target), call.weight.format.element.bits
    costs = costs_on(target, tiles, _has_half_bytes(call, entry))
    return Work(costs, tiles, bits, call.rows, n, k, sum(experts), may_split=not call.batch_invariant)


def plan(call: LinearCall, entry: Entry, target: Target, tile: Tile, schedule: Schedule | None = None) -> list[Launch]:
    # Any count of SMs gives the same binary.
    schedule = schedule or best_schedule(work_of(call, entry, target), tile, target.processors or 1)
    x, weight, spec, launches, table = call.x, call.weight, _spec(call, entry, target, tile), [], None
    if isinstance(x, Parts):
        x, widening = widened(x, target)
        launches.append(widening)
    elif x.shape[1] % 8:  # rows are copied 16 bytes at a time
        x = F.pad(x, (0, -x.shape[1] % 8))
    if call.offsets is not None:
        table, _, cutting = tile_tables(call.offsets, call.out, tile.m, target)
        launches.append(cutting)
    operands = Operands(
        x,
        x_pieces=x.shape[1] // 8,
        codes=weight.codes.view(torch.int32),
        fragment_scales=weight.scales if spec.in_fragments else None,
        scale_words=None if spec.in_fragments else weight.scales,
        row_length=weight.codes.shape[-2] if spec.in_fragments else weight.shape[-1] // 16,
        row_words=row_words(weight),
    )
    m, out_cols = call.out.shape
    problem = Problem(table, m, weight.shape[-2], out_cols, _ZERO, ceil_div(m, tile.m), _ZERO)
    arguments = shared_arguments(call, target, spec, schedule) | {"operands": operands, "problem": problem}
    options = {"num_warps": tile.warps, "maxnreg": tile.registers}
    return [*launches, Launch(mma_linear, schedule.blocks, (), arguments | options)]


def _has_half_bytes(call: LinearCall, entry: Entry) -> bool:
    """In shared memory, every other code takes a byte."""
    return entry.layout != CANONICAL and call.weight.format.element.bits == 4


def _spec(call: LinearCall, entry: Entry, target: Target, tile: Tile) -> Spec:
    format, in_fragments = call.weight.format, call.layout != CANONICAL
    return Spec(
        uses_wgmma=False,
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        slots=ring_size(target, tile, _has_half_bytes(call, entry)).slots,
        step_slots=ceil_div(MIN_STEP, tile.k),
        sides=2 if call.epilogue == "silu_mul" else 1,
        is_grouped=call.offsets is not None,
        in_fragments=in_fragments,
        word_cols=0 if in_fragments else word_cols(format),
        scale_rows=format.block_rows,
        has_x_scales=isinstance(call.x, Parts) and call.x.row_scales is not None,
        gain=FRAGMENT_GAINS[format.name] if in_fragments else 1.0,
        head=tile.m,
    )
