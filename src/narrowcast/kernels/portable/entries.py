"""The matmuls in plain Triton, for every chip."""

from functools import partial

import torch

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.formats.layouts.word_order import E4M3_FORMATS, FP4_FORMATS, WORD_ORDER, has_whole_rows
from narrowcast.kernels.contract.entry import (
    MOST_NARROW_INDEX,
    NO_SM_110,
    OCP_FP8,
    WGMMA_FP8,
    WIDENS_ON_SM_121,
    Defect,
    Entry,
    Tile,
    any_formats,
    both_in,
)
from narrowcast.kernels.contract.specs.linear import LinearVariant, has_narrow_indices
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import having


def _mixed_types(x: str, w: str) -> bool:
    return FORMATS[x].element.mantissa_bits != FORMATS[w].element.mantissa_bits


def _mixed_widths(x: str, w: str) -> bool:
    return FORMATS[x].element.bits != FORMATS[w].element.bits


def _is_one_bf16_product(variant: LinearVariant) -> bool:
    """Of rows on 16-byte boundaries. For others cuBLAS rounds once more, which takes the error past our bound."""
    has_options = variant.experts or variant.epilogue or variant.out_format or variant.batch_invariant
    is_bf16 = {variant.out_dtype, variant.bias_dtype} <= {None, torch.bfloat16}
    return is_bf16 and not has_options and variant.n % 8 == variant.k % 8 == 0 and has_narrow_indices(variant)


