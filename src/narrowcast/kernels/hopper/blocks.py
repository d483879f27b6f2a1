"""The inner loop of large tiles for FP8 with float32 block scales: 1x128 for x, and 128x128 for the weight.

Here alone x is wgmma's left operand, so a thread's sums belong to two rows of x, and need two scales a step. The other
way round they need 32, and reading those from shared memory, which wgmma keeps busy, takes half as long again.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from narrowcast.kernels.common.tiled.compat import barrier, wait_for_product
from narrowcast.kernels.common.tiled.placement import Place, Problem
from narrowcast.kernels.common.tiled.spec import sums_layout
from narrowcast.kernels.hopper.multiply import in_place, is_first_warpgroup
from narrowcast.kernels.hopper.ring import Ring, Words, advance, release_previous, weight_words, x_words

SIZE = gl.constexpr(128)  # of a block, and of a sum
BATCH = gl.constexpr(4)  # the four lanes that share a row load the scales of as many steps


class Batch(NamedTuple):
    x: gl.tuple  # [row, step], for the head and for the tail
    weight: gl.tuple  # [1, step], for each side


@gluon.constexpr_function
def _batch_layout() -> gl.DistributedLinearLayout:
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0], [64, 0]], [], [SIZE.value, BATCH.value])


@gluon.jit
def _load(starts: gl.tuple, steps: gl.tensor, row_words: gl.tensor) -> gl.tensor:
    pointer, offsets = starts
    return gl.load(pointer + (offsets + gl.minimum(steps, row_words - 1))).to(gl.float32, bitcast=True)


@gluon.jit
def _load_batch(words: Words, problem: Problem, place: Place, first: gl.tensor, SPEC: gl.constexpr) -> Batch:
    rows = gl.arange(0, SIZE, gl.SliceLayout(1, _batch_layout()))[:, None]
    steps = first + gl.arange(0, BATCH, gl.SliceLayout(0, _batch_layout()))[None, :]
    x: gl.tuple = ()
    weight: gl.tuple = ()
    for part in gl.static_range(gl.constexpr(SPEC.BM // SIZE)):
        x += (_load(x_words(words, problem, place, rows + part * SIZE, SPEC), steps, words.in_x_row),)
    for side in gl.static_range(gl.constexpr(SPEC.sides)):
        weight += (_load(weight_words(words, problem, place, side * 64, SPEC), steps, words.in_weight_row),)
    return Batch(x, weight)


@gluon.jit
def _products(batch: Batch) -> gl.tuple:
    """[row, step], by part and then by side."""
    products: gl.tuple = ()
    for part in gl.static_range(len(batch.x)):
        for side in gl.static_range(len(batch.weight)):
            products += (in_place(batch.x[part] * batch.weight[side]),)
    return products


@gluon.jit
def _of_step(products: gl.tensor, step: gl.tensor, MMA: gl.constexpr) -> gl.tensor:
    lane = gl.full([SIZE, 1], 0, gl.int32, _batch_layout()) + step % BATCH
    return gl.convert_layout(gl.gather(products, lane, 1), MMA, assert_trivial=True)


@gluon.jit
def _scales(
    products: gl.tuple, step: gl.tensor, PART: gl.constexpr, MMA: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """For each of a part's sums."""
    scales = _of_step(products[PART * SPEC.sides], step, MMA)
    if SPEC.sides == 2:
        is_gate = gl.arange(0, SIZE, gl.SliceLayout(0, MMA))[None, :] < SIZE // 2
        scales = gl.where(is_gate, scales, _of_step(products[2 * PART + 1], step, MMA))
    return scales


@gluon.jit
def multiply_blocks(
    ring: Ring,
    slot: gl.tensor,
    phase: gl.tensor,
    words: Words,
    problem: Problem,
    place: Place,
    first: gl.tensor,
    steps: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """As `multiply`, but its sums are [rows of x, rows of the weight].

    One warpgroup runs a barrier behind the other, so each adds while the other multiplies.
    """
    MMA: gl.constexpr = sums_layout(gl.num_warps(), SIZE, True)
    zeros = gl.full([SIZE, SIZE], 0.0, gl.float32, MMA)
    sums: gl.tuple = (zeros, zeros) if SPEC.tail else (zeros,)
    coming = _load_batch(words, problem, place, first, SPEC)
    products, is_behind = _products(coming), is_first_warpgroup()
    barrier()
    if is_behind:
        barrier()
    for step in range(steps):
        if step % BATCH == 0:
            products = _products(coming)
            coming = _load_batch(words, problem, place, first + step + BATCH, SPEC)
        weight = ring.codes.index(slot).permute((1, 0))
        added: gl.tuple = ()
        for part in gl.static_range(len(sums)):
            x = ring.tail if part else ring.head
            barrier()
            if part == 0:
                mbarrier.wait(ring.filled.index(slot), phase)
            started = hopper.warpgroup_mma(x.index(slot), weight, zeros, use_acc=False, is_async=True)
            scales = _scales(products, step, part, MMA, SPEC)
            if part == 0:
                release_previous(ring, slot, step > 0)  # which has a barrier
            else:
                barrier()
            added += (in_place(sums[part] + wait_for_product(0, started) * scales),)
        sums = added
        slot, phase = advance(ring, slot, phase)
    if not is_behind:
        barrier()
    release_previous(ring, slot, True)
    return sums, slot, phase
