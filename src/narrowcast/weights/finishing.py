"""The last step of whatever gives a model quantized weights, or takes them away."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from narrowcast.models.safeguards import safeguard

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# Each is called with every module of the model. narrowcast.integrations adds what other libraries' models need.
STEPS: list[Callable[[nn.Module], None]] = [safeguard]


def finish(model: ModuleT) -> ModuleT:
    for module in model.modules():
        for step in STEPS:
            step(module)
    return model
