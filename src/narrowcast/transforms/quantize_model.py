"""narrowcast.quantize_model"""

import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import get_format
from narrowcast.formats.scale_rules import check_rule
from narrowcast.formats.surgery import by_row_format
from narrowcast.models.experts import adopt_experts, expert_weights, quantize_experts
from narrowcast.models.fusing import fuse_layers
from narrowcast.models.linear import adopt, input_dim
from narrowcast.models.packed import set_origin
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor, check_plain_dtype

ModuleT = TypeVar("ModuleT", bound=nn.Module)
DEFAULT_SKIP = ("lm_head",)
__all__ = ["DEFAULT_SKIP", "chosen_layers", "input_dim", "quantize_model", "weight_names"]
_ROUTERS = ("gate", "router", "shared_expert_gate")


def quantize_model(
    model: ModuleT,
    format: str,
    activations: str | None = None,
    skip: Iterable[str] | None = DEFAULT_SKIP,
    *,
    scale_rule: str | None = None,
    device: torch.device | str | None = None,
    fuse: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> ModuleT:
    """Quantize every linear layer and every set of transformers' experts, in place, and return the model.

    `skip` names modules to leave alone, with all inside them: by whole dotted components
    ("lm_head", "layers.0", "mlp.gate"), with shell wildcards allowed. With `device`, each weight
    is quantized there and the model follows, so the device never holds the dense model.
    `scale_rule` is for the weights. `fuse` runs q, k and v as one matmul, and gate and up as another.
    `progress` is called with the number of layers done and their total.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    check_rule(get_format(format), scale_rule)
    format = get_format(format).name
    activations = None if activations is None else get_format(activations).name
    layers = chosen_layers(model, skip)
    for name, layer in layers.items():  # before any change, so that an error leaves the model whole
        for weight_name in weight_names(layer):
            _check_weight(name or "the model", layer, weight_name, format)

    owners: dict[int, nn.Module] = {}
    sharing = {name: owners.setdefault(id(layer.weight), layer) for name, layer in layers.items() if input_dim(layer)}
    for done, (name, layer) in enumerate(layers.items(), 1):
        for weight_name in weight_names(layer):
            weight: torch.Tensor = sharing.get(name, layer).get_parameter(weight_name)
            if dim := input_dim(layer):
                if not isinstance(weight, QTensor):
                    weight = quantize(weight.detach().to(device), format, dim, scale_rule=scale_rule)
                adopt(layer, name, weight, activations)
            else:
                if not isinstance(weight, QTensor):
                    weight = quantize_experts(layer, (each.to(device) for each in weight.detach()), format, scale_rule)
                adopt_experts(layer, weight_name, weight, activations)
            set_origin(layer, weight_name, format)
        if progress is not None:
            progress(done, len(layers))
    if device is not None:
        model.to(device)
    if fuse:
        fuse_layers(model)
    return model


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """The parameters of this module itself that can be quantized."""
    return ("weight",) if input_dim(module) else expert_weights(module)


def chosen_layers(model: nn.Module, skip: Iterable[str] | None) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = {router for module in modules.values() for router in _routers(module)}
    for pattern in [skip] if isinstance(skip, str) else skip or ():
        matches = {module for name, module in modules.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches and pattern not in DEFAULT_SKIP:
            warnings.warn(f"skip entry {pattern!r} matches no module", stacklevel=3)
        skipped |= matches
    kept = {name: module for name, module in model.named_modules() if module not in skipped}
    if odd := [name for name, module in kept.items() if _has_other_experts(module)]:
        warnings.warn(
            f"{odd[0]} and its like keep their precision: {type(kept[odd[0]]).__name__} lacks transformers' "
            "experts interface",
            stacklevel=3,
        )
    return {name: module for name, module in kept.items() if weight_names(module)}


def _routers(module: nn.Module) -> list[nn.Module]:
    """A few of transformers' are linear layers. They are tiny, and rounding them sends tokens to other experts."""
    children = dict(module.named_children())
    if "experts" not in children or not type(module).__module__.startswith("transformers."):
        return []
    return [each for name in _ROUTERS if name in children for each in children[name].modules()]


def _has_other_experts(module: nn.Module) -> bool:
    has_stacks = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    return has_stacks and "Experts" in type(module).__name__ and not expert_weights(module)


def _check_weight(name: str, layer: nn.Module, weight_name: str, format: str) -> None:
    weight = layer._parameters.get(weight_name)
    if weight is None or isinstance(weight, nn.UninitializedParameter):
        raise ArgumentError(f"{name} has a computed or uninitialized weight; make it a plain parameter, or skip it")
    if isinstance(weight, QTensor) and weight.format not in (format, by_row_format(get_format(format)).name):
        raise ArgumentError(f"{name} is already {weight.format}; going on to {format} would round it twice")
    check_plain_dtype(f"the weight of {name}", weight.dtype)
