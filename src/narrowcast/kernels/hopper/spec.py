"""What the Hopper matmul is specialised on."""

from typing import NamedTuple

# The methods of the Hopper matmul: where its weight operand comes from.
FRAGMENTS_16 = "fragments"  # FP4 in fragment order, decoded to 16 bits in registers
FRAGMENTS_8 = "fp8 fragments"  # MXFP4 in its FP8 fragment order, decoded to e4m3 in registers
WIDENED = "widened"  # canonical codes, decoded to 16 bits in registers
SHARED = "shared"  # canonical FP8 codes, multiplied as they lie in shared memory


class Spec(NamedTuple):
    BM: int  # rows of x in a tile
    # They make one or two sums: each is a power of two, and a tile that promotes 256 rows does so in halves.
    head: int
    tail: int
    box_rows: int  # those that one TMA load brings
    BN: int  # rows of the weight in a tile: one strip of 64 for each warpgroup
    BK: int  # columns in a slot of the ring
    slots: int
    step_slots: int  # slots in a step of the schedule
    sides: int  # 2 where the first strip is the gate and the second is up
    is_grouped: bool
    is_woven: bool  # in a fragment order
    is_fp8: bool  # both operands reach the tensor cores as FP8
    promotes: bool  # each 128 columns get a fresh sum
    # Canonical block scales come as 32-bit words: the columns that one covers, or 0 if there are none.
    word_cols: int
    scale_rows: int  # weight rows that share a word
    has_x_words: bool  # x has a float32 scale for each 128 columns
    x_scale_rows: int
    has_x_scales: bool  # x has a scale for each row, or one for all
    gain: float  # undoes the factor that decoding leaves in the operand
    may_fold: bool  # see placement.py
