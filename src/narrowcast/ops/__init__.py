"""The public ops: validate, then call a torch.library op that exists on every platform."""

from narrowcast.ops import dequantize  # noqa: F401  (it registers what QTensor.dequantize calls)
