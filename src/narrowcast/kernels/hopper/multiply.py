"""The Hopper matmul's inner loops: consume steps of the ring into one tile of sums.

Each returns the sums of the tile's head and, if it has one, of its tail; then the ring's new slot and phase.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from narrowcast.kernels.common.tiled.compat import barrier, wait_for_product
from narrowcast.kernels.common.tiled.spec import sums_layout
from narrowcast.kernels.hopper.operand import as_operand, decode, load_words
from narrowcast.kernels.hopper.overlap import thread_index
from narrowcast.kernels.hopper.ring import Ring, advance, release_previous


@gluon.jit
def _zeros(ROWS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    return gl.full([SPEC.BN, ROWS], 0.0, gl.float32, sums_layout(gl.num_warps(), ROWS, SPEC.is_fp8))


@gluon.jit
def _start(
    decoded: gl.tensor, x: gl.shared_memory_descriptor, CHUNK: gl.constexpr, sums: gl.tensor, SPEC: gl.constexpr
) -> gl.tensor:
    """Set the tensor cores to add one chunk's product to `sums`, or with None to begin a new sum."""
    operand = as_operand(decoded, sums_layout(gl.num_warps(), x.shape[0], SPEC.is_fp8), SPEC)
    columns = x.slice(64 * CHUNK, 64, dim=1).permute((1, 0))
    if sums is None:
        return hopper.warpgroup_mma(operand, columns, _zeros(x.shape[0], SPEC), use_acc=False, is_async=True)
    else:
        return hopper.warpgroup_mma(operand, columns, sums, is_async=True)


@gluon.jit
def _in_one_sum(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, SPEC: gl.constexpr, WEIGHT: gl.constexpr
) -> gl.tuple:
    """Decodes one chunk while the tensor cores multiply the last."""
    CHUNKS: gl.constexpr = SPEC.BK // 64
    sums = _zeros(SPEC.head, SPEC)
    for step in range(steps):
        for i in gl.static_range(gl.constexpr(SPEC.step_slots)):
            mbarrier.wait(ring.filled.index(slot), phase)
            words = load_words(ring, slot, 0, SPEC)
            for chunk in gl.static_range(CHUNKS):
                decoded = decode(words, 0 if SPEC.in_fragments else i * CHUNKS + chunk, ring.head.dtype, SPEC, WEIGHT)
                if chunk + 1 < CHUNKS:
                    words = load_words(ring, slot, chunk + 1, SPEC)
                sums = wait_for_product(1, _start(decoded, ring.head.index(slot), chunk, sums, SPEC))
                if chunk == 0:  # the previous slot's last product has now finished
                    release_previous(ring, slot, step + i > 0)
                    barrier()  # or Triton would put one amid the work that follows
            slot, phase = advance(ring, slot, phase)
    return (wait_for_product(0, sums),), slot, phase


