"""How the recast reads a fragment order, and its short way from there to e4m3.

A thread takes the words of all four lanes, and so has a run of adjacent columns of a pair of rows, r and r + 8.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowcast.kernels.portable.overlap import prefetch

# Four values and their multiplier, to four codes. The multiplier lacks 2^112, so a product is an fp16 but for a shift,
# or else far too small for e4m3. Its own lowest bits stay behind, and can be set only where that moves no rounding.
_TO_E4M3 = tl.constexpr(
    "{ .reg .b32 product, shifted, zero; .reg .b16 codes1, codes2; mov.b32 zero, 0x80008000;"
    + "".join(
        f"fma.rn.bf16x2 product, ${at}, $3, zero; shl.b32 shifted, product, 3;"
        f"lop3.b32 product, shifted, product, 0x7FF87FF8, 0xE4; cvt.rn.satfinite.e4m3x2.f16x2 codes{at}, product;"
        for at in (1, 2)
    )
    + "mov.b32 $0, {codes1, codes2}; }"
)


class Band(NamedTuple):
    data: tl.tensor
    scales: tl.tensor
    width: tl.tensor
    blocks: tl.tensor
    matrix: tl.tensor
    band: tl.tensor  # which of the matrix's tiles of rows
    n: tl.tensor
    k: tl.tensor


@triton.jit
def _placed(words: tl.tensor, E: tl.constexpr) -> tl.tensor:
    if E.bits == 8:
        return tl.join(words & 0x87F087F0, words << 4 & 0x80F080F0 | words >> 4 & 0x07000700)
    else:
        last = (words >> 7 & 0x00D800D8) * 0x821
        return tl.join(tl.join(words, words << 3), tl.join(words << 6, last)) & 0x81C081C0


@triton.jit
def _load_runs(source: Band, pair: tl.tensor, run: tl.tensor, F: tl.constexpr, E: tl.constexpr) -> tl.tuple:
    """Words of two codes, each where bf16 has its bits, and the factors of their blocks, [runs, row + 8].

    The words are [runs, lane + 2, lane + 1, row + 8], and for FP4 [column + 8]. The indices have one dimension, so that
    all the loads get one layout.
    """
    RUN: tl.constexpr = 64 // E.bits
    chunks, quad = tl.cdiv(source.k, 64), pair % 32
    first_chunk, inside = (source.matrix * tl.cdiv(source.n, 64) + pair // 32) * chunks, run < chunks * (64 // RUN)
    at = source.data + first_chunk * (128 * E.bits) + (run // 4 * 512 + quad * 16 + run % 4)
    at = at.to(tl.pointer_type(tl.uint32))
    even = tl.join(tl.load(at, inside, 0), tl.load(at + 8, inside, 0))
    odd = tl.join(tl.load(at + 4, inside, 0), tl.load(at + 12, inside, 0))

    BLOCKS: tl.constexpr = 64 // E.block_cols  # in a chunk
    block = run // (E.block_cols // RUN)
    within = (block // BLOCKS * 32 + quad) * (BLOCKS // 2) + block % BLOCKS // 2
    word = tl.load(source.scales + first_chunk * (16 * BLOCKS) + within, inside, 0) >> 8 * (block % 2)
    recoded = tl.join(word, word >> 16) & 0xFF
    if E.block_scale == "e4m3":
        factors = (recoded << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (2.0**119 / F.shortfall)
    else:  # relative to the row's largest, which is 254
        factors = (tl.maximum(recoded - (7 if E.bits == 8 else 1), 0) << 23).to(tl.float32, bitcast=True)
    return _placed(tl.join(even, odd), E), factors


@triton.jit
def prefetch_share(source: Band, pair: tl.tensor, E: tl.constexpr) -> None:
    """A pair's own words are scattered over its strip. The 32 pairs bring that into L2 in one piece each."""
    chunks, pairs = tl.cdiv(source.k, 64), tl.cdiv(source.n, 64) * 32
    first_chunk, count = (source.matrix * pairs + pair) * chunks, tl.where(pair < pairs, chunks, 0)
    prefetch(source.data + first_chunk * (4 * E.bits), count * (4 * E.bits), True)
    prefetch(source.scales + first_chunk * (32 // E.block_cols), count * (32 // E.block_cols), True)


@triton.jit
def load_fragments(source: Band, step: tl.tensor, F: tl.constexpr, E: tl.constexpr) -> tl.tensor:
    """A tile in float32: the pairs' upper rows, then their lower ones."""
    PAIRS: tl.constexpr = F.rows // 2
    RUN: tl.constexpr = 64 // E.bits
    RUNS: tl.constexpr = F.cols // RUN
    place = tl.arange(0, PAIRS * RUNS)
    pairs, factors = _load_runs(source, source.band * PAIRS + place // RUNS, step * RUNS + place % RUNS, F, E)
    pairs = pairs.permute(0, 3, 1, 2) if E.bits == 8 else pairs.permute(0, 3, 4, 1, 2)
    values = tl.join(pairs << 16, pairs & 0xFFFF0000).to(tl.float32, bitcast=True).reshape(PAIRS * RUNS, 2, RUN)
    return (values * factors[:, :, None]).permute(1, 0, 2).reshape(F.rows, F.cols)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def measure_fp4(source: Band, F: tl.constexpr, E: tl.constexpr) -> tl.tuple:
    """All the runs of one pair of rows, and the bits of each row's largest value.

    Values stay two to a register from here to `store_e4m3`, which takes half the instructions that float32 does.
    """
    THREADS: tl.constexpr = F.threads
    runs: tl.tuple = ()
    largest = tl.zeros([THREADS, 2], tl.int32)
    for at in tl.static_range(tl.constexpr(F.cols // 16 // THREADS)):
        runs += (_load_runs(source, source.band, at * THREADS + tl.arange(0, THREADS), F, E),)
    for at in tl.static_range(len(runs)):
        pairs, factors = runs[at]
        codes = _larger(*tl.split(pairs)).permute(0, 3, 1, 2)
        codes = _larger(*tl.split(_larger(*tl.split(codes))))
        values = (_larger(codes, codes << 16) & 0x7FFF0000).to(tl.float32, bitcast=True) * factors
        largest = tl.maximum(largest, values.to(tl.int32, bitcast=True))
    return runs, tl.max(largest, 0)


@triton.jit
def store_e4m3(runs: tl.tuple, factors: tl.tensor, starts: tl.tensor, ours: tl.tensor, cols: tl.tensor) -> None:
    """Of `measure_fp4`'s runs times their rows' factors. Each row is whole runs."""
    THREADS: tl.constexpr = runs[0][1].shape[0]
    factors, starts, ours = tl.split(factors * 2.0**-112), tl.split(starts), tl.split(ours)
    for at in tl.static_range(len(runs)):
        run = at * THREADS + tl.arange(0, THREADS)[:, None]
        pairs, own = tl.split(runs[at][0].permute(0, 4, 1, 2, 3)), tl.split(runs[at][1])
        for row in tl.static_range(2):
            multiplier = ((own[row] * factors[row]).to(tl.uint32, bitcast=True) >> 16) * 0x10001
            left, right = tl.split(pairs[row].reshape(THREADS, 4, 2))
            codes = tl.inline_asm_elementwise(
                _TO_E4M3, "=r,r,r,r", [left, right, multiplier[:, None]], tl.uint32, True, 1
            )
            places = tl.multiple_of(starts[row].to(tl.pointer_type(tl.uint32)), 16) + (run * 4 + tl.arange(0, 4))
            tl.store(places, codes, ours[row] & (run * 16 < cols))
