"""What a dialect's reader returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Recipe(NamedTuple):
    """How a layer was calibrated to quantize its input."""

    format: str
    scale: Tensor | None  # static or global, as a multiplier; None for a dynamic one


@dataclass
class Contents:
    tensors: dict[str, Tensor]  # by unquantized name; quantized weights are QTensors
    recipes: dict[str, Recipe] = field(default_factory=dict)  # by the weight's name
