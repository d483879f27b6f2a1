"""The kernel table: the one place that says what runs where. Of the entries that fit, the first serves."""

from collections.abc import Callable
from functools import partial

import torch

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.fragments import FP8_FRAGMENTS, FRAGMENTS
from narrowcast.kernels.calls import MAX_ROW_IN_REGISTERS, Variant
from narrowcast.kernels.entry import FRAGMENTS_8, FRAGMENTS_16, SHARED, WIDENED, Defect, Entry, Tile, any_formats
from narrowcast.targets import GPU_TARGETS

# Values have been checked on these chips with these Triton versions. All else is compiled only.
RUN_ON = {"sm_90": ((3, 6),)}

_TCGEN = ("sm_100", "sm_103", "sm_110")
_RTX_BLACKWELL = ("sm_120", "sm_121")
_NVIDIA_FROM_AMPERE = ("sm_80", "sm_86", "sm_89", "sm_90", *_TCGEN, *_RTX_BLACKWELL)
_AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")

_NO_SM_110 = Defect("sm_110", (3, 7), "fails to compile it")  # 3.6's assembler does not know the chip
_WIDENS_ON_SM_121 = Defect("sm_121", (3, 8), "widens the operands")


def _both_in(*stems: str) -> Callable[[str, str], bool]:
    return lambda x, w: x.partition(":")[0] in stems and w.partition(":")[0] in stems


def _mixed_types(x: str, w: str) -> bool:
    return FORMATS[x].element.mantissa_bits != FORMATS[w].element.mantissa_bits


def _mixed_widths(x: str, w: str) -> bool:
    return FORMATS[x].element.bits != FORMATS[w].element.bits


def _mx_with_fp6(x: str, w: str) -> bool:
    return x.startswith("mx") and w.startswith("mx") and "fp6" in x + w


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


def _cublas_pair(x: str, w: str) -> bool:
    """Scales by tensor or row, and not both e5m2."""
    return _OCP_FP8(x, w) and "block" not in (FORMATS[x].reach, FORMATS[w].reach) and "e4m3" in x + w


def _is_bare(variant: Variant) -> bool:
    """One product into bf16, with at most a bias."""
    has_options = variant.experts or variant.epilogue or variant.out_format or variant.batch_invariant
    return not has_options and {variant.out_dtype, variant.bias_dtype} <= {None, torch.bfloat16}


def _on_amd(tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    """Two stages, to fit 64 KiB of shared memory."""
    return tuple(tile._replace(stages=2) for tile in tiles)


# An instruction is reached only from some tile sizes on: n >= 64 for FP8, n = 128 for block scales.
_FP8_TILES = (Tile(16, 64, 128, 4, 3), Tile(64, 64, 128, 4, 3), Tile(128, 128, 128, 8, 3))
_SCALED_TILES = (Tile(16, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3))
_WIDENED_TILES = (Tile(16, 64, 128, 4, 3), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 8, 3))

