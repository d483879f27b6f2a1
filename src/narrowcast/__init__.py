"""FP8, MX and NVFP4 for PyTorch on any GPU."""

from narrowcast import distributed, overrides  # noqa: F401  (they teach torch's functions about QTensor)
from narrowcast.calibration.calibrate import calibrate
from narrowcast.checkpoints.dialects import load_tensors
from narrowcast.compat import pickles
from narrowcast.errors import CheckpointError, NarrowcastError, UnsupportedError
from narrowcast.evaluation.scoring import evaluate
from narrowcast.formats.swizzle import swizzle_scales, unswizzle_scales
from narrowcast.fusion import fusion_options
from narrowcast.integrations.config import QuantizationConfig, register
from narrowcast.integrations.transformers.generation.optimize import optimize
from narrowcast.integrations.transformers.loading import load
from narrowcast.integrations.transformers.saving import save
from narrowcast.ops.attention import attention
from narrowcast.ops.fused import rms_norm_quantize, silu_mul_quantize
from narrowcast.ops.linear import grouped_linear, linear
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize, quantize_both
from narrowcast.ops.supports import is_arch, supports
from narrowcast.tensor import QTensor
from narrowcast.training.aware import quantization_aware
from narrowcast.training.merging import merge_lora
from narrowcast.training.recipes import convert_for_training
from narrowcast.weights.dequantize_model import dequantize_model
from narrowcast.weights.load_into import load_into
from narrowcast.weights.quantize_model import quantize_model

pickles.forward_old_names(pickles.MOVED)

__version__ = "0.2.0"

__all__ = [
    "CheckpointError",
    "NarrowcastError",
    "QTensor",
    "QuantizationConfig",
    "UnsupportedError",
    "attention",
    "calibrate",
    "convert_for_training",
    "dequantize_model",
    "evaluate",
    "fusion_options",
    "grouped_linear",
    "is_arch",
    "linear",
    "load",
    "load_into",
    "load_tensors",
    "merge_lora",
    "optimize",
    "prepare",
    "quantization_aware",
    "quantize",
    "quantize_both",
    "quantize_model",
    "register",
    "rms_norm_quantize",
    "save",
    "silu_mul_quantize",
    "supports",
    "swizzle_scales",
    "unswizzle_scales",
]
