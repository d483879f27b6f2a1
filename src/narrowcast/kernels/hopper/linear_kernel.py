"""FP4 weights times 16-bit activations: the device code.

It computes out^T = W @ x^T. That makes the weight wgmma's register operand, so it is decoded in
place and never returns to shared memory, and it lets M be as small as 8. One warp feeds a ring of
shared-memory slots by TMA; the others decode one chunk while the tensor cores multiply the last.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from narrowcast.kernels.hopper import stream_k
from narrowcast.kernels.hopper.compat import tma_load
from narrowcast.kernels.hopper.decode import decode_chunk, load_chunk

# Rows of x that blocks running together share in L2.
GROUP_ROWS = gl.constexpr(1024)


class Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Output(NamedTuple):
    out: gl.tensor
    m: gl.tensor
    n: gl.tensor
    row_scales: gl.tensor
    row_scale_stride: gl.tensor
    bias: gl.tensor
    has_bias: gl.tensor
    x_scales: gl.tensor
    has_x_scales: gl.tensor
    partials: gl.tensor
    counters: gl.tensor


@gluon.jit
def _wait_for_previous_kernel() -> None:
    gl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _let_next_kernel_start() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def _tile_origin(tile: gl.tensor, m: gl.tensor, n: gl.tensor, BM: gl.constexpr, BN: gl.constexpr) -> gl.tuple:
    row, col = tile * 0, tile
    if m > BM:  # spares small M three divisions on its critical path
        GROUP: gl.constexpr = GROUP_ROWS // BM
        group_tiles = GROUP * gl.cdiv(n, BN)
        first = tile // group_tiles * GROUP
        height = gl.minimum(gl.cdiv(m, BM) - first, GROUP)
        within = tile % group_tiles
        row, col = first + within % height, within // height
    return row * BM, col * BN


@gluon.jit
def _prefetch(address: gl.tensor, size: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [address, size],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def _prefetch_weights(
    codes: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    depth: gl.tensor,
    schedule: stream_k.Schedule,
    output: Output,
    BM: gl.constexpr,
    BN: gl.constexpr,
    STEP_CHUNKS: gl.constexpr,
    SCALE_WORDS: gl.constexpr,
) -> None:
    """Pull the first `depth` steps' weights into L2 while the previous kernel is still running.

    L2 is coherent, so unlike an early load this is right even if that kernel is writing them.
    """
    STRIPS: gl.constexpr = BN // 64
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    # Neighbours go to different warps, since a warp issues its prefetches one lane at a time.
    item = thread % 32 * gl.num_warps() + thread // 32
    done = item // STRIPS
    tile, step, _ = stream_k.locate(schedule, done)
    _, first_row = _tile_origin(tile, output.m, output.n, BM, BN)
    strip = first_row // 64 + item % STRIPS
    wanted = (done < gl.minimum(depth, stream_k.total_steps(schedule))) & (strip * 64 < output.n)
    count = gl.where(wanted, gl.minimum(chunks - step * STEP_CHUNKS, STEP_CHUNKS), 0)
    chunk = strip.to(gl.int64) * chunks + step * STEP_CHUNKS
    _prefetch(codes + chunk * 512, count * 2048)
    _prefetch(scales + chunk * SCALE_WORDS, count * (4 * SCALE_WORDS))


@gluon.jit
def _produce(
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    ring: Ring,
    schedule: stream_k.Schedule,
    m: gl.tensor,
    n: gl.tensor,
    lead: gl.tensor,
    STEP_SLOTS: gl.constexpr,
) -> None:
    SLOTS: gl.constexpr = ring.x.shape[0]
    CHUNKS: gl.constexpr = ring.scales.shape[2]
    BYTES: gl.constexpr = x.block_type.nbytes + codes.block_type.nbytes + scales.block_type.nbytes
    total = stream_k.total_steps(schedule)
    done, slot, phase = 0, 0, 1
    while done < total:
        tile, first, count = stream_k.locate(schedule, done)
        row, col = _tile_origin(tile, m, n, ring.x.shape[1], 64 * ring.codes.shape[1])
        _wait_for_previous_kernel()
        for k in range(first * STEP_SLOTS, (first + count) * STEP_SLOTS):
            filled = ring.filled.index(slot)
            mbarrier.wait(ring.emptied.index(slot), phase)
            mbarrier.expect(filled, BYTES)
            tma_load(codes, [col // 64, k * (2 * CHUNKS), 0], filled, ring.codes.index(slot))
            tma_load(scales, [col // 64, k * CHUNKS, 0], filled, ring.scales.index(slot))
            tma_load(x, [row, k * (64 * CHUNKS)], filled, ring.x.index(slot))
            slot, phase = _advance(slot, phase, SLOTS)
            if total - done - (k // STEP_SLOTS - first) <= lead:
                _let_next_kernel_start()
        done += count


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _release_previous(ring: Ring, slot: gl.tensor, wanted: gl.tensor) -> None:
    mbarrier.arrive(ring.emptied.index(gl.where(slot == 0, ring.x.shape[0], slot) - 1), pred=wanted)


@gluon.jit
def _multiply(
    ring: Ring, slot: gl.tensor, phase: gl.tensor, steps: gl.tensor, STEP_SLOTS: gl.constexpr, MMA: gl.constexpr
) -> gl.tuple:
    """Consume `steps` steps of the ring into one accumulator."""
    SLOTS: gl.constexpr = ring.x.shape[0]
    CHUNKS: gl.constexpr = ring.scales.shape[2]
    acc = gl.full([64 * ring.codes.shape[1], ring.x.shape[1]], 0.0, gl.float32, MMA)
    for step in range(steps):
        for i in gl.static_range(STEP_SLOTS):
            mbarrier.wait(ring.filled.index(slot), phase)
            x, codes, scales = ring.x.index(slot), ring.codes.index(slot), ring.scales.index(slot)
            words = load_chunk(codes, scales, 0)
            for chunk in gl.static_range(CHUNKS):
                operand = decode_chunk(words[0], words[1], x.dtype, MMA)
                if chunk + 1 < CHUNKS:
                    words = load_chunk(codes, scales, chunk + 1)
                columns = x.slice(64 * chunk, 64, dim=1).permute((1, 0))
                acc = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(operand, columns, acc, is_async=True)])
                if chunk == 0:  # the previous slot's last product has now finished
                    _release_previous(ring, slot, step + i > 0)
            slot, phase = _advance(slot, phase, SLOTS)
    acc = hopper.warpgroup_mma_wait(0, [acc])
    _release_previous(ring, slot, True)
    return acc, slot, phase


@gluon.jit
def _store(acc: gl.tensor, output: Output, row: gl.tensor, col: gl.tensor) -> None:
    BN: gl.constexpr = acc.shape[0]
    BM: gl.constexpr = acc.shape[1]
    ROWWISE: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [BN // 64, gl.num_warps() * 64 // BN], [0, 1])
    values = gl.convert_layout(acc.to(output.out.dtype.element_ty), ROWWISE)
    cols = gl.arange(0, BN, gl.SliceLayout(1, ROWWISE))[:, None] + col
    rows = gl.arange(0, BM, gl.SliceLayout(0, ROWWISE))[None, :] + row
    gl.store(output.out + rows.to(gl.int64) * output.n + cols, values, mask=(rows < output.m) & (cols < output.n))


@gluon.jit
def _consume(ring: Ring, schedule: stream_k.Schedule, output: Output, STEP_SLOTS: gl.constexpr) -> None:
    BM: gl.constexpr = ring.x.shape[1]
    BN: gl.constexpr = 64 * ring.codes.shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BM, 16])
    # Undoes the factor that decode_chunk leaves in MXFP4 and NVFP4 operands.
    GAIN: gl.constexpr = 0.5 if ring.scales.shape[3] == 32 else 128.0
    total = stream_k.total_steps(schedule)
    done, slot, phase = 0, 0, 0
    _wait_for_previous_kernel()
    stream_k.claim_counters(schedule, output.counters)
    while done < total:
        tile, _, count = stream_k.locate(schedule, done)
        row, col = _tile_origin(tile, output.m, output.n, BM, BN)
        cols = col + gl.arange(0, BN, gl.SliceLayout(1, MMA))
        row_scales = gl.load(output.row_scales + cols * output.row_scale_stride, mask=cols < output.n, other=0.0)
        bias = gl.load(output.bias + cols, mask=(cols < output.n) & (output.has_bias != 0), other=0.0)

        acc, slot, phase = _multiply(ring, slot, phase, count, STEP_SLOTS, MMA)

        rows = row + gl.arange(0, BM, gl.SliceLayout(0, MMA))
        is_complete = count == schedule.steps
        if not is_complete:
            acc, is_complete = stream_k.combine(schedule, tile, acc, output.partials, output.counters)
        if is_complete:
            if output.has_x_scales != 0:
                acc *= gl.load(output.x_scales + rows, mask=rows < output.m, other=0.0)[None, :]
            _store(acc * GAIN * row_scales[:, None] + bias.to(gl.float32)[:, None], output, row, col)
        done += count


@gluon.jit(
    do_not_specialize=[
        *("m", "chunks", "row_scale_stride", "has_bias", "has_x_scales"),
        *("tiles", "steps", "split_tiles", "share", "prefetch_steps", "lead"),
    ],
    do_not_specialize_on_alignment=["row_scales", "bias", "x_scales"],
)
def fp4_linear(
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    raw_codes: gl.tensor,
    raw_scales: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    x_scales: gl.tensor,
    out: gl.tensor,
    scratch: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    chunks: gl.tensor,
    row_scale_stride: gl.tensor,
    has_bias: gl.tensor,
    has_x_scales: gl.tensor,
    tiles: gl.tensor,
    steps: gl.tensor,
    split_tiles: gl.tensor,
    share: gl.tensor,
    prefetch_steps: gl.tensor,
    lead: gl.tensor,
    SLOTS: gl.constexpr,
    STEP_SLOTS: gl.constexpr,
    COUNTER_WORDS: gl.constexpr,
) -> None:
    BM: gl.constexpr = x.block_type.shape[0]
    STRIPS: gl.constexpr = scales.block_type.shape[0]
    CHUNKS: gl.constexpr = scales.block_type.shape[1]
    SCALE_WORDS: gl.constexpr = scales.block_type.shape[2]
    schedule = stream_k.Schedule(tiles, steps, split_tiles, share)
    counters, partials = scratch.to(gl.pointer_type(gl.int64)), scratch + COUNTER_WORDS
    output = Output(out, m, n, row_scales, row_scale_stride, bias, has_bias, x_scales, has_x_scales, partials, counters)
    _prefetch_weights(
        raw_codes,
        raw_scales,
        chunks,
        prefetch_steps,
        schedule,
        output,
        BM,
        64 * STRIPS,
        CHUNKS * STEP_SLOTS,
        SCALE_WORDS,
    )

    ring = Ring(
        gl.allocate_shared_memory(x.dtype, [SLOTS, BM, 64 * CHUNKS], x.layout),
        gl.allocate_shared_memory(gl.int32, [SLOTS, STRIPS, 2 * CHUNKS, 256], codes.layout),
        gl.allocate_shared_memory(gl.int32, [SLOTS, STRIPS, CHUNKS, SCALE_WORDS], scales.layout),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ring.filled.index(slot), count=1)
        mbarrier.init(ring.emptied.index(slot), count=1)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (ring, schedule, output, STEP_SLOTS)),
            (_produce, (x, codes, scales, ring, schedule, m, n, lead, STEP_SLOTS)),
        ],
        [1],
        [40],
    )
