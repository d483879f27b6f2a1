"""The matmuls that are tuned for Hopper."""

from functools import partial

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.kernels.common.tiled.conditions import (
    both_widen,
    fp4_in_16_bits,
    has_aligned_rows,
    has_whole_strips,
    if_wide_enough,
    mxfp8_in_bf16,
)
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX, OCP_FP8, WGMMA_FP8, Entry, Tile, as_listed
from narrowcast.kernels.contract.specs import weight_gradient
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import having

# The methods of the Hopper matmul: where its weight operand comes from.
FRAGMENTS_16 = "fragments"  # codes in fragment order, decoded to 16 bits in registers
FRAGMENTS_8 = "fp8 fragments"  # MXFP4 in its FP8 fragment order, decoded to e4m3 in registers
WIDENED = "widened"  # canonical codes, decoded to 16 bits in registers
SHARED = "shared"  # canonical FP8 codes, multiplied as they lie in shared memory

# The canonical weights that widen.py reads.
_WIDENED_WEIGHTS = (
    *(f"fp8_{element}:{reach}" for element in ("e4m3", "e5m2") for reach in ("tensor", "row")),
    *("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"),
)

_GEMV_STEP = 1024  # a chunk for each of its warps

_hopper = partial(
    Entry,
    op="linear",
    max_rows=MOST_NARROW_INDEX,
    module="hopper.linear",
    backend=TRITON,
    chips=having("wgmma"),
    fit_tile=if_wide_enough,
)


def _is_plain(variant: LinearVariant) -> bool:
    """Rows of x are read a pair of values at a time, and no block holds enough of a row to quantize it."""
    return variant.k % 2 == 0 and not (variant.out_format or variant.batch_invariant) and has_whole_strips(variant)


def _has_few_rows(variant: LinearVariant, rows: int) -> bool:
    """It starts 3 us sooner than the next kernel, or 5 with experts, but takes a fifth longer for each weight."""
    weights = variant.n * (variant.k + -variant.k % _GEMV_STEP)
    if variant.experts:  # each row reads its expert for itself, so few may share one
        return 4 * rows <= variant.experts and rows * weights <= 128 << 20
    return rows <= 4 and weights <= 80 << 20


_weight_gradient = partial(
    _hopper,
    "hopper_fp8",
    op=weight_gradient.OP,
    module="hopper.weight_gradient",
    how="the FP8 matrix instruction multiplies them",
    instruction=WGMMA_FP8,
    fits=lambda variant: variant.k % 8 == 0,  # TMA stores rows of whole 16 bytes
    fit_tile=as_listed,
)

