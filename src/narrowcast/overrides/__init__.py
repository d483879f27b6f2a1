"""What torch's own functions do with a QTensor. Importing these modules registers it."""

from narrowcast.overrides import products, reading, surgery, tensor_ops  # noqa: F401
