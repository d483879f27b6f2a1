"""The matmuls that are tuned for Hopper."""

from functools import partial

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS, STRIP_ROWS
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.families import NO_SM_110, OCP_FP8, WGMMA_FP8
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.hopper.spec import FRAGMENTS_8, FRAGMENTS_16, SHARED, WIDENED
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import Target, having

# The canonical weights that widen.py reads.
_WIDENED_WEIGHTS = (
    *(f"fp8_{element}:{reach}" for element in ("e4m3", "e5m2") for reach in ("tensor", "row")),
    *("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"),
)
_LEAST_GATED_N = 128  # a tile holds a strip of the gate and one of up


def _widens_to_16_bits(x: str) -> bool:
    # Elements times one-byte block scales widen to bf16 exactly; times float32 ones they do not.
    return x in ("bf16", "fp16") or (x in FORMATS and not _has_float32_blocks(x))


def _has_float32_blocks(name: str) -> bool:
    return FORMATS[name].reach == "block" and FORMATS[name].scale_type == "float32"


def _both_widen(x: str, w: str) -> bool:
    exceeds_fp16 = x == "fp16" and FORMATS[w].scale_type == "e8m0"
    return _widens_to_16_bits(x) and w in _WIDENED_WEIGHTS and not exceeds_fp16


def _has_aligned_rows(variant: LinearVariant) -> bool:
    """TMA takes rows of codes on 16-byte boundaries, and rows of one-byte scales are copied four at a time."""
    format = FORMATS[variant.formats[1]]
    return variant.k % (16 if format.scale_type == "float32" else 4 * format.block_cols) == 0


def _has_whole_strips(variant: LinearVariant) -> bool:
    """In a fragment order, no strip may hold both gate and up rows."""
    return variant.epilogue != "silu_mul" or variant.n % (2 * STRIP_ROWS) == 0


def _if_wide_enough(tile: Tile, variant: LinearVariant, target: Target) -> Tile | None:
    return None if variant.epilogue == "silu_mul" and tile.n < _LEAST_GATED_N else tile


_hopper = partial(
    Entry, op="linear", module="hopper.linear", backend=TRITON, chips=having("wgmma"), fit_tile=_if_wide_enough
)
_unweave = partial(
    Entry,
    "unweave",
    "unpack",
    "hopper.unweave",
    how="our kernel puts the bits back in order",
    backend=TRITON,
    chips=having("mma.sync"),
    tiles=(Tile(16, 1, 256, warps=4),),
    defects=(NO_SM_110,),
)

HOPPER = (
    _unweave(accepts=lambda w: w in ("nvfp4", "mxfp4"), layout=FRAGMENTS),
    _unweave(accepts=lambda w: w == "mxfp4", layout=FP8_FRAGMENTS),
    _hopper(
        "hopper_fp8",
        accepts=OCP_FP8,
        how="the FP8 matrix instruction multiplies them",
        instruction=WGMMA_FP8,
        method=SHARED,
        fits=_has_aligned_rows,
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
        fits=_has_whole_strips,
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
        accepts=lambda x, w: w in ("nvfp4", "mxfp4") and _widens_to_16_bits(x),
        how="our kernel decodes the weight to 16 bits in registers",
        method=FRAGMENTS_16,
        layout=FRAGMENTS,
        fits=_has_whole_strips,
        tiles=(
            Tile(8, 128, 256, warps=8, stages=4, registers=80),
            Tile(16, 128, 256, warps=8, stages=4, registers=80),
            Tile(32, 128, 128, warps=8, stages=6, registers=80),
            Tile(64, 64, 128, warps=4, stages=5, registers=128, role="matrix"),
            Tile(64, 128, 128, warps=8, stages=4, registers=80),
            Tile(128, 128, 128, warps=8, stages=5, registers=168),
            Tile(256, 128, 64, warps=8, stages=6, registers=168),
        ),
    ),
    _hopper(
        "hopper_widened",
        accepts=_both_widen,
        how="our kernel decodes the weight to 16 bits in registers",
        method=WIDENED,
        fits=_has_aligned_rows,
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
