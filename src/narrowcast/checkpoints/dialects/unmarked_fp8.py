"""FP8 files with no settings and no marker, as diffusion models are often shared: scaled, or plainly cast."""

import torch
from torch import Tensor

from narrowcast.checkpoints import reading
from narrowcast.checkpoints.contents import Contents, Settings
from narrowcast.checkpoints.dialect import Dialect
from narrowcast.errors import CheckpointError
from narrowcast.tensor import QTensor

_ELEMENTS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
_SCALES = ("weight_scale", "scale_weight", "qscale_weight")
_INPUT_SCALES = ("input_scale", "scale_input", "qscale_act")


def fits(contents: Contents) -> bool:
    types = {contents.tensors[name].dtype for name in reading.narrow_weights(contents.tensors)}
    return bool(types) and types <= _ELEMENTS.keys()


def read(settings: Settings, contents: Contents) -> None:
    tensors = contents.tensors
    weights = reading.narrow_weights(tensors)
    is_scaled = any(reading.beside(name, part) in tensors for name in weights for part in _SCALES)
    for name in weights:
        element = _ELEMENTS[tensors[name].dtype]
        scale, input_scale = (
            reading.spelling(tensors, *(reading.beside(name, part) for part in parts))
            for parts in (_SCALES, _INPUT_SCALES)
        )
        if scale in tensors or (is_scaled and tensors[name].ndim == 2):
            reach = "row" if scale in tensors and tensors[scale].numel() > 1 else "tensor"
            tensors[name] = reading.take_weight(tensors, f"{element}:{reach}", name, scale, ranks=None)
            if input_scale in tensors:
                reading.take_recipe(contents, name, f"{element}:tensor", input_scale)
        elif tensors[name].ndim == 2:
            tensors[name] = QTensor.from_parts(element, tensors[name], torch.ones((), device=tensors[name].device))
    if not is_scaled:
        _check_has_no_other_scales(tensors, {reading.layer_of(name) for name in weights})
    # Norms, biases and convolutions. bfloat16 holds every FP8 value.
    tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if tensor.dtype in _ELEMENTS}


def _check_has_no_other_scales(tensors: dict[str, Tensor], layers: set[str]) -> None:
    for name in tensors:
        layer, _, part = name.rpartition(".")
        if layer in layers and part not in ("weight", "bias"):
            raise CheckpointError(f"{name} lies beside an FP8 weight, but the checkpoint's scheme does not explain it")


DIALECT = Dialect(name="unmarked-fp8", read=read)
