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
    if S.is_woven:
        return load_chunk(ring.codes.index(slot), ring.scales.index(slot), CHUNK)
    else:
        return load_pairs(ring.codes.index(slot), ring.scales.index(slot), CHUNK, S, MMA)


@gluon.jit
def _in_16_bits(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, S: gl.constexpr, W: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Decodes one chunk of 64 columns while the tensor cores multiply the last."""
    CHUNKS: gl.constexpr = S.BK // 64
    acc = gl.full([S.BN, S.BM], 0.0, gl.float32, MMA)
    for step in range(steps):
        for i in gl.static_range(gl.constexpr(S.step_slots)):
            mbarrier.wait(ring.filled.index(slot), phase)
            x = ring.x.index(slot)
            words = _load_words(ring, slot, 0, S, MMA)
            for chunk in gl.static_range(CHUNKS):
                if S.is_woven:
                    operand = decode_chunk(words[0], words[1], x.dtype, MMA)
                else:
                    operand = widen_pairs(words[0], words[1], i * CHUNKS + chunk, x.dtype, W, MMA)
                if chunk + 1 < CHUNKS:
                    words = _load_words(ring, slot, chunk + 1, S, MMA)
                columns = x.slice(64 * chunk, 64, dim=1).permute((1, 0))
                acc = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(operand, columns, acc, is_async=True)])
                if chunk == 0:  # the previous slot's last product has now finished
                    release_previous(ring, slot, step + i > 0)
            slot, phase = advance(slot, phase, S)
    return hopper.warpgroup_mma_wait(0, [acc]), slot, phase


@gluon.jit
def _fp8_operand(ring: Ring, slot: gl.tensor, CHUNK: gl.constexpr, S: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """128 columns of the weight."""
    codes = ring.codes.index(slot)
    if S.is_woven:
        left = load_chunk(codes, ring.scales.index(slot), 2 * CHUNK)
        right = load_chunk(codes, ring.scales.index(slot), 2 * CHUNK + 1)
        both = gl.join(decode_chunk_to_e4m3(left[0], left[1]), decode_chunk_to_e4m3(right[0], right[1]))
        values = both.permute(0, 2, 1).reshape(S.BN, 128).to(gl.float8e4nv, bitcast=True)
        return gl.convert_layout(values, gl.DotOperandLayout(0, MMA, 4), assert_trivial=True)
    else:
        return codes.slice(128 * CHUNK, 128, dim=1)


@gluon.jit
def _in_fp8(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, S: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Leaves the whole sum to the tensor cores, which keep about 14 bits of it."""
    acc = gl.full([S.BN, S.BM], 0.0, gl.float32, MMA)
    for step in range(steps):
        mbarrier.wait(ring.filled.index(slot), phase)
        for chunk in gl.static_range(gl.constexpr(S.BK // 128)):
            operand = _fp8_operand(ring, slot, chunk, S, MMA)
            columns = ring.x.index(slot).slice(128 * chunk, 128, dim=1).permute((1, 0))
            if S.is_woven:  # the last product must have read its operand's registers before this one takes them
                acc = hopper.warpgroup_mma_wait(0, [hopper.warpgroup_mma(operand, columns, acc, is_async=True)])
            else:
                acc = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(operand, columns, acc, is_async=True)])
            if chunk == 0:
                release_previous(ring, slot, step > 0)
        slot, phase = advance(slot, phase, S)
    return hopper.warpgroup_mma_wait(0, [acc]), slot, phase


@gluon.jit
def _add_product(
    acc: gl.tensor,
    operand: gl.tensor,
    ring: Ring,
    slot: gl.tensor,
    releases: gl.tensor,
    CHUNK: gl.constexpr,
    FIRST_ROW: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    ROWS: gl.constexpr = acc.shape[1]
    MMA: gl.constexpr = acc.type.layout
    columns = ring.x.index(slot).slice(FIRST_ROW, ROWS).slice(128 * CHUNK, 128, dim=1).permute((1, 0))
    running = hopper.warpgroup_mma(operand, columns, gl.zeros_like(acc), use_acc=False, is_async=True)
    # Releasing makes the warpgroups meet. Here that costs nothing, since this one has to wait anyway.
    if CHUNK + FIRST_ROW == 0:
        release_previous(ring, slot, releases)
    part = hopper.warpgroup_mma_wait(0, [running])
    if S.word_cols:
        part *= ring.scales.index(slot).slice(CHUNK, 1, dim=1).load(MMA).to(gl.float32, bitcast=True)
    if S.has_x_words:
        words = ring.x_scales.index(slot).slice(FIRST_ROW, ROWS).slice(CHUNK, 1, dim=1)
        part *= words.permute((1, 0)).load(MMA).to(gl.float32, bitcast=True)
    return acc + part


@gluon.jit
def _in_fp8_promoted(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, S: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Adds each 128 columns' product in float32, while the other warpgroup has the tensor cores.

    Registers hold a second sum for 128 rows of x, so a tile of 256 goes in two halves.
    """
    ROWS: gl.constexpr = min(S.BM, 128)
    PART: gl.constexpr = sums_layout(gl.num_warps(), ROWS, True)
    first, second = gl.full([S.BN, ROWS], 0.0, gl.float32, PART), gl.full([S.BN, ROWS], 0.0, gl.float32, PART)
    for step in range(steps):
        mbarrier.wait(ring.filled.index(slot), phase)
        for chunk in gl.static_range(gl.constexpr(S.BK // 128)):
            operand = _fp8_operand(ring, slot, chunk, S, PART)
            first = _add_product(first, operand, ring, slot, step > 0, chunk, 0, S)
            if S.BM > ROWS:
                second = _add_product(second, operand, ring, slot, False, chunk, ROWS, S)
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
        acc, slot, phase = _in_fp8_promoted(ring, slot, phase, steps, S, MMA)
    elif S.is_fp8:
        acc, slot, phase = _in_fp8(ring, slot, phase, steps, S, MMA)
    else:
        acc, slot, phase = _in_16_bits(ring, slot, phase, steps, S, W, MMA)
    release_previous(ring, slot, True)
    return acc, slot, phase
