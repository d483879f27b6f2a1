"""Calibration works on copies that share the model's weights, so that the model changes only at the very end."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration.runs import Call
from narrowcast.calibration.widening import widened_products
from narrowcast.models.linear import input_dim
from narrowcast.models.weights import weight_names


def sharing_copy(model: nn.Module) -> nn.Module:
    """In eval mode, with modules of its own and the model's tensors, frozen."""
    shared: dict[int, Any] = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    return copy.deepcopy(model, shared | {id(each): each.detach() for each in model.buffers()}).eval()


def hollow_copy(
    model: nn.Module, layers: dict[str, nn.Module], device: torch.device | None, handle: Callable[[Call], Any]
) -> nn.Module:
    """The model with `handle` in place of each of these layers. All but those layers moves to `device`."""
    hollow = sharing_copy(model)
    for name, layer in layers.items():
        stand_in = hollow.get_submodule(name)
        stand_in._parameters.update(dict.fromkeys(weight_names(layer)))
        signature = inspect.signature(functools.partial(type(layer).forward, layer))
        stand_in.forward = functools.partial(_hand_over, name, signature, handle)
    if device is not None:
        hollow.to(device)
    for name, layer in layers.items():  # a parent may look at their dtype or shape
        weights = {each: nn.Parameter(getattr(layer, each).detach(), False) for each in weight_names(layer)}
        hollow.get_submodule(name)._parameters.update(weights)
    return hollow


def _hand_over(name: str, signature: inspect.Signature, handle: Callable[[Call], Any], /, *args: Any, **kw: Any) -> Any:
    return handle(Call(name, signature.bind(*args, **kw).args if kw else args))


def shallow_copy(layer: nn.Module) -> nn.Module:
    """Its weights can be replaced, and its class changed, without touching the layer."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _parameters=dict(layer._parameters), _buffers=dict(layer._buffers))
    return twin


def moved(layer: nn.Module, device: torch.device) -> nn.Module:
    """A shallow copy with its own tensors on `device`, and no gradient for them."""
    twin = shallow_copy(layer)
    held: list[dict[str, Any]] = [twin._parameters, twin._buffers]
    for tensors in held:
        tensors.update({name: each.detach().to(device) for name, each in tensors.items() if each is not None})
    return twin


def matrix_of(layer: Any) -> Tensor:
    """A linear layer's weight as [outputs, inputs]."""
    weight: Tensor = layer.weight.detach()
    return weight if input_dim(layer) == -1 else weight.T


def output_of(layer: nn.Module, *args: Any) -> Tensor:
    """Without its hooks: the hollow copy runs those."""
    with widened_products(layer):
        output: Tensor = type(layer).forward(layer, *args)
    return output