@gluon.jit
def _start_block(
    left: gl.tensor, right: gl.tensor, x: gl.shared_memory_descriptor, BLOCK: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """A new sum of two chunks."""
    return _start(right, x, 2 * BLOCK + 1, _start(left, x, 2 * BLOCK, None, SPEC), SPEC)


@gluon.jit
def in_place(values: gl.tensor) -> gl.tensor:
    """Keeps LLVM from moving the work that gives them past what follows, which needs their operands' registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def is_first_warpgroup() -> gl.tensor:
    return thread_index() < 128


@gluon.jit
def _promote(
    sums: gl.tensor,
    started: gl.tensor,
    ring: Ring,
    slot: gl.tensor,
    BLOCK: gl.constexpr,
    FIRST_ROW: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Wait for the product of 128 columns, and add it in float32, times its scales."""
    MMA: gl.constexpr = sums.type.layout
    part = wait_for_product(0, started)
    scales = gl.full([1, 1], 1.0, gl.float32, MMA)
    if SPEC.word_cols:
        scales = ring.scales.index(slot).slice(BLOCK, 1, dim=1).load(MMA).to(gl.float32, bitcast=True)
    if SPEC.has_x_words:
        words = ring.x_scales.index(slot).slice(FIRST_ROW, part.shape[1]).slice(BLOCK, 1, dim=1)
        scales *= words.permute((1, 0)).load(MMA).to(gl.float32, bitcast=True)
    return in_place(sums + part * scales)


@gluon.jit
def _in_fresh_sums(
    ring: Ring,
    slot: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    rows: gl.tensor,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> gl.tuple:
    """Adds each 128 columns' product in float32, while other warpgroups have the tensor cores."""
    head, tail = _zeros(SPEC.head, SPEC), _zeros(SPEC.tail or SPEC.head, SPEC)
    for step in range(steps):
        mbarrier.wait(ring.filled.index(slot), phase)
        for block in gl.static_range(gl.constexpr(SPEC.BK // 128)):
            left = decode(load_words(ring, slot, 2 * block, SPEC), 0, ring.head.dtype, SPEC, WEIGHT)
            right = decode(load_words(ring, slot, 2 * block + 1, SPEC), 0, ring.head.dtype, SPEC, WEIGHT)
            started = _start_block(left, right, ring.head.index(slot), block, SPEC)
            if block == 0:  # releasing makes the warpgroups meet, which costs least while this one waits anyway
                release_previous(ring, slot, step > 0)
                barrier()
            head = _promote(head, started, ring, slot, block, 0, SPEC)
            if SPEC.tail and rows > SPEC.head:
                tail = _promote(
                    tail,
                    _start_block(left, right, ring.tail.index(slot), block, SPEC),
                    ring,
                    slot,
                    block,
                    SPEC.head,
                    SPEC,
                )
        slot, phase = advance(ring, slot, phase)
    return (head, tail) if SPEC.tail else (head,), slot, phase


@gluon.jit
def _in_turns(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, SPEC: gl.constexpr, WEIGHT: gl.constexpr
) -> gl.tuple:
    """As _in_fresh_sums, for two warpgroups that have a processor to themselves.

    One runs a barrier behind the other, so each adds and decodes while the other multiplies. The order
    within a step is the fastest of about thirty that were timed, 15% ahead of the plain one.
    """
    head, tail = _zeros(SPEC.head, SPEC), _zeros(SPEC.tail, SPEC)
    mbarrier.wait(ring.filled.index(slot), phase)
    left, right_words = (
        decode(load_words(ring, slot, 0, SPEC), 0, ring.head.dtype, SPEC, WEIGHT),
        load_words(ring, slot, 1, SPEC),
    )
    is_behind = is_first_warpgroup()
    barrier()
    if is_behind:
        barrier()
    for step in range(steps):
        barrier()
        right = decode(right_words, 0, ring.head.dtype, SPEC, WEIGHT)
        started = _start_block(left, right, ring.head.index(slot), 0, SPEC)
        release_previous(ring, slot, step > 0)  # its barrier is the second of this step's four
        head = _promote(head, started, ring, slot, 0, 0, SPEC)
        barrier()
        x = ring.tail.index(slot)
        started = _start(left, x, 0, None, SPEC)
        following, phase = advance(ring, slot, phase)
        mbarrier.wait(ring.filled.index(following), phase, pred=step + 1 < steps)  # else its words go unused
        left_words = load_words(ring, following, 0, SPEC)
        started = _start(right, x, 1, started, SPEC)
        barrier()
        unfinished = wait_for_product(1, started)  # which frees the registers of `left`
        left, right_words = decode(left_words, 0, ring.head.dtype, SPEC, WEIGHT), load_words(ring, following, 1, SPEC)
        tail = _promote(tail, unfinished, ring, slot, 0, SPEC.head, SPEC)
        slot = following
    if not is_behind:
        barrier()
    return (head, tail), slot, phase


@gluon.jit
def multiply(
    ring: Ring,
    slot: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    rows: gl.tensor,
    SPEC: gl.constexpr,
    WEIGHT: gl.constexpr,
) -> gl.tuple:
    """Only the tile's first `rows` rows of x matter."""
    barrier()  # or Triton would put one at the head of the loop
    if not SPEC.promotes:
        sums, slot, phase = _in_one_sum(ring, slot, phase, steps, SPEC, WEIGHT)
    elif SPEC.tail == SPEC.head:
        sums, slot, phase = _in_turns(ring, slot, phase, steps, SPEC, WEIGHT)
    else:
        sums, slot, phase = _in_fresh_sums(ring, slot, phase, steps, rows, SPEC, WEIGHT)
    release_previous(ring, slot, True)
    return sums, slot, phase
