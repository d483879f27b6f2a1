"""QTensors that are sharded over several devices."""

from narrowcast.distributed import collectives  # noqa: F401  (it registers what they do with a QTensor)
