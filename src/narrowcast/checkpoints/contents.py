"""A checkpoint, free of its dialect."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from safetensors import safe_open
from torch import Tensor

from narrowcast.tensor import QTensor

Settings = dict[str, Any]  # a JSON object from a file

INPUT_FACTORS = ".pre_quant_scale"  # multiplies a layer's input
INPUT_ROTATION, OUTPUT_ROTATION = ROTATIONS = ".input_rotation", ".output_rotation"  # as rotations.py has them
TRANSFORMS = (INPUT_FACTORS, *ROTATIONS)  # tensors of their own beside a weight, for its layer to apply


class Scheme(NamedTuple):
    """What a config says of a layer."""

    weights: str
    activations: str | None = None
    is_static: bool = False  # whether the file holds a scale for the activations


class Recipe(NamedTuple):
    """How a layer was calibrated to quantize its input."""

    format: str
    scale: Tensor | None  # static or global, as a multiplier; None if dynamic; 0 if calibration never reached it
    bound: float | None = None  # inputs are clamped to this magnitude before they are quantized


@dataclass
class Contents:
    """A quantized weight is [N, K], or [E, N, K] for a stack of E experts, however its file or its model has it."""

    tensors: dict[str, Tensor]  # by unquantized name; quantized weights are QTensors
    recipes: dict[str, Recipe] = field(default_factory=dict)  # by the weight's name
    kv_scales: dict[str, Tensor] = field(default_factory=dict)  # as <attention>.k_scale and <attention>.v_scale
    dialect: str | None = None
    config: Settings = field(default_factory=dict)  # config.json, less its quantization settings
    metadata: dict[str, str] = field(default_factory=dict)  # of the safetensors files, less the dialect's entries
    file_of: dict[str, Path] = field(default_factory=dict)  # by the name that a tensor is stored under

    @property
    def packed(self) -> dict[str, QTensor]:
        return {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, QTensor)}

    def read(self, name: str) -> Tensor:
        """A dense checkpoint's is mapped anew, so that its pages leave memory when it has been rounded and dropped."""
        if self.dialect or name not in self.file_of:
            return self.tensors[name].detach()
        with safe_open(self.file_of[name], "pt") as file:
            return cast(Tensor, file.get_tensor(name))

    def reclaim(self, name: str, own: Tensor | None) -> None:
        """What was taken for a KV scale is an ordinary tensor if the model has one by that name, `own`."""
        if own is not None:
            scale = self.kv_scales.pop(name)
            self.tensors[name] = scale.reshape(own.shape) if scale.numel() == own.numel() else scale
