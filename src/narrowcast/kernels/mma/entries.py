"""The matmuls that are tuned for mma.sync."""

from functools import partial

from narrowcast.formats.layouts.fragments import FRAGMENTS
from narrowcast.kernels.common.tiled.conditions import (
    both_widen,
    fp4_in_16_bits,
    has_aligned_rows,
    has_float32_blocks,
    has_whole_strips,
    if_wide_enough,
    mxfp8_in_bf16,
)
from narrowcast.kernels.common.tiled.schedule import MIN_STEP
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX, NO_SM_110, Entry, Tile
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.mma.costs import ring_size
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import Target, having

# The weights that canonical.py reads. It has no place for e5m2's infinities.
_CANONICAL_WEIGHTS = (
    *(f"fp8_e4m3:{reach}" for reach in ("tensor", "row", "1x128", "128x128")),
    *("mxfp8", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "nvfp4"),
)


def _takes_canonical(x: str, w: str) -> bool:
    """A float32 scale's power of two goes into the operand, for which fp16 has no room."""
    return w in _CANONICAL_WEIGHTS and both_widen(x, w) and not (x == "fp16" and has_float32_blocks(w))


def _fit_byte_tile(tile: Tile, variant: LinearVariant, target: Target) -> Tile | None:
    """A long step reads memory better, but four warps alone cannot keep an SM busy."""
    is_too_long = tile.k > MIN_STEP and ring_size(target, tile, has_half_bytes=False).blocks == 1
    return if_wide_enough(tile._replace(k=MIN_STEP, registers=128) if is_too_long else tile, variant, target)


_mma = partial(
    Entry,
    op="linear",
    module="mma.linear",
    how="our kernel decodes the weight to 16 bits in registers",
    backend=TRITON,
    chips=having("mma.sync", "cp.async", without=("wgmma", "tcgen05")),
    fit_tile=if_wide_enough,
    uses=r"mma\.sync\S+m16n8k16",
    max_rows=MOST_NARROW_INDEX,
)

_BYTE_TILES = (
    Tile(8, 64, 256, warps=4, stages=5, registers=255),
    Tile(16, 64, 256, warps=4, stages=4, registers=255),
    Tile(16, 128, 128, warps=4, stages=4, registers=168),
    Tile(32, 64, 128, warps=4, stages=3, registers=168),
    Tile(64, 64, 128, warps=4, stages=3, registers=168),
    Tile(64, 128, 128, warps=4, stages=3, registers=255),
    Tile(128, 128, 64, warps=4, stages=3, registers=255),
)

MMA = (
    _mma(
        "mma_fp4",
        accepts=fp4_in_16_bits,
        chips=having("mma.sync", "cp.async", without=("wgmma",)),  # few rows are bound by memory, even with tcgen05
        defects=(NO_SM_110,),
        layout=FRAGMENTS,
        fits=has_whole_strips,
        tiles=(
            Tile(8, 64, 256, warps=4, stages=4, registers=128),
            Tile(8, 128, 128, warps=4, stages=4, registers=128),
            Tile(16, 64, 256, warps=4, stages=3, registers=128),
            Tile(16, 128, 128, warps=4, stages=4, registers=128),
            Tile(32, 64, 128, warps=4, stages=4, registers=128),
            Tile(32, 128, 128, warps=4, stages=4, registers=168),
            Tile(64, 64, 128, warps=4, stages=3, registers=168),
            Tile(64, 128, 64, warps=4, stages=4, registers=168),
            Tile(128, 128, 64, warps=4, stages=4, registers=255),
        ),
    ),
    _mma(
        "mma_mxfp8",
        accepts=mxfp8_in_bf16,
        layout=FRAGMENTS,
        fits=has_whole_strips,
        tiles=_BYTE_TILES,
        fit_tile=_fit_byte_tile,
    ),
    _mma(
        "mma_widened",
        accepts=_takes_canonical,
        fits=has_aligned_rows,
        tiles=_BYTE_TILES,
        fit_tile=_fit_byte_tile,
    ),
)