def _on_amd(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Two stages, to fit 64 KiB of shared memory."""
    return tuple(tile._replace(stages=2) for tile in tiles)


# An instruction is reached only from some tile sizes on: n >= 64 for FP8, n = 128 for block scales.
_FP8_TILES = (Tile(16, 64, 128, 4, 3), Tile(64, 64, 128, 4, 3), Tile(128, 128, 128, 8, 3))
_SCALED_TILES = (Tile(16, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3))
_WIDENED_TILES = (Tile(8, 64, 256, 4, 3), Tile(16, 128, 256, 4, 3), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 8, 3))
# With one stage, the kernel loads ahead by itself. A lane gets 32 weights a step, which is one load of FP4.
_CDNA_TILES = (Tile(16, 64, 128, 4, 1), Tile(64, 64, 128, 4, 1), Tile(128, 128, 64, 4, 1))
_RDNA_TILES = (Tile(16, 64, 128, 4, 1), Tile(64, 64, 64, 8, 1), Tile(128, 128, 64, 16, 1))

_matmul = partial(Entry, backend=TRITON, fits=has_narrow_indices, max_rows=MOST_NARROW_INDEX)
_portable_linear = partial(_matmul, op="linear", module="portable.linear")
_fp8 = partial(
    _portable_linear,
    "fp8_dot",
    accepts=OCP_FP8,
    how="the FP8 matrix instruction multiplies them",
    method="fp8",
    tiles=_FP8_TILES,
)
_scaled = partial(
    _portable_linear,
    "scaled_dot",
    how="the block-scaled matrix instruction multiplies them",
    method="scaled",
    tiles=_SCALED_TILES,
)
_widened = partial(
    _portable_linear,
    "widened_dot",
    accepts=any_formats,
    how="our kernel widens the operands to 16 bits",
    tiles=_WIDENED_TILES,
)
_in_word_order = partial(
    _widened,
    accepts=lambda x, w: x == "bf16" and w in FP4_FORMATS + E4M3_FORMATS,
    layout=WORD_ORDER,
    fits=lambda variant: has_narrow_indices(variant) and has_whole_rows(FORMATS[variant.formats[1]], variant.k),
)
_by_slabs = partial(
    _matmul,
    "widened_mm",
    "linear",
    "portable.widened_mm",
    how="our kernel widens the weight to bf16, a slab at a time, and torch multiplies",
    fits=_is_one_bf16_product,
    defects=(NO_SM_110,),
)
_MX = both_in("mxfp8", "mxfp8_e5m2", "mxfp4")

NATIVE_LINEAR = (
    _fp8(chips=having("wgmma"), instruction=WGMMA_FP8),
    _fp8(
        chips=having("mma.sync", "fp8", without=("wgmma", "tcgen05")),
        instruction=r"mma\.sync\S+\.col\.f32\.{w}\.{x}",
        defects=(WIDENS_ON_SM_121,),
    ),
    _fp8(chips=having("tcgen05"), instruction=r"tcgen05\.mma\S+kind::f8f6f4", defects=(NO_SM_110,)),
    _fp8(
        chips=having("mfma", "fp8 fnuz"),
        accepts=both_in("fp8_e4m3fnuz", "fp8_e5m2fnuz", "fp8_e4m3", "fp8_e5m2"),
        how="the FP8 matrix instruction multiplies them, OCP bytes after an exact conversion to FNUZ",
        instruction=r"v_mfma_f32_\w+_{x}_{w}",
        tiles=_on_amd(_FP8_TILES),
        # It swaps the operands but not their types: triton-lang/triton pull request 9567.
        defects=(Defect("gfx942", (3, 7), "picks a wrong instruction", _mixed_types),),
    ),
    _fp8(chips=having("mfma", "fp8"), instruction=r"v_mfma_f32_\w+_f8f6f4", tiles=_on_amd(_FP8_TILES)),
    _fp8(
        chips=having("wmma", "fp8"),
        instruction=r"v_wmma_f32_\w+_{x}_{w}",
        tiles=(Tile(16, 64, 128, 4, 2), Tile(64, 64, 64, 4, 2), Tile(128, 128, 64, 16, 2)),  # larger shares spill
        defects=tuple(Defect(name, (3, 7), "fails to compile it", _mixed_types) for name in ("gfx1200", "gfx1201")),
    ),
    _scaled(
        chips=having("tcgen05"),
        accepts=both_in("nvfp4"),
        instruction=r"tcgen05\.mma\S+kind::mxf4nvf4\.",
        defects=(NO_SM_110,),
    ),
    _scaled(
        chips=having("tcgen05"),
        accepts=both_in("mxfp4"),
        instruction=r"tcgen05\.mma\S+kind::mxf4\.",
        defects=(NO_SM_110,),
    ),
    _scaled(chips=having("tcgen05"), accepts=_MX, instruction=r"tcgen05\.mma\S+kind::mxf8f6f4\.", defects=(NO_SM_110,)),
    _scaled(
        chips=having("mma.sync", "block scales", without=("tcgen05",)),
        accepts=both_in("nvfp4"),
        instruction=r"mma\.sync\S+block_scale\S+\.e2m1\.e2m1\.f32\.ue4m3",
        defects=(Defect("sm_121", (3, 8), "fails to compile it"),),
    ),
    _scaled(
        chips=having("mma.sync", "block scales", without=("tcgen05",)),
        accepts=_MX,
        instruction=r"mma\.sync\S+block_scale\S+\.{w}\.{x}\.f32\.ue8m0",
        defects=(
            *(Defect(name, None, "widens the operands", _mixed_widths) for name in ("sm_120", "sm_121")),
            WIDENS_ON_SM_121,
        ),
    ),
    _scaled(
        chips=having("mfma", "block scales"),
        accepts=_MX,
        instruction=r"v_mfma_scale_f32_\w+_f8f6f4",
        tiles=_on_amd(_SCALED_TILES),
    ),
)
# No kernel of ours is tuned for many rows on these chips. Timed on Hopper, slabs draw level with the mma.sync kernel
# at 256 rows, and with the portable one at 128.
FRAGMENT_SLABS = _by_slabs(
    chips=having("tcgen05"),
    accepts=lambda x, w: x == "bf16" and w in ("nvfp4", "mxfp4"),
    layout=FRAGMENTS,
    tiles=(Tile(8, 1, 512, 4, 1),),
    min_rows=257,
)
CANONICAL_SLABS = _by_slabs(
    chips=lambda target: target.has("tcgen05") or target.has("hip"),
    accepts=lambda x, w: x == "bf16",
    tiles=(Tile(4, 1, 1024, 4, 1),),
    min_rows=129,
)
WIDENED_LINEAR = (
    _widened(chips=having("mma.sync"), defects=(NO_SM_110,)),
    # Where the chip has a convert for the weight's codes, they can stay as they are.
    _in_word_order(chips=having("mfma", without=("cvt fp8",)), tiles=_CDNA_TILES),
    _in_word_order(
        chips=having("mfma", "cvt fp8", without=("block scales",)),
        accepts=lambda x, w: x == "bf16" and w in FP4_FORMATS,
        tiles=_CDNA_TILES,
    ),
    _in_word_order(chips=having("hip", without=("mfma",)), tiles=_RDNA_TILES),
    _widened(chips=having("mfma"), tiles=_CDNA_TILES),
    _widened(chips=having("hip", without=("mfma",)), tiles=_RDNA_TILES),
    _widened(
        chips=having("cuda", without=("mma.sync",)),
        how="our kernel widens the operands and multiplies without tensor cores, which Triton does not use there",
        tiles=(Tile(16, 64, 32, 4, 2), Tile(64, 64, 32, 8, 2)),
    ),
)

_input_gradient = partial(
    _matmul,
    "widened_dot",
    "grouped_input_gradient",
    "portable.input_gradient",
    any_formats,
    "our kernel widens the weight to the gradient's type",
)
INPUT_GRADIENT = (
    _input_gradient(chips=having("mma.sync"), tiles=(Tile(128, 64, 128, 8, 3),), defects=(NO_SM_110,)),
    _input_gradient(chips=having("hip"), tiles=(Tile(64, 64, 128, 4, 2),)),
    _input_gradient(chips=having("cuda", without=("mma.sync",)), tiles=(Tile(32, 32, 128, 8, 2),)),
)

_unpack = partial(
    Entry,
    "unpack_fragments",
    "unpack",
    "portable.unpack",
    how="our kernel puts the bits back in order",
    backend=TRITON,
    chips=having("mma.sync"),
    tiles=(Tile(16, 1, 256, warps=4),),
    defects=(NO_SM_110,),
    fits=lambda variant: 16 * variant.k <= MOST_NARROW_INDEX,  # the words of a strip
    max_rows=MOST_NARROW_INDEX,
)
UNPACK = (
    _unpack(accepts=lambda w: w in ("nvfp4", "mxfp4", "mxfp8"), layout=FRAGMENTS),
    _unpack(accepts=lambda w: w == "mxfp4", layout=FP8_FRAGMENTS),
    Entry(
        "unpack_words",
        "unpack",
        "portable.unpack_words",
        accepts=lambda w: w in FP4_FORMATS + E4M3_FORMATS,
        how="our kernel puts the bits back in order",
        backend=TRITON,
        chips=having("hip", without=("block scales",)),
        tiles=(Tile(1, 1, 1024, warps=8),),
        layout=WORD_ORDER,
        fits=lambda variant: has_whole_rows(FORMATS[variant.formats[0]], variant.k),
    ),
)
