"""QTensors that are sharded over several devices."""

from narrowcast.distributed import collectives, resharding  # noqa: F401  (they register what torch does with a QTensor)
