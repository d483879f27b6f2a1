"""Start while the previous kernel ends, and meanwhile pull the first weights into L2.

L2 is coherent, so unlike an early load this is right even if that kernel is writing them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.hopper import stream_k
from narrowcast.kernels.hopper.placement import Problem, place_of, strip_row, weight_rows


@gluon.jit
def wait_for_previous_kernel() -> None:
    gl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def let_next_kernel_start() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _prefetch(address: gl.tensor, size: gl.tensor) -> None:
    PTX: gl.constexpr = "@p cp.async.bulk.prefetch.L2.global [$1], $2;"
    GUARDED: gl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; " + PTX + " mov.b32 $0, 0; }"
    gl.inline_asm_elementwise(GUARDED, "=r,l,r", [address, size], gl.int32, False, 1)


@gluon.jit
def _items() -> gl.tensor:
    """One a thread. Neighbours go to different warps, since a warp issues its prefetches one lane at a time."""
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return thread % 32 * gl.num_warps() + thread // 32


@gluon.jit
def prefetch_fragments(
    codes: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    depth: gl.tensor,
    schedule: stream_k.Schedule,
    problem: Problem,
    S: gl.constexpr,
    SCALE_WORDS: gl.constexpr,
) -> None:
    """The first `depth` steps."""
    STRIPS: gl.constexpr = S.BN // 64
    STEP_CHUNKS: gl.constexpr = S.BK // 64 * S.step_slots
    item = _items()
    done = item // STRIPS
    tile, step, _ = stream_k.locate(schedule, done)
    first_row = strip_row(problem, place_of(problem, tile, S), item % STRIPS, S)
    wanted = (done < gl.minimum(depth, stream_k.total_steps(schedule))) & (first_row < problem.n)
    count = gl.where(wanted, gl.minimum(chunks - step * STEP_CHUNKS, STEP_CHUNKS), 0)
    chunk = (first_row // 64).to(gl.int64) * chunks + step * STEP_CHUNKS
    _prefetch(codes + chunk * 512, count * 2048)
    _prefetch(scales + chunk * SCALE_WORDS, count * (4 * SCALE_WORDS))


@gluon.jit
def prefetch_rows(
    codes: gl.tensor,
    words: gl.tensor,
    row_bytes: gl.tensor,
    row_words: gl.tensor,
    depth: gl.tensor,
    schedule: stream_k.Schedule,
    problem: Problem,
    S: gl.constexpr,
    W: gl.constexpr,
) -> None:
    """Up to `depth` steps of the first tile of a canonical weight."""
    STEP_COLS: gl.constexpr = S.BK * S.step_slots
    item = _items()
    tile, step, count = stream_k.locate(schedule, 0)
    rows = weight_rows(problem, place_of(problem, tile, S), item % S.BN, S).to(gl.int64)
    start = step * (STEP_COLS * W.bits // 8)
    size = gl.minimum(gl.minimum(depth, count) * (STEP_COLS * W.bits // 8), row_bytes - start)
    _prefetch(codes + rows * row_bytes + start, gl.where(item < S.BN, size, 0))
    if S.word_cols:
        first = words + rows // S.scale_rows * row_words + step * (STEP_COLS // S.word_cols)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [first], gl.int32, False, 1)
