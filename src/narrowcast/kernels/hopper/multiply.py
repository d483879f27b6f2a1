"""The Hopper matmul's inner loops: consume steps of the ring into one tile of sums."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from narrowcast.kernels.hopper.compat import barrier
from narrowcast.kernels.hopper.decode import decode_chunk, decode_chunk_to_e4m3, load_chunk
from narrowcast.kernels.hopper.ring import Ring, advance, release_previous
from narrowcast.kernels.hopper.widen import load_pairs, widen_pairs


@gluon.constexpr_function
def sums_layout(warps: int, rows: int, is_fp8: bool) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 32 if is_fp8 else 16])


@gluon.jit
def _load_words(ring: Ring, slot: gl.tensor, CHUNK: gl.constexpr, S: gl.constexpr, MMA: gl.constexpr) -> gl.tuple:
    """What a thread needs to decode one chunk of 64 columns."""
    if S.is_woven:
        return load_chunk(ring.codes.index(slot), ring.scales.index(slot), CHUNK)
    elif S.is_fp8:
        return ring.codes.index(slot).slice(64 * CHUNK, 64, dim=1), 0
    else:
        return load_pairs(ring.codes.index(slot), ring.scales.index(slot), CHUNK, S, MMA)


@gluon.jit
def _operand(
    words: gl.tuple, CHUNK: gl.constexpr, DTYPE: gl.constexpr, S: gl.constexpr, W: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    if S.is_woven and S.is_fp8:
        return decode_chunk_to_e4m3(words[0], words[1], MMA)
    elif S.is_woven:
        return decode_chunk(words[0], words[1], DTYPE, MMA)
    elif S.is_fp8:
        return words[0]
    else:
        return widen_pairs(words[0], words[1], CHUNK, DTYPE, W, MMA)


@gluon.jit
def _in_one_sum(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, S: gl.constexpr, W: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Decodes one chunk while the tensor cores multiply the last."""
    CHUNKS: gl.constexpr = S.BK // 64
    acc = gl.full([S.BN, S.BM], 0.0, gl.float32, MMA)
    for step in range(steps):
        for i in gl.static_range(gl.constexpr(S.step_slots)):
            mbarrier.wait(ring.filled.index(slot), phase)
            x = ring.x.index(slot)
            words = _load_words(ring, slot, 0, S, MMA)
            for chunk in gl.static_range(CHUNKS):
                operand = _operand(words, 0 if S.is_woven else i * CHUNKS + chunk, x.dtype, S, W, MMA)
                if chunk + 1 < CHUNKS:
                    words = _load_words(ring, slot, chunk + 1, S, MMA)
                columns = x.slice(64 * chunk, 64, dim=1).permute((1, 0))
                acc = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(operand, columns, acc, is_async=True)])
                if chunk == 0:  # the previous slot's last product has now finished
                    release_previous(ring, slot, step + i > 0)
            slot, phase = advance(slot, phase, S)
    return hopper.warpgroup_mma_wait(0, [acc]), slot, phase


@gluon.jit
def _scaled(
    part: gl.tensor, ring: Ring, slot: gl.tensor, BLOCK: gl.constexpr, FIRST_ROW: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """The product of 128 columns, times their float32 scales."""
    MMA: gl.constexpr = part.type.layout
    if S.word_cols:
        part *= ring.scales.index(slot).slice(BLOCK, 1, dim=1).load(MMA).to(gl.float32, bitcast=True)
    if S.has_x_words:
        words = ring.x_scales.index(slot).slice(FIRST_ROW, part.shape[1]).slice(BLOCK, 1, dim=1)
        part *= words.permute((1, 0)).load(MMA).to(gl.float32, bitcast=True)
    return part


@gluon.jit
def _start_product(
    left: gl.tensor, right: gl.tensor, x: gl.shared_memory_descriptor, BLOCK: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    """Of two chunks, from zero."""
    unused = gl.full([left.shape[0], x.shape[0]], 0.0, gl.float32, MMA)
    part = hopper.warpgroup_mma(
        left, x.slice(128 * BLOCK, 64, dim=1).permute((1, 0)), unused, use_acc=False, is_async=True
    )
    return hopper.warpgroup_mma(right, x.slice(128 * BLOCK + 64, 64, dim=1).permute((1, 0)), part, is_async=True)


@gluon.jit
def _in_fresh_sums(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, S: gl.constexpr, W: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Adds each 128 columns' product in float32, while the other warpgroup has the tensor cores.

    Registers hold a second sum for 128 rows of x, so a tile of 256 goes in two halves.
    """
    ROWS: gl.constexpr = min(S.BM, 128)
    PART: gl.constexpr = sums_layout(gl.num_warps(), ROWS, True)
    first, second = gl.full([S.BN, ROWS], 0.0, gl.float32, PART), gl.full([S.BN, ROWS], 0.0, gl.float32, PART)
    for step in range(steps):
        mbarrier.wait(ring.filled.index(slot), phase)
        for block in gl.static_range(gl.constexpr(S.BK // 128)):
            left = _operand(_load_words(ring, slot, 2 * block, S, PART), 0, ring.x.dtype, S, W, PART)
            right = _operand(_load_words(ring, slot, 2 * block + 1, S, PART), 0, ring.x.dtype, S, W, PART)
            part = _start_product(left, right, ring.x.index(slot).slice(0, ROWS), block, PART)
            if block == 0:  # releasing makes the warpgroups meet, which costs least while this one waits anyway
                release_previous(ring, slot, step > 0)
            first += _scaled(hopper.warpgroup_mma_wait(0, [part]), ring, slot, block, 0, S)
            if S.BM > ROWS:
                part = _start_product(left, right, ring.x.index(slot).slice(ROWS, ROWS), block, PART)
                second += _scaled(hopper.warpgroup_mma_wait(0, [part]), ring, slot, block, ROWS, S)
        slot, phase = advance(slot, phase, S)
    if S.BM > ROWS:
        both = gl.join(first, second).permute(0, 2, 1).reshape(S.BN, S.BM)
        return gl.convert_layout(both, MMA, assert_trivial=True), slot, phase
    else:
        return first, slot, phase


@gluon.jit
def multiply(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, S: gl.constexpr, W: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    barrier()  # or Triton would put one at the head of the loop
    if S.promotes:
        acc, slot, phase = _in_fresh_sums(ring, slot, phase, steps, S, W, MMA)
    else:
        acc, slot, phase = _in_one_sum(ring, slot, phase, steps, S, W, MMA)
    release_previous(ring, slot, True)
    return acc, slot, phase
