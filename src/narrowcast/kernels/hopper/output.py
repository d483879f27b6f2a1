"""From a finished tile, [weight rows, rows of x], to the output matrix."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.hopper.placement import Place, Problem
from narrowcast.kernels.portable.decode import named_dtype
from narrowcast.kernels.portable.epilogue import Destination, activate, quantize_tile


@gluon.jit
def _store_rows(
    data: gl.tensor, width: gl.tensor, values: gl.tensor, place: Place, first: gl.tensor, end: gl.tensor
) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    rows = place.row + gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    cols = first + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(data + rows.to(gl.int64) * width + cols, values, mask=(rows < place.end_row) & (cols < end))


@gluon.jit
def store_tile(
    sums: gl.tensor,
    out: Destination,
    problem: Problem,
    place: Place,
    E: gl.constexpr,
    OUT: gl.constexpr,
    R: gl.constexpr,
) -> None:
    """Where the epilogue needs shared memory or registers, it takes a few rows of x at a time."""
    HALF: gl.constexpr = sums.shape[1] // 2
    if HALF >= 32 and (E.is_gated or OUT.element != "plain"):
        first, second = gl.split(sums.reshape(sums.shape[0], 2, HALF).permute(0, 2, 1))
        store_tile(first, out, problem, place, E, OUT, R)
        store_tile(second, out, problem, Place(place.expert, place.row + HALF, place.end_row, place.col), E, OUT, R)
    else:
        _store_piece(sums, out, problem, place, E, OUT, R)


@gluon.jit
def _store_piece(
    sums: gl.tensor,
    out: Destination,
    problem: Problem,
    place: Place,
    E: gl.constexpr,
    OUT: gl.constexpr,
    R: gl.constexpr,
) -> None:
    BM: gl.constexpr = sums.shape[1]
    COLS: gl.constexpr = 64 if E.is_gated else sums.shape[0]
    TYPE: gl.constexpr = E.rounds_to
    # A thread holds 16 bytes of plain output, or if there are enough a block of values to quantize.
    RUN: gl.constexpr = 8 if OUT.element == "plain" or E.is_gated else 16
    LANES: gl.constexpr = COLS // RUN
    ROWWISE: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    if E.is_gated:  # the two strips are in different warpgroups, and meet here
        SIDES: gl.constexpr = gl.BlockedLayout([1, RUN, 2], [32 // LANES, LANES, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
        gate, up = gl.split(gl.convert_layout(sums.reshape(2, 64, BM).permute(2, 1, 0), SIDES))
        values = (activate(gate, E) * up).to(named_dtype(TYPE))
    else:
        values = activate(sums, E).to(named_dtype(TYPE)).permute(1, 0)
    values = gl.convert_layout(values, ROWWISE)
    if OUT.element == "plain":
        _store_rows(out.data, problem.out_cols, values, place, place.col, problem.out_cols)
    else:
        cols = place.col + gl.arange(0, COLS, gl.SliceLayout(0, ROWWISE))[None, :]
        data, scales = quantize_tile(gl.where(cols < problem.out_cols, values, 0.0), out, OUT, R)
        _store_rows(out.data, out.width, data, place, place.col // COLS * data.shape[1], out.width)
        if OUT.block_scale != "none":
            _store_rows(out.scales, out.blocks, scales, place, place.col // OUT.block_cols, out.blocks)
