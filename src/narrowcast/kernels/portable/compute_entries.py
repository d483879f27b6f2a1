"""What `compute=` needs on a GPU besides the casts and the FP8 matmuls."""

from functools import partial

from narrowcast.formats.layouts.fragments import FRAGMENTS
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX, NO_SM_110, Entry, Tile, any_formats
from narrowcast.kernels.contract.specs import int8_linear, linear, recast
from narrowcast.kernels.contract.specs.recast import RecastVariant
from narrowcast.kernels.reference.entries import TORCH
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import Target, any_gpu, having

_VALUES_A_THREAD = 32
# A step, for rows that are too long for one. Few rows and long steps were the fastest on Hopper.
_STEP_VALUES = 8192
_LONGEST_PAIR = Tile(2, 1, 32768, 16, 1)  # of rows that stay packed in registers


def _fit_whole_row(tile: Tile, variant: RecastVariant, target: Target) -> Tile:
    """A row is read once if the listed tile holds it."""
    cols = max(1024, 1 << (variant.k - 1).bit_length())
    cols = cols if cols <= tile.k else _STEP_VALUES // tile.m
    threads = min(32 * tile.warps, tile.m * cols // _VALUES_A_THREAD)
    return tile._replace(k=cols, warps=max(1, threads // target.warp_size))


def _fit_pair(tile: Tile, variant: RecastVariant, target: Target) -> Tile:
    cols = max(1024, 1 << (variant.k - 1).bit_length())
    return tile._replace(k=cols, warps=max(1, tile.warps * cols // tile.k))


_recast = partial(
    Entry,
    "recast",
    "recast",
    "portable.recast",
    how="our kernel rounds the rows",
    backend=TRITON,
    fit_tile=_fit_whole_row,
    fits=recast.has_narrow_indices,
    max_rows=MOST_NARROW_INDEX,
    defects=(NO_SM_110,),
)
_int8 = partial(
    Entry,
    "int8_dot",
    int8_linear.OP,
    "portable.int8_linear",
    any_formats,
    "the INT8 matrix instruction multiplies them",
    TRITON,
    fits=linear.has_narrow_indices,
    max_rows=MOST_NARROW_INDEX,
)
# Of seven tiles, this was the fastest for every shape on Hopper with mma.sync.
_NVIDIA_TILES = (Tile(128, 128, 128, 4, 3),)
_AMD_TILES = (Tile(128, 128, 64, 8, 2),)

COMPUTE = (
    _recast(
        accepts=lambda source, to: source in ("nvfp4", "mxfp4") and to == "fp8_e4m3:row",
        chips=having("cuda", "cvt fp8"),
        layout=FRAGMENTS,
        method="bf16x2",
        fits=lambda variant: variant.k % 16 == 0 and variant.k <= _LONGEST_PAIR.k,
        fit_tile=_fit_pair,
        tiles=(_LONGEST_PAIR,),
    ),
    _recast(
        accepts=lambda source, to: source in ("nvfp4", "mxfp4", "mxfp8"),
        chips=having("mma.sync"),
        layout=FRAGMENTS,
        tiles=(Tile(2, 1, 8192, 16, 1),),
    ),
    _recast(
        accepts=any_formats,
        chips=any_gpu,
        tiles=(Tile(1, 1, 16384, 16, 1, role="packed"), Tile(1, 1, 32768, 16, 1, role="plain")),
    ),
    _int8(chips=having("wgmma"), instruction=r"wgmma\.mma_async\S+\.s32\.s8\.s8", tiles=_NVIDIA_TILES),
    _int8(
        chips=having("mma.sync", without=("wgmma",)),
        instruction=r"(mma\.sync\S+\.s32\.s8\.s8|tcgen05\.mma\S+kind::i8)",
        tiles=_NVIDIA_TILES,
        defects=(NO_SM_110,),
    ),
    _int8(chips=having("mfma"), instruction=r"v_mfma_i32_\w+i8", tiles=_AMD_TILES),
    _int8(chips=having("wmma"), instruction=r"v_wmma_i32_\w+_iu8", tiles=_AMD_TILES),
    # Its conditions are those of torch's aten/src/ATen/native/cuda/Blas.cpp.
    Entry(
        "int_mm",
        int8_linear.OP,
        "vendor.calls",
        any_formats,
        "torch._int_mm multiplies them with the INT8 matrix instruction",
        TORCH,
        having("cuda", without=("mma.sync",)),
        instruction=r"mma\.sync\S+\.s32\.s8\.s8",
        fits=lambda variant: not variant.experts and variant.n % 8 == 0,
        min_rows=32,
    ),
)
