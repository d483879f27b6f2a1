"""What `merge_lora` reports."""

from typing import NamedTuple


class MergeReport(NamedTuple):
    """What rounding lost: |stored - (weight + delta)| / |delta| in L2 norms.

    0 is an exact merge, and 1 is as far from it as having no adapter.
    """

    lost: float  # of all quantized layers together
    layers: dict[str, float]
