"""FP8, MX and NVFP4 for PyTorch on any GPU."""

from narrowcast.errors import CheckpointError, NarrowcastError, UnsupportedError
from narrowcast.formats.swizzle import swizzle_scales, unswizzle_scales
from narrowcast.models.loading import load
from narrowcast.models.quantize_model import quantize_model
from narrowcast.ops.linear import linear
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize
from narrowcast.ops.supports import is_arch, supports
from narrowcast.tensor import QTensor

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "NarrowcastError",
    "QTensor",
    "UnsupportedError",
    "is_arch",
    "linear",
    "load",
    "prepare",
    "quantize",
    "quantize_model",
    "supports",
    "swizzle_scales",
    "unswizzle_scales",
]
