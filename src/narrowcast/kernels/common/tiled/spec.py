"""What a tuned matmul is specialised on."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Spec(NamedTuple):
    uses_wgmma: bool  # else mma.sync
    BM: int  # rows of x in a tile
    BN: int  # rows of the weight in a tile, in strips of 64
    BK: int  # columns in a slot of shared memory
    slots: int
    step_slots: int  # slots in a step of the schedule
    sides: int  # 2 where the tile's first half is the gate and its second is up
    is_grouped: bool
    in_fragments: bool  # the weight is in a fragment order
    # Canonical block scales come as 32-bit words: the columns that one covers, or 0 if there are none.
    word_cols: int
    scale_rows: int  # weight rows that share a word
    has_x_scales: bool  # x has a scale for each row, or one for all
    gain: float  # undoes the factor that decoding leaves in the operand
    # x's rows make one or two sums: each is a power of two, and a tile that promotes 256 rows does so in halves.
    head: int
    # Only Hopper has the rest.
    tail: int = 0
    box_rows: int = 0  # those that one TMA load brings
    promotes: bool = False  # each 128 columns get a fresh sum
    is_fp8: bool = False  # both operands reach the tensor cores as FP8
    has_x_words: bool = False  # x has a float32 scale for each 128 columns
    x_scale_rows: int = 1
    is_swapped: bool = False  # see hopper/blocks.py, which reads the block scales itself
    may_fold: bool = False  # see placement.py


@gluon.constexpr_function
def sums_layout(warps: int, rows: int, is_fp8: bool, uses_wgmma: bool = True) -> gl.NVMMADistributedLayout:
    """Each warp has weight rows of its own and all `rows` of x, so that no weight is decoded twice."""
    if uses_wgmma:
        return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 32 if is_fp8 else 16])
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])