HOPPER = (
    _weight_gradient(
        accepts=lambda x, gradient: OCP_FP8(x, gradient) and FORMATS[x].has_row_scale,
        tiles=(Tile(128, 128, 128, warps=4, stages=3),),
    ),
    # A step's product needs registers of its own, to be scaled.
    _weight_gradient(
        accepts=lambda x, gradient: x == gradient == "fp8_e4m3:1x128", tiles=(Tile(128, 64, 128, warps=4, stages=3),)
    ),
    _hopper(
        "hopper_gemv",
        module="hopper.gemv",
        accepts=lambda x, w: x in ("bf16", "fp16") and fp4_in_16_bits(x, w),
        how="our kernel decodes the weight to 16 bits in registers",
        layout=FRAGMENTS,
        uses=r"mma\.sync\S+m16n8k16",
        fits=_is_plain,
        fits_rows=_has_few_rows,
        max_rows=32,
        fit_tile=as_listed,
        tiles=(
            Tile(2, 64, _GEMV_STEP, warps=16, registers=128),
            Tile(2, 32, _GEMV_STEP, warps=16, registers=96),
            Tile(4, 64, _GEMV_STEP, warps=16, registers=128, role="matrix"),
            Tile(4, 32, _GEMV_STEP, warps=16, registers=96, role="matrix"),
        ),
    ),
    _hopper(
        "hopper_fp8",
        accepts=OCP_FP8,
        how="the FP8 matrix instruction multiplies them",
        instruction=WGMMA_FP8,
        method=SHARED,
        fits=has_aligned_rows,
        tiles=(
            Tile(16, 64, 256, warps=4, stages=5, registers=80),
            Tile(16, 128, 128, warps=8, stages=5, registers=80),
            Tile(64, 64, 128, warps=4, stages=6, registers=128),
            Tile(64, 128, 128, warps=8, stages=4, registers=80),
            Tile(128, 128, 128, warps=8, stages=6, registers=168),
            Tile(256, 128, 128, warps=8, stages=4, registers=168),
        ),
    ),
    _hopper(
        "hopper_fp4_fp8",
        accepts=lambda x, w: w == "mxfp4" and OCP_FP8(x, x),
        how="our kernel decodes the weight to e4m3 in registers, exactly",
        method=FRAGMENTS_8,
        layout=FP8_FRAGMENTS,
        fits=has_whole_strips,
        widens_to="e4m3",
        tiles=(
            Tile(16, 64, 256, warps=4, stages=6, registers=80, role="matrix"),
            Tile(16, 128, 256, warps=8, stages=5, registers=80),
            Tile(32, 128, 256, warps=8, stages=4, registers=80),
            Tile(64, 64, 128, warps=4, stages=7, registers=128, role="matrix"),
            Tile(64, 128, 128, warps=8, stages=6, registers=80),
            Tile(80, 128, 128, warps=8, stages=5, registers=80, role="groups"),
            Tile(128, 128, 128, warps=8, stages=8, registers=168),
            Tile(256, 128, 128, warps=8, stages=5, registers=168),
        ),
    ),
    _hopper(
        "hopper_fp4",
        accepts=fp4_in_16_bits,
        how="our kernel decodes the weight to 16 bits in registers",
        method=FRAGMENTS_16,
        layout=FRAGMENTS,
        fits=has_whole_strips,
        tiles=(
            Tile(8, 128, 256, warps=8, stages=4, registers=80),
            Tile(16, 128, 256, warps=8, stages=4, registers=80),
            Tile(32, 128, 128, warps=8, stages=6, registers=80),
            Tile(64, 64, 128, warps=4, stages=5, registers=128, role="matrix"),
            Tile(64, 128, 128, warps=8, stages=4, registers=80),
            Tile(128, 64, 128, warps=4, stages=5, registers=168, role="matrix"),
            Tile(128, 128, 128, warps=8, stages=5, registers=168),
            Tile(256, 128, 64, warps=8, stages=6, registers=168),
        ),
    ),
    _hopper(
        "hopper_mxfp8",
        accepts=mxfp8_in_bf16,
        how="our kernel decodes the weight to 16 bits in registers",
        method=FRAGMENTS_16,
        layout=FRAGMENTS,
        fits=has_whole_strips,
        tiles=(
            Tile(16, 64, 256, warps=4, stages=4, registers=128, role="matrix"),
            Tile(16, 128, 128, warps=8, stages=5, registers=80),
            Tile(32, 128, 128, warps=8, stages=4, registers=80),
            Tile(64, 64, 128, warps=4, stages=4, registers=128, role="matrix"),
            Tile(64, 128, 64, warps=8, stages=6, registers=80),
            Tile(128, 64, 128, warps=4, stages=5, registers=168, role="matrix"),
            Tile(128, 128, 128, warps=8, stages=4, registers=168),
            Tile(256, 128, 64, warps=8, stages=5, registers=168),
        ),
    ),
    _hopper(
        "hopper_widened",
        accepts=lambda x, w: w in _WIDENED_WEIGHTS and both_widen(x, w),
        how="our kernel decodes the weight to 16 bits in registers",
        method=WIDENED,
        fits=has_aligned_rows,
        tiles=(
            Tile(16, 64, 256, warps=4, stages=4, registers=128),
            Tile(16, 128, 128, warps=8, stages=5, registers=80),
            Tile(64, 64, 128, warps=4, stages=4, registers=128),
            Tile(64, 128, 128, warps=8, stages=6, registers=168),
            Tile(128, 128, 128, warps=8, stages=4, registers=168),
            Tile(256, 128, 64, warps=8, stages=5, registers=168),
        ),
    ),
)
