"""Where a tile of a tuned matmul lies in its operands.

On Hopper a small problem may be folded, to give every processor two busy warpgroups without splitting tiles
between blocks. In fragment order a strip's two halves along K read as two strips of half the length.
A tile multiplies both by both halves of x, and keeps the two products that belong together.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.groups import read_tile

# Rows of x that blocks running together share in L2.
GROUP_ROWS = gl.constexpr(1024)


class Problem(NamedTuple):
    table: gl.tensor  # of common/groups.py, or None
    m: gl.tensor
    n: gl.tensor
    out_cols: gl.tensor
    first_row: gl.tensor  # another launch does those before it
    row_tiles: gl.tensor
    fold: gl.tensor  # K / 2 if it is folded, and n then counts each strip twice; else 0


class Place(NamedTuple):
    expert: gl.tensor
    row: gl.tensor
    end_row: gl.tensor
    col: gl.tensor  # of the output


@gluon.jit
def with_row_tiles(problem: Problem, row_tiles: gl.tensor) -> Problem:
    return Problem(problem.table, problem.m, problem.n, problem.out_cols, problem.first_row, row_tiles, problem.fold)


@gluon.jit
def position_of(problem: Problem, tile: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Which tile of rows it belongs to, and its first column."""
    COLS: gl.constexpr = SPEC.BN // SPEC.sides
    row_tile, col_tile = tile * 0, tile
    if SPEC.is_grouped and SPEC.BM <= 64:  # such tiles share no weights, and reading one expert at a time is 2% faster
        row_tile = tile // gl.cdiv(problem.out_cols, COLS)
        col_tile = tile - row_tile * gl.cdiv(problem.out_cols, COLS)
    elif problem.row_tiles > 1:  # spares small M three divisions on its critical path
        GROUP: gl.constexpr = GROUP_ROWS // SPEC.BM
        group_tiles = GROUP * gl.cdiv(problem.out_cols, COLS)
        first = tile // group_tiles * GROUP
        height = gl.minimum(problem.row_tiles - first, GROUP)
        within = tile % group_tiles
        row_tile, col_tile = first + within % height, within // height
    return row_tile, col_tile * COLS


@gluon.jit
def place_of(problem: Problem, tile: gl.tensor, SPEC: gl.constexpr) -> Place:
    row_tile, col = position_of(problem, tile, SPEC)
    if SPEC.is_grouped:
        expert, row, end_row = read_tile(problem.table, row_tile)
        return Place(expert, row, end_row, col)
    else:
        return Place(gl.to_tensor(0), problem.first_row + row_tile * SPEC.BM, problem.m, col)


@gluon.jit
def strip_row(problem: Problem, place: Place, strip: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The first weight row of one of a tile's strips."""
    if SPEC.sides == 2:
        SIDE_STRIPS: gl.constexpr = SPEC.BN // 128
        return place.col + strip // SIDE_STRIPS * problem.out_cols + strip % SIDE_STRIPS * 64
    else:
        return place.col + strip * 64


@gluon.jit
def weight_rows(problem: Problem, place: Place, at: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The weight's rows for rows `at` of a tile. Those past its end repeat the last one."""
    return gl.minimum(strip_row(problem, place, at // 64, SPEC) + at % 64, problem.n - 1)


@gluon.jit
def x_rows(problem: Problem, nominal: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The rows of x that a tile holds in these places.

    TMA fills rows out of bounds very slowly, so a box that would pass the end of x moves back, and repeats some.
    """
    if SPEC.is_grouped or not SPEC.uses_wgmma:
        return nominal
    else:
        start = nominal // SPEC.box_rows * SPEC.box_rows
        return nominal - start + gl.maximum(gl.minimum(start, problem.m - SPEC.box_rows), 0)


@gluon.jit
def out_rows(problem: Problem, place: Place, at: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """For rows `at` of a tile, the output's rows, and whether they are this tile's to write."""
    nominal = place.row + at
    rows = x_rows(problem, nominal, SPEC)
    if SPEC.is_grouped or not SPEC.uses_wgmma:
        return rows, rows < place.end_row
    else:
        return rows, (rows < problem.m) & (rows >= nominal // SPEC.box_rows * SPEC.box_rows)
