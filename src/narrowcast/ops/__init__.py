"""The public ops: validate, then call a torch.library op that exists on every platform."""

from narrowcast.ops import dequantize, tensor_ops  # noqa: F401  (they register what QTensor's methods call)
