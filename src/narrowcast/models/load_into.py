"""The hook that `load_into` leaves on a layer with input factors."""

from typing import Any

from torch import Tensor


def scale_input(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0] * layer.pre_quant_scale.to(args[0].dtype), *args[1:])
