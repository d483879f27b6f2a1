"""Cut the groups of a grouped matmul into tiles of rows, on the device, and zero the rows past the last group.

The table is int32 [1 + tiles, 4]. Its first word counts the tiles; each later line holds a tile's
expert, its first row and its group's end row. A matmul that follows only the table stays in bounds.

Groups that end in a few rows may leave those to a second table, for a kernel with a smaller tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.targets import Target

_NVFP4_SCALE_OF_ZEROS = 0x08
_FEW_EXPERTS = 512  # up to here they share one binary
_VALUES_A_BLOCK, _MAX_BLOCKS = 1 << 17, 512
FILL = tl.constexpr(2048)


def most_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """Every group may end in a partial tile."""
    used = min(rows, experts)
    return used + (rows - used) // tile_rows


def tile_tables(
    offsets: Tensor, out: Tensor | Parts, tile_rows: int, target: Target, leftover_rows: int = 0
) -> tuple[Tensor, Tensor, Launch]:
    """The table, the table of last tiles with at most `leftover_rows` rows, and the launch that fills them."""
    rows, experts = out.shape[0], len(offsets)
    table = offsets.new_empty((1 + most_tiles(rows, experts, tile_rows), 4), dtype=torch.int32)
    leftovers = table.new_empty((1 + experts, 4)) if leftover_rows else table
    data = out.codes if isinstance(out, Parts) else out
    scales: tuple[Tensor | None, int, int] = (None, 0, 0)
    if isinstance(out, Parts) and out.format.reach == "block":
        scales = (out.scales, out.scales.shape[1], _NVFP4_SCALE_OF_ZEROS if out.format.has_global_scale else 0)
    padded = max(_FEW_EXPERTS, triton.next_power_of_2(experts))
    tables = (tile_rows, table, leftover_rows, leftovers)
    args = (offsets, experts, rows, *tables, data, data.shape[1], *scales, padded, target.overlaps_launches)
    options = {"num_warps": 4} | overlap_options(target)
    return (
        table,
        leftovers,
        Launch(cut_groups, min(_MAX_BLOCKS, ceil_div(data.numel(), _VALUES_A_BLOCK)), args, options),
    )


@triton.jit
def read_tile(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    line = table + 4 * (index + 1)
    return tl.load(line), tl.load(line + 1), tl.load(line + 2)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _ends(offsets: tl.tensor, at: tl.tensor, experts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    given = tl.load(offsets + at, mask=(at >= 0) & (at < experts), other=0)
    return tl.associative_scan(tl.minimum(tl.maximum(given, 0), rows), 0, _larger)


@triton.jit
def _write_table(table: tl.tensor, expert: tl.tensor, starts: tl.tensor, ends: tl.tensor, tile_rows: tl.tensor) -> None:
    counts = tl.cdiv(ends - starts, tile_rows)
    firsts = tl.cumsum(counts, 0) - counts
    tl.store(table, tl.sum(counts), mask=tl.program_id(0) == 0)
    index, most = tl.program_id(0), tl.max(counts)
    while index < most:
        lines, exists = table + 4 * (firsts + index + 1), index < counts
        tl.store(lines, expert, mask=exists)
        tl.store(lines + 1, starts + index * tile_rows, mask=exists)
        tl.store(lines + 2, ends, mask=exists)
        index += tl.num_programs(0)


@triton.jit
def _fill_rows(data: tl.tensor, width: tl.tensor, first: tl.tensor, end: tl.tensor, value: tl.tensor) -> None:
    start, stop = first.to(tl.int64) * width + tl.program_id(0) * FILL, end.to(tl.int64) * width
    while start < stop:
        at = start + tl.arange(0, FILL)
        tl.store(data + at, value, mask=at < stop)
        start += tl.num_programs(0) * FILL


@triton.jit(
    do_not_specialize=["experts", "rows", "tile_rows", "leftover_rows"], do_not_specialize_on_alignment=["offsets"]
)
def cut_groups(
    offsets: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    tile_rows: tl.tensor,
    table: tl.tensor,
    leftover_rows: tl.tensor,
    leftovers: tl.tensor,
    data: tl.tensor,
    width: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    SCALE_OF_ZEROS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    expert = tl.arange(0, EXPERTS)
    starts, ends = _ends(offsets, expert - 1, experts, rows), _ends(offsets, expert, experts, rows)
    remainders = (ends - starts) % tile_rows
    leftover_starts = ends - tl.where(remainders <= leftover_rows, remainders, 0)
    _write_table(table, expert, starts, leftover_starts, tile_rows)
    if leftover_rows > 0:
        _write_table(leftovers, expert, leftover_starts, ends, leftover_rows)
    used = tl.max(ends)
    _fill_rows(data, width, used, rows, 0)
    if scales is not None:
        _fill_rows(scales, blocks, used, rows, SCALE_OF_ZEROS)