_OCP_FP8 = _both_in("fp8_e4m3", "fp8_e5m2")
_portable_linear = partial(Entry, op="linear", module="portable.linear")
_fp8 = partial(
    _portable_linear,
    "fp8_dot",
    accepts=_OCP_FP8,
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
_MX = _both_in("mxfp8", "mxfp8_e5m2", "mxfp4")

_WGMMA_FP8 = r"wgmma\.mma_async\S+\.f32\.{w}\.{x}"
_hopper = partial(Entry, op="linear", module="hopper.linear", targets=("sm_90",), gated_n=128)

_scaled_mm = partial(
    Entry,
    "scaled_mm",
    "linear",
    "vendor.scaled_mm",
    how="torch._scaled_mm multiplies them with the FP8 matrix instruction",
    targets=("sm_90",),
    instruction=_WGMMA_FP8,
    fits=lambda variant: _is_bare(variant) and variant.k % 16 == variant.n % 16 == 0,
    min_rows=192,  # below these sizes our own kernel is faster
)

_HOPPER = (
    _scaled_mm(accepts=lambda x, w: _cublas_pair(x, w) and "row" not in x + w),
    _scaled_mm(accepts=_cublas_pair, min_rows=1024),
    _scaled_mm(
        accepts=lambda *formats: formats == ("fp8_e4m3:1x128", "fp8_e4m3:128x128"),
        fits=lambda variant: _is_bare(variant) and not variant.has_bias and variant.k % 512 == variant.n % 128 == 0,
        row_multiple=4,
    ),
    _hopper(
        "hopper_fp8",
        accepts=_OCP_FP8,
        how="the FP8 matrix instruction multiplies them",
        instruction=_WGMMA_FP8,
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
    _fp8(targets=("sm_90",), instruction=_WGMMA_FP8),
    _hopper(
        "hopper_fp4_fp8",
        accepts=lambda x, w: w == "mxfp4" and _OCP_FP8(x, x),
        how="our kernel decodes the weight to e4m3 in registers, exactly",
        method=FRAGMENTS_8,
        layout=FP8_FRAGMENTS,
        widens_to="e4m3",
        tiles=(
            Tile(16, 64, 256, warps=4, stages=6, registers=80),
            Tile(16, 128, 256, warps=8, stages=5, registers=80),
            Tile(32, 128, 256, warps=8, stages=4, registers=80),
            Tile(64, 64, 128, warps=4, stages=7, registers=128),
            Tile(64, 128, 128, warps=8, stages=6, registers=80),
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
        tiles=(
            Tile(8, 128, 256, warps=8, stages=4, registers=80),
            Tile(16, 128, 256, warps=8, stages=4, registers=80),
            Tile(32, 128, 128, warps=8, stages=6, registers=80),
            Tile(64, 64, 128, warps=4, stages=5, registers=128),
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

_LINEAR = (
    *_HOPPER,
    _fp8(
        targets=("sm_89", *_RTX_BLACKWELL),
        instruction=r"mma\.sync\S+\.col\.f32\.{w}\.{x}",
        defects=(_WIDENS_ON_SM_121,),
    ),
    _fp8(targets=_TCGEN, instruction=r"tcgen05\.mma\S+kind::f8f6f4", defects=(_NO_SM_110,)),
    _fp8(
        targets=("gfx942",),
        accepts=_both_in("fp8_e4m3fnuz", "fp8_e5m2fnuz", "fp8_e4m3", "fp8_e5m2"),
        how="the FP8 matrix instruction multiplies them, OCP bytes after an exact conversion to FNUZ",
        instruction=r"v_mfma_f32_\w+_{x}_{w}",
        tiles=_on_amd(_FP8_TILES),
        # It swaps the operands but not their types: triton-lang/triton pull request 9567.
        defects=(Defect("gfx942", (3, 7), "picks a wrong instruction", _mixed_types),),
    ),
    _fp8(targets=("gfx950",), instruction=r"v_mfma_f32_\w+_f8f6f4", tiles=_on_amd(_FP8_TILES)),
    _fp8(
        targets=("gfx1201",),
        instruction=r"v_wmma_f32_\w+_{x}_{w}",
        tiles=_on_amd(_FP8_TILES),
        defects=(Defect("gfx1201", (3, 7), "fails to compile it", _mixed_types),),
    ),
    _scaled(
        targets=_TCGEN, accepts=_both_in("nvfp4"), instruction=r"tcgen05\.mma\S+kind::mxf4nvf4\.", defects=(_NO_SM_110,)
    ),
    _scaled(
        targets=_TCGEN, accepts=_both_in("mxfp4"), instruction=r"tcgen05\.mma\S+kind::mxf4\.", defects=(_NO_SM_110,)
    ),
    _scaled(targets=_TCGEN, accepts=_MX, instruction=r"tcgen05\.mma\S+kind::mxf8f6f4\.", defects=(_NO_SM_110,)),
    _scaled(
        targets=_RTX_BLACKWELL,
        accepts=_both_in("nvfp4"),
        instruction=r"mma\.sync\S+block_scale\S+\.e2m1\.e2m1\.f32\.ue4m3",
        defects=(Defect("sm_121", (3, 8), "fails to compile it"),),
    ),
    _scaled(
        targets=_RTX_BLACKWELL,
        accepts=_MX,
        instruction=r"mma\.sync\S+block_scale\S+\.{w}\.{x}\.f32\.ue8m0",
        defects=(
            *(Defect(name, None, "widens the operands", _mixed_widths) for name in _RTX_BLACKWELL),
            _WIDENS_ON_SM_121,
        ),
    ),
    _scaled(targets=("gfx950",), accepts=_MX, instruction=r"v_mfma_scale_f32_\w+_f8f6f4", tiles=_on_amd(_SCALED_TILES)),
    _widened(targets=_NVIDIA_FROM_AMPERE, defects=(_NO_SM_110,)),
    _widened(targets=_AMD, tiles=_on_amd(_WIDENED_TILES)),
    _widened(
        targets=("sm_75",),
        how="our kernel widens the operands and multiplies without tensor cores, which Triton does not use there",
        tiles=(Tile(16, 64, 32, 4, 2), Tile(64, 64, 32, 8, 2)),
    ),
)

_input_gradient = partial(
    Entry,
    "widened_dot",
    "grouped_input_gradient",
    "portable.input_gradient",
    any_formats,
    "our kernel widens the weight to the gradient's type",
)
_INPUT_GRADIENT = (
    _input_gradient(targets=_NVIDIA_FROM_AMPERE, tiles=(Tile(128, 64, 128, 8, 3),), defects=(_NO_SM_110,)),
    _input_gradient(targets=_AMD, tiles=(Tile(64, 64, 128, 4, 2),)),
    _input_gradient(targets=("sm_75",), tiles=(Tile(32, 32, 128, 8, 2),)),
)

_ROW_TILES = (Tile(1, 1, 2048, 4, 1), Tile(16, 1, 128, 4, 1))
_CAST_TILES = (
    *(tile._replace(role="rows") for tile in _ROW_TILES),
    Tile(32, 1, 64, 4, 1, role="columns"),
    Tile(128, 1, 128, 8, 1, role="columns"),
    Tile(128, 1, 128, 8, 1, role="square"),
    # A shorter row takes a share of this one. The cap on registers lets two half-sized blocks share a processor.
    Tile(1, 1, MAX_ROW_IN_REGISTERS, 16, 1, registers=128, role="whole rows"),
)
_NVIDIA_FP8 = ("sm_89", "sm_90", *_TCGEN, *_RTX_BLACKWELL)


def _elements(position: int, *names: str) -> Callable[..., bool]:
    return lambda *formats: formats[position] in FORMATS and FORMATS[formats[position]].element.name in names


_CONVERTS = "the chip's convert instruction does the work"
_ARITHMETIC = "our kernel rounds by float32 arithmetic"
_quantize = partial(Entry, "cast", "quantize", "portable.quantize", how=_CONVERTS, tiles=_CAST_TILES)
_dequantize = partial(Entry, "cast", "dequantize", "portable.dequantize", how=_CONVERTS, tiles=_ROW_TILES)

_CASTS = (
    # Our own PTX: on sm_89, Triton's cast goes through fp16 and rounds twice.
    _quantize(
        accepts=_elements(1, "e4m3", "e5m2"),
        targets=_NVIDIA_FP8,
        instruction=r"cvt\.rn\.satfinite\.{w}x2\.f32",
        method="ptx",
        defects=(_NO_SM_110,),
    ),
    _quantize(
        accepts=_elements(1, "e2m1", "e2m3", "e3m2"),
        targets=(*_TCGEN, *_RTX_BLACKWELL),
        instruction=r"cvt\.rn\.satfinite\.{w}x2\.f32",
        method="ptx",
        defects=(_NO_SM_110,),
    ),
    _quantize(
        accepts=_elements(1, "e4m3fnuz", "e5m2fnuz"),
        targets=("gfx942",),
        instruction="v_cvt_pk_{w}_f32",
        method="triton",
    ),
    _quantize(
        accepts=_elements(1, "e4m3", "e5m2"),
        targets=("gfx950",),
        instruction="v_cvt_scalef32_pk_{w}_f32",
        method="triton",
    ),
    _quantize(
        accepts=_elements(1, "e2m1"), targets=("sm_80", "sm_86", "sm_89", "sm_90"), how=_ARITHMETIC, method="ramps"
    ),
    _quantize(accepts=any_formats, targets=GPU_TARGETS, how=_ARITHMETIC, defects=(_NO_SM_110,)),
    _dequantize(
        accepts=_elements(0, "e4m3", "e5m2"),
        targets=_NVIDIA_FP8,
        instruction=r"cvt\.rn\.f16x2\.{x}x2",
        defects=(_NO_SM_110,),
    ),
    _dequantize(accepts=_elements(0, "e4m3fnuz", "e5m2fnuz"), targets=("gfx942",), instruction="v_cvt_pk_f32_{x}"),
    _dequantize(accepts=_elements(0, "e4m3", "e5m2"), targets=("gfx950",), instruction="v_cvt_scalef32_pk_f32_{x}"),
    _dequantize(
        accepts=any_formats, targets=GPU_TARGETS, how="our kernel decodes the bytes itself", defects=(_NO_SM_110,)
    ),
)

TABLE = (
    *_LINEAR,
    *_INPUT_GRADIENT,
    *_CASTS,
    *(
        Entry("reference", op, f"reference.{op}", any_formats, "plain PyTorch runs it")
        for op in ("linear", "grouped_input_gradient", "quantize", "dequantize")
    ),
)


def why_not_native(op: str, formats: tuple[str, ...], target: str) -> str:
    """The cause, where the table has no native entry at all."""
    if op in ("quantize", "dequantize"):
        element = next(FORMATS[name].element.name for name in formats if name in FORMATS)
        return f"we use no convert instruction for {element} on {target}"
    if _mx_with_fp6(*formats) and target in (*_TCGEN, *_RTX_BLACKWELL, "gfx950"):
        return f"Triton has no type for {target}'s FP6 instruction"
    return f"{target} has no matrix instruction for {' x '.join(formats)}"
