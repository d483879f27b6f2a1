"""What `compute=` needs on a GPU besides the casts and the FP8 matmuls."""

from functools import partial

from narrowcast.formats.layouts.fragments import FRAGMENTS
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX, Entry, Tile, any_formats
from narrowcast.kernels.contract.families import NO_SM_110
from narrowcast.kernels.contract.specs import int8_linear, linear, recast
from narrowcast.kernels.contract.specs.recast import RecastVariant
from narrowcast.kernels.reference.backend import TORCH
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import Target, any_gpu, having


def _fit_whole_row(tile: Tile, variant: RecastVariant, target: Target) -> Tile:
    """A plain row is read once if registers hold it."""
    if tile.role != "plain":
        return tile
    cols = min(tile.k, max(1024, 1 << (variant.k - 1).bit_length()))
    threads = min(32 * tile.warps, cols // 32)
    return tile._replace(k=cols, warps=max(1, threads // target.warp_size))


_recast = partial(
    Entry,
    "recast",
    "recast",
    "portable.recast",
    how="our kernel rounds the rows",
    backend=TRITON,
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
_NVIDIA_TILES = (Tile(128, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4))
_AMD_TILES = (Tile(128, 128, 64, 8, 2),)

COMPUTE = (
    _recast(
        accepts=lambda source, to: source in ("nvfp4", "mxfp4", "mxfp8"),
        chips=having("mma.sync"),
        layout=FRAGMENTS,
        tiles=(Tile(8, 1, 512, 4, 1),),
    ),
    _recast(
        accepts=any_formats,
        chips=any_gpu,
        tiles=(Tile(4, 1, 1024, 4, 1, role="packed"), Tile(1, 1, 32768, 16, 1, role="plain")),
        fit_tile=_fit_whole_row,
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
        "vendor.int_mm",
        any_formats,
        "torch._int_mm multiplies them with the INT8 matrix instruction",
        TORCH,
        having("cuda", without=("mma.sync",)),
        instruction=r"mma\.sync\S+\.s32\.s8\.s8",
        fits=lambda variant: not variant.experts and variant.n % 8 == 0,
        min_rows=32,
    ),
)
