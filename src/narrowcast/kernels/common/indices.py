"""Rows and columns are counted in 32 bits, which is faster, unless there are too many. Offsets always have 64."""

import triton
import triton.language as tl

from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX


def needs_wide_indices(*sizes: int) -> bool:
    return max(sizes) > MOST_NARROW_INDEX


@triton.jit
def block_and_sizes(m: tl.tensor, k: tl.tensor, WIDE: tl.constexpr) -> tl.tuple:
    """What is computed from these has their type."""
    if WIDE:
        return tl.program_id(0).to(tl.int64), tl.cast(m, tl.int64), tl.cast(k, tl.int64)
    else:
        return tl.program_id(0), m, k
