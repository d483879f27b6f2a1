"""What a checkpoint has a quantized layer do to its input and output. As hooks, they are seen by all fusing."""

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import INPUT_ROTATION, OUTPUT_ROTATION
from narrowcast.checkpoints.reading import beside
from narrowcast.checkpoints.rotations import rotate


def rotate_input(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (rotate(args[0], layer.get_buffer(INPUT_ROTATION[1:])), *args[1:])


def rotate_output(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return rotate(output, layer.get_buffer(OUTPUT_ROTATION[1:]))


def rotations_of(module: nn.Module, weight_name: str) -> tuple[Tensor | None, Tensor | None]:
    """Those of that weight's input and output. All the experts of a stack have the same."""
    before, after = (module._buffers.get(beside(weight_name, end[1:])) for end in (INPUT_ROTATION, OUTPUT_ROTATION))
    return before, after


def clamp_input(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (clamped(layer, "weight", args[0]) if getattr(layer, "activations", None) else args[0], *args[1:])


def clamped(module: nn.Module, weight_name: str, x: Tensor) -> Tensor:
    """`x` within the bound of that weight's recipe, if it has one.

    FBGEMM caps each row's scale and lets the cast saturate, which gives the same codes. An infinity stays one.
    """
    origin = getattr(module, "origins", {}).get(weight_name)
    if origin is None or origin.recipe is None or (bound := origin.recipe.bound) is None:
        return x
    return x if bound >= torch.finfo(x.dtype).max else torch.where(x.isinf(), x, x.clamp(-bound, bound))
