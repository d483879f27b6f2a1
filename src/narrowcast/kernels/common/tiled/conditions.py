"""Which calls the tuned matmuls can take. The table imports this, so it needs no Triton."""

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts.fragments import STRIP_ROWS
from narrowcast.kernels.contract.entry import Tile
from narrowcast.kernels.contract.specs.linear import LinearVariant, has_narrow_indices
from narrowcast.targets import Target

_LEAST_GATED_N = 128  # a tile holds a strip of the gate and one of up


def has_float32_blocks(name: str) -> bool:
    return FORMATS[name].reach == "block" and FORMATS[name].scale_type == "float32"


def _widens_to_16_bits(x: str) -> bool:
    """Elements times one-byte block scales widen to bf16 exactly; times float32 ones they do not."""
    return x in ("bf16", "fp16") or (x in FORMATS and not has_float32_blocks(x))


def fp4_in_16_bits(x: str, w: str) -> bool:
    return w in ("nvfp4", "mxfp4") and _widens_to_16_bits(x)


def mxfp8_in_bf16(x: str, w: str) -> bool:
    return w == "mxfp8" and x != "fp16" and _widens_to_16_bits(x)


def both_widen(x: str, w: str) -> bool:
    """For a canonical weight. MX scales reach far beyond fp16's range."""
    return _widens_to_16_bits(x) and not (x == "fp16" and FORMATS[w].scale_type == "e8m0")


def has_aligned_rows(variant: LinearVariant) -> bool:
    """Rows of codes are copied from 16-byte boundaries, and rows of one-byte scales four at a time."""
    format = FORMATS[variant.formats[1]]
    is_aligned = variant.k % (16 if format.scale_type == "float32" else 4 * format.block_cols) == 0
    return is_aligned and has_narrow_indices(variant)


def has_whole_strips(variant: LinearVariant) -> bool:
    """In a fragment order, no strip may hold both gate and up rows."""
    return (variant.epilogue != "silu_mul" or variant.n % (2 * STRIP_ROWS) == 0) and has_narrow_indices(variant)


def if_wide_enough(tile: Tile, variant: LinearVariant, target: Target) -> Tile | None:
    return None if variant.epilogue == "silu_mul" and tile.n < _LEAST_GATED_N else tile
