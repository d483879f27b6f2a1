"""The casts to and from every format."""

from collections.abc import Callable
from functools import partial

from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.entry import NO_SM_110, Entry, Tile, any_formats
from narrowcast.kernels.contract.specs.cast import MAX_ROW_IN_REGISTERS
from narrowcast.kernels.contract.specs.hadamard import has_kernels
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import any_gpu, having

_ROW_TILES = (Tile(1, 1, 2048, 4, 1), Tile(16, 1, 128, 4, 1))
_CAST_TILES = (
    *(tile._replace(role="rows") for tile in _ROW_TILES),
    Tile(32, 1, 64, 2, 1, role="columns"),
    Tile(128, 1, 64, 4, 1, role="columns"),
    Tile(128, 1, 128, 8, 1, role="square"),
    # A shorter row takes a share of this one. The cap on registers lets two half-sized blocks share a processor.
    Tile(1, 1, MAX_ROW_IN_REGISTERS, 16, 1, registers=128, role="whole rows"),
)
_NVIDIA_FP8 = having("cuda", "cvt fp8")
_AMD_FNUZ = having("hip", "cvt fp8", "fp8 fnuz")
_AMD_OCP = having("hip", "cvt fp8", "fp8")


def _elements(position: int, *names: str) -> Callable[..., bool]:
    return lambda *formats: formats[position] in FORMATS and FORMATS[formats[position]].element.name in names


_CONVERTS = "the chip's convert instruction does the work"
_ARITHMETIC = "our kernel rounds by float32 arithmetic"
_quantize = partial(Entry, "cast", "quantize", "portable.quantize", how=_CONVERTS, backend=TRITON, tiles=_CAST_TILES)
_dequantize = partial(Entry, "cast", "dequantize", "common.dequantize", how=_CONVERTS, backend=TRITON, tiles=_ROW_TILES)

CASTS = (
    # Our own PTX: on sm_89, Triton's cast goes through fp16 and rounds twice.
    _quantize(
        accepts=_elements(1, "e4m3", "e5m2"),
        chips=_NVIDIA_FP8,
        instruction=r"cvt\.rn\.satfinite\.{w}x2\.f32",
        method="ptx",
        defects=(NO_SM_110,),
    ),
    _quantize(
        accepts=_elements(1, "e2m1", "e2m3", "e3m2"),
        chips=having("cvt fp4"),
        instruction=r"cvt\.rn\.satfinite\.{w}x2\.f32",
        method="ptx",
        defects=(NO_SM_110,),
    ),
    _quantize(
        accepts=_elements(1, "e4m3fnuz", "e5m2fnuz"),
        chips=_AMD_FNUZ,
        instruction="v_cvt_pk_{w}_f32",
        method="triton",
    ),
    _quantize(
        accepts=_elements(1, "e4m3", "e5m2"),
        chips=_AMD_OCP,
        instruction="v_cvt_scalef32_pk_{w}_f32",
        method="triton",
    ),
    _quantize(
        accepts=_elements(1, "e2m1"), chips=having("mma.sync", without=("cvt fp4",)), how=_ARITHMETIC, method="ramps"
    ),
    _quantize(accepts=any_formats, chips=any_gpu, how=_ARITHMETIC, defects=(NO_SM_110,)),
    _dequantize(
        accepts=_elements(0, "e4m3", "e5m2"),
        chips=_NVIDIA_FP8,
        instruction=r"cvt\.rn\.f16x2\.{x}x2",
        defects=(NO_SM_110,),
    ),
    _dequantize(accepts=_elements(0, "e4m3fnuz", "e5m2fnuz"), chips=_AMD_FNUZ, instruction="v_cvt_pk_f32_{x}"),
    _dequantize(accepts=_elements(0, "e4m3", "e5m2"), chips=_AMD_OCP, instruction="v_cvt_scalef32_pk_f32_{x}"),
    _dequantize(accepts=any_formats, chips=any_gpu, how="our kernel decodes the bytes itself", defects=(NO_SM_110,)),
    Entry(
        *("hadamard", "hadamard", "portable.hadamard", any_formats, "our kernel adds in float32", TRITON, any_gpu),
        tiles=(Tile(64, 1, 2048, 4, 1),),
        fits=has_kernels,
        defects=(NO_SM_110,),
    ),
)
