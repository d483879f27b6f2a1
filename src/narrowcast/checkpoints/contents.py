"""A checkpoint, free of its dialect."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from narrowcast.tensor import QTensor


class Scheme(NamedTuple):
    """What a config says of a layer."""

    weights: str
    activations: str | None = None
    is_static: bool = False  # whether the file holds a scale for the activations


class Recipe(NamedTuple):
    """How a layer was calibrated to quantize its input."""

    format: str
    scale: Tensor | None  # static or global, as a multiplier; None if dynamic; 0 if calibration never reached it


@dataclass
class Contents:
    tensors: dict[str, Tensor]  # by unquantized name; quantized weights are QTensors
    recipes: dict[str, Recipe] = field(default_factory=dict)  # by the weight's name
    kv_scales: dict[str, Tensor] = field(default_factory=dict)  # as <attention>.k_scale and <attention>.v_scale
    dialect: str | None = None
    config: dict[str, object] = field(default_factory=dict)  # config.json, less its quantization settings

    @property
    def packed(self) -> dict[str, QTensor]:
        return {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, QTensor)}
