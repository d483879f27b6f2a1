"""One chunk of 64 columns of the weight, from a slot of the ring to wgmma's left operand.

It takes three steps, so that a loop can do each one in the shadow of another product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowcast.kernels.common.tiled.fragments import as_e4m3_operand, decode_chunk, decode_chunk_to_e4m3, load_chunk
from narrowcast.kernels.common.tiled.spec import sums_layout
from narrowcast.kernels.hopper.ring import Ring
from narrowcast.kernels.hopper.widen import load_pairs, widen_pairs


@gluon.jit
def load_words(ring: Ring, slot: gl.tensor, CHUNK: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """What a thread needs to decode the chunk."""
    if SPEC.in_fragments:
        return load_chunk(ring.codes.index(slot), ring.scales.index(slot), CHUNK)
    elif SPEC.is_fp8:
        return (ring.codes.index(slot).slice(64 * CHUNK, 64, dim=1),)
    else:
        MMA: gl.constexpr = sums_layout(gl.num_warps(), SPEC.head, False)
        return load_pairs(ring.codes.index(slot), ring.scales.index(slot), CHUNK, SPEC, MMA)


@gluon.jit
def decode(
    words: gl.tuple, CHUNK: gl.constexpr, DTYPE: gl.constexpr, SPEC: gl.constexpr, WEIGHT: gl.constexpr
) -> gl.tensor:
    MMA: gl.constexpr = sums_layout(gl.num_warps(), SPEC.head, SPEC.is_fp8)
    if SPEC.in_fragments and SPEC.is_fp8:
        return decode_chunk_to_e4m3(words[0], words[1])
    elif SPEC.in_fragments:
        return decode_chunk(words[0], words[1], DTYPE, MMA)
    elif SPEC.is_fp8:
        return words[0]
    else:
        return widen_pairs(words[0], words[1], CHUNK, DTYPE, WEIGHT, MMA)


@gluon.jit
def as_operand(decoded: gl.tensor, MMA: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """For sums in the given layout. It costs no instruction."""
    if SPEC.in_fragments and SPEC.is_fp8:
        return as_e4m3_operand(decoded, MMA)
    else:
        return decoded
