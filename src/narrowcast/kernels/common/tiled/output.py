"""From a finished tile, [weight rows, rows of x], to the output matrix."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.decode import named_dtype
from narrowcast.kernels.common.epilogue import Destination, activate, quantize_tile
from narrowcast.kernels.common.tiled import stream_k
from narrowcast.kernels.common.tiled.factors import TileFactors, apply_factors
from narrowcast.kernels.common.tiled.placement import Place, Problem, out_rows


@gluon.jit
def _store_rows(
    data: gl.tensor,
    width: gl.tensor,
    values: gl.tensor,
    first: gl.tensor,
    problem: Problem,
    place: Place,
    SPEC: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    rows, is_ours = out_rows(problem, place, gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None], SPEC)
    cols = first + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(data + rows.to(gl.int64) * width + cols, values, mask=is_ours & (cols < width))


@gluon.constexpr_function
def _rowwise(cols: int, run: int, warps: int, sides: int = 1) -> gl.BlockedLayout:
    """A thread holds `run` adjacent columns, from each of the sides."""
    lanes = cols // run
    if sides == 1:
        return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])
    return gl.BlockedLayout([1, run, sides], [32 // lanes, lanes, 1], [warps, 1, 1], [2, 1, 0])


@gluon.jit
def _halves(sums: gl.tensor) -> gl.tuple:
    """By rows of x."""
    return gl.split(sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def _sides(sums: gl.tensor) -> gl.tuple:
    """The halves by rows of the weight, transposed. They may have been in different warps, and meet here."""
    COLS: gl.constexpr = sums.shape[0] // 2
    both = sums.reshape(2, COLS, sums.shape[1]).permute(2, 1, 0)
    return gl.split(gl.convert_layout(both, _rowwise(COLS, 8, gl.num_warps(), 2)))


@gluon.jit
def _store_tile(
    sums: gl.tensor, out: Destination, problem: Problem, place: Place, SPEC: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    """A few rows of x at a time, which saves shared memory and registers, and lets the first stores start early."""
    HALF: gl.constexpr = sums.shape[1] // 2
    if HALF >= 32 and not SPEC.is_swapped:
        first, second = _halves(sums)
        _store_tile(first, out, problem, place, SPEC, EPILOGUE)
        _store_tile(
            second, out, problem, Place(place.expert, place.row + HALF, place.end_row, place.col), SPEC, EPILOGUE
        )
    elif EPILOGUE.is_gated:
        gate, up = _sides(sums)
        _store_values(activate(gate, EPILOGUE) * up, out, problem, place, SPEC, EPILOGUE)
    else:
        _store_values(activate(sums, EPILOGUE).permute(1, 0), out, problem, place, SPEC, EPILOGUE)


@gluon.jit
def _store_tile_or_folded(
    sums: gl.tensor, out: Destination, problem: Problem, place: Place, SPEC: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    if problem.fold != 0:
        first, second = _halves(sums)
        is_first = gl.arange(0, 128, gl.SliceLayout(1, first.type.layout))[:, None] < 64
        left, right = _sides(gl.where(is_first, first, second))
        unfolded = Place(place.expert, place.row, place.end_row, place.col // 2)
        _store_values(activate(left + right, EPILOGUE), out, problem, unfolded, SPEC, EPILOGUE)
    else:
        _store_tile(sums, out, problem, place, SPEC, EPILOGUE)


@gluon.jit
def _store_values(
    values: gl.tensor, out: Destination, problem: Problem, place: Place, SPEC: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    COLS: gl.constexpr = values.shape[1]
    OUTPUT: gl.constexpr = EPILOGUE.format
    TYPE: gl.constexpr = EPILOGUE.rounds_to
    # A thread holds 16 bytes of plain output, or if there are enough a block of values to quantize.
    RUN: gl.constexpr = (4 if TYPE == "fp32" and COLS <= 128 else 8) if OUTPUT.element == "plain" else COLS // 8
    ROWWISE: gl.constexpr = _rowwise(COLS, RUN, gl.num_warps())
    values = gl.convert_layout(values.to(named_dtype(TYPE)), ROWWISE)
    first = place.col // 64 * 64  # as it is, but now the compiler knows
    if OUTPUT.element == "plain":
        _store_rows(out.data, problem.out_cols, values, first, problem, place, SPEC)
    else:
        cols = first + gl.arange(0, COLS, gl.SliceLayout(0, ROWWISE))[None, :]
        data, scales = quantize_tile(gl.where(cols < problem.out_cols, values, 0.0), out, EPILOGUE)
        _store_rows(out.data, out.width, data, first // COLS * data.shape[1], problem, place, SPEC)
        if OUTPUT.block_scale != "none":
            _store_rows(out.scales, out.blocks, scales, first // OUTPUT.block_cols, problem, place, SPEC)


@gluon.jit
def finish_tile(
    sums: gl.tuple,
    tile: gl.tensor,
    steps_done: gl.tensor,
    partition: stream_k.Partition,
    scratch: gl.tensor,
    factors: TileFactors,
    out: Destination,
    problem: Problem,
    place: Place,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """Scale and store a tile's sums; or, if other blocks are still adding to it, leave them for the last of those."""
    is_complete = steps_done == partition.steps
    if not is_complete:
        sums, is_complete = stream_k.combine(partition, tile, sums, scratch, SPEC)
    if is_complete:
        for i in gl.static_range(len(sums)):
            values = apply_factors(sums[i].permute(1, 0) if SPEC.is_swapped else sums[i], factors, i, SPEC)
            part = Place(place.expert, place.row + i * SPEC.head, place.end_row, place.col)
            if SPEC.may_fold:
                _store_tile_or_folded(values, out, problem, part, SPEC, EPILOGUE)
            else:
                _store_tile(values, out, problem, part, SPEC, EPILOGUE)
