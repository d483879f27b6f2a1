"""The matmuls that are tuned for Hopper, and torch's own."""

from functools import partial

import torch

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS, STRIP_ROWS
from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import FRAGMENTS_8, FRAGMENTS_16, SHARED, WIDENED, Entry, Tile
from narrowcast.kernels.contract.families import OCP_FP8, WGMMA_FP8

# cuBLAS takes scales by row and by block from CUDA 12.9 on. A torch without CUDA is judged by the default build.
_HAS_FINE_SCALES = torch.version.cuda is None or tuple(map(int, torch.version.cuda.split(".")[:2])) >= (12, 9)


def _widens_to_16_bits(x: str) -> bool:
    # Elements times one-byte block scales widen to bf16 exactly; times float32 ones they do not.
    return x in ("bf16", "fp16") or (x in FORMATS and not _has_float32_blocks(x))


def _has_float32_blocks(name: str) -> bool:
    return FORMATS[name].reach == "block" and FORMATS[name].scale_type == "float32"


def _both_widen(x: str, w: str) -> bool:
    exceeds_fp16 = x == "fp16" and FORMATS[w].scale_type == "e8m0"
    is_decoded = FORMATS[w].element.name in ("e4m3", "e5m2", "e2m1")
    return _widens_to_16_bits(x) and _widens_to_16_bits(w) and is_decoded and not exceeds_fp16


def _has_aligned_rows(variant: Variant) -> bool:
    """TMA takes rows of codes on 16-byte boundaries, and rows of one-byte scales are copied four at a time."""
    format = FORMATS[variant.formats[1]]
    return variant.k % (16 if format.scale_type == "float32" else 4 * format.block_cols) == 0


def _has_whole_strips(variant: Variant) -> bool:
    """In a fragment order, no strip may hold both gate and up rows."""
    return variant.epilogue != "silu_mul" or variant.n % (2 * STRIP_ROWS) == 0


def _cublas_pair(x: str, w: str) -> bool:
    """Scales by tensor or row, and not both e5m2."""
    return OCP_FP8(x, w) and "block" not in (FORMATS[x].reach, FORMATS[w].reach) and "e4m3" in x + w


def _is_bare(variant: Variant) -> bool:
    """One product into bf16, with at most a bias."""
    has_options = variant.experts or variant.epilogue or variant.out_format or variant.batch_invariant
    return not has_options and {variant.out_dtype, variant.bias_dtype} <= {None, torch.bfloat16}


_hopper = partial(Entry, op="linear", module="hopper.linear", targets=("sm_90",), gated_n=128)

_scaled_mm = partial(
    Entry,
    "scaled_mm",
    "linear",
    "vendor.scaled_mm",
    how="torch._scaled_mm multiplies them with the FP8 matrix instruction",
    targets=("sm_90",),
    instruction=WGMMA_FP8,
    fits=lambda variant: _is_bare(variant) and variant.k % 16 == variant.n % 16 == 0,
    min_rows=192,  # below these sizes our own kernel is faster
)

HOPPER = (
    _scaled_mm(accepts=lambda x, w: _cublas_pair(x, w) and "row" not in x + w),
    _scaled_mm(accepts=lambda x, w: _HAS_FINE_SCALES and _cublas_pair(x, w), min_rows=1024),
    _scaled_mm(
        accepts=lambda *formats: _HAS_FINE_SCALES and formats == ("fp8_e4m3:1x128", "fp8_e4m3:128x128"),
        fits=lambda variant: _is_bare(variant) and not variant.has_bias and variant.k % 512 == variant.n % 128 == 0,
        row_multiple=4,
    ),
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
