"""Start while the previous kernel ends, and meanwhile pull the first weights into L2.

L2 is coherent, so unlike an early load this is right even if that kernel is writing them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.tiled import stream_k
from narrowcast.kernels.common.tiled.placement import (
    Place,
    Problem,
    place_of,
    position_of,
    strip_row,
    weight_rows,
    with_row_tiles,
)

_EXPERTS_GUESSED = gl.constexpr(512)


class Stretch(NamedTuple):
    """Steps of one tile."""

    place: Place
    first: gl.tensor
    count: gl.tensor


class Pace(NamedTuple):
    prefetch_steps: gl.tensor
    lead: gl.tensor  # the next kernel may start when a block has this many steps left to load
    # The previous kernel multiplies other rows of the same x, and has waited for everything before it.
    # This one then runs beside it, on the processors that its last round leaves idle.
    follows_sibling: gl.tensor
    depth: gl.tensor  # the slots of the ring to use


@gluon.jit
def wait_if(wanted: gl.tensor) -> None:
    PTX: gl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.wait; mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(PTX, "=r,r", [gl.to_tensor(wanted).to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def wait_for_previous_kernel(pace: Pace) -> None:
    wait_if(pace.follows_sibling == 0)


@gluon.jit
def outlast_previous_kernel() -> None:
    """The next kernel waits only for this one. One block is enough, and the others must make room."""
    wait_if(gl.program_id(0) == gl.num_programs(0) - 1)


@gluon.jit
def let_next_kernel_start() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def prefetch(address: gl.tensor, size: gl.tensor) -> None:
    PTX: gl.constexpr = "@p cp.async.bulk.prefetch.L2.global [$1], $2;"
    GUARDED: gl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; " + PTX + " mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(GUARDED, "=r,l,r", [address, size], gl.int32, False, 1)


@gluon.jit
def thread_index() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, %tid.x;", "=r", [], gl.int32, True, 1)


@gluon.jit
def _items() -> gl.tensor:
    """One a thread. Neighbours go to different warps, since a warp issues its prefetches one lane at a time."""
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return thread % 32 * gl.num_warps() + thread // 32


@gluon.jit
def _first_steps(partition: stream_k.Partition, most_steps: gl.tensor) -> gl.tuple:
    """This block's first tile, its first step there, and a count of up to `most_steps`; none if it has no work."""
    tile, step, count = stream_k.locate(partition, 0)
    return tile, step, gl.minimum(gl.minimum(count, most_steps), stream_k.total_steps(partition))


@gluon.jit
def first_stretch(
    partition: stream_k.Partition, problem: Problem, most_steps: gl.tensor, SPEC: gl.constexpr
) -> Stretch:
    tile, step, count = _first_steps(partition, most_steps)
    return Stretch(place_of(problem, tile, SPEC), step, count)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def guessed_stretch(
    offsets: gl.tensor,
    experts: gl.tensor,
    problem: Problem,
    split: stream_k.Split,
    most_steps: gl.tensor,
    SPEC: gl.constexpr,
) -> Stretch:
    """For groups, before their table exists. Offsets that are still to be written only waste the prefetch."""
    expert = gl.arange(0, _EXPERTS_GUESSED, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    # Volatile, so that no stale copy stays in L1.
    ends = gl.load(offsets + expert, expert < experts, 0, volatile=True)
    starts = gl.load(offsets + expert - 1, (expert > 0) & (expert < experts), 0, volatile=True)
    counts = gl.cdiv(gl.minimum(gl.maximum(ends - starts, 0), problem.m).to(gl.int32), SPEC.BM)
    row_tiles = gl.minimum(gl.maximum(gl.sum(counts, 0), 0), problem.m)
    guess = with_row_tiles(problem, row_tiles)
    partition = stream_k.partition_for(row_tiles * gl.cdiv(problem.n, SPEC.BN), split)
    tile, step, count = _first_steps(partition, most_steps)
    row_tile, col = position_of(guess, gl.where(count > 0, tile, 0), SPEC)
    before = gl.sum((gl.associative_scan(counts, 0, _add) <= row_tile).to(gl.int32), 0)
    return Stretch(Place(gl.minimum(before, experts - 1), problem.m, problem.m, col), step, count)


@gluon.jit
def prefetch_fragments(
    codes: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    stretch: Stretch,
    problem: Problem,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> None:
    CODE_WORDS: gl.constexpr = 128 * WEIGHT.bits  # in a chunk
    SCALE_WORDS: gl.constexpr = 1024 // WEIGHT.block_cols
    STRIPS: gl.constexpr = SPEC.BN // 64
    STEP_CHUNKS: gl.constexpr = SPEC.BK // 64 * SPEC.step_slots
    item = _items()
    step, first_row = stretch.first + item // STRIPS, strip_row(problem, stretch.place, item % STRIPS, SPEC)
    wanted = (item // STRIPS < stretch.count) & (first_row < problem.n)
    count = gl.where(wanted, gl.minimum(chunks - step * STEP_CHUNKS, STEP_CHUNKS), 0)
    strip = stretch.place.expert * gl.cdiv(problem.n, 64) + first_row // 64
    chunk = strip.to(gl.int64) * chunks + step * STEP_CHUNKS
    prefetch(codes + chunk * CODE_WORDS, count * (4 * CODE_WORDS))
    prefetch(scales + chunk * SCALE_WORDS, count * (4 * SCALE_WORDS))


@gluon.jit
def prefetch_rows(
    codes: gl.tensor,
    words: gl.tensor,
    row_bytes: gl.tensor,
    row_words: gl.tensor,
    stretch: Stretch,
    problem: Problem,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> None:
    """Of a canonical weight."""
    STEP_COLS: gl.constexpr = SPEC.BK * SPEC.step_slots
    item, expert = _items(), stretch.place.expert.to(gl.int64)
    rows = weight_rows(problem, stretch.place, item % SPEC.BN, SPEC)
    start = stretch.first * (STEP_COLS * WEIGHT.bits // 8)
    size = gl.minimum(stretch.count * (STEP_COLS * WEIGHT.bits // 8), row_bytes - start)
    prefetch(codes + (expert * problem.n + rows) * row_bytes + start, gl.where(item < SPEC.BN, size, 0))
    if SPEC.word_cols:
        scale_rows = expert * gl.cdiv(problem.n, SPEC.scale_rows) + rows // SPEC.scale_rows
        first = words + scale_rows * row_words + stretch.first * (STEP_COLS // SPEC.word_cols)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [first], gl.int32, False, 1)
