"""narrowcast.dequantize_model"""

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import rotations
from narrowcast.checkpoints.contents import INPUT_FACTORS
from narrowcast.checkpoints.reading import beside
from narrowcast.compat.accelerate_internals import is_hooked
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.models.fusing import unfuse
from narrowcast.models.packed import holds_packed
from narrowcast.models.transforms import rotations_of
from narrowcast.models.weights import weight_dims
from narrowcast.tensor import QTensor
from narrowcast.weights.finishing import ModuleT, finish
from narrowcast.weights.packing import detach_transforms, unpack_module


@torch.no_grad()
def dequantize_model(model: ModuleT) -> ModuleT:
    """Give every quantized layer its own class back, with a dense weight of the values that it stood for.

    It works in place and returns the model. Activations are no longer quantized. The new weights are
    trainable if all the other parameters are. An error leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    for key, parameter in model.named_parameters():
        if holds_packed(parameter) and not isinstance(parameter, QTensor):
            raise UnsupportedError(f"{key} is sharded; dequantize the model before sharding it")
    packed: list[tuple[str, nn.Module, str, QTensor]] = [
        (path, module, name, weight)
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(weight, QTensor)
    ]
    if offloaded := [path for path, module, _, weight in packed if weight.is_meta and is_hooked(module)]:
        raise ArgumentError(f"{offloaded[0]} is offloaded, so its values are not at hand")
    is_trainable = all(each.requires_grad for each in model.parameters() if not isinstance(each, QTensor))
    dense: dict[int, nn.Parameter] = {}  # by the packed weight, so that tied layers stay tied
    for _, module, name, weight in packed:
        if id(weight) not in dense:
            dense[id(weight)] = nn.Parameter(_values(module, name, weight), is_trainable)

    for module in model.modules():
        unfuse(module)
    for _, module, name, weight in packed:
        setattr(module, name, dense[id(weight)])
        rotation, bias = rotations_of(module, name)[1], getattr(module, beside(name, "bias"), None)
        if rotation is not None and bias is not None:
            bias.copy_(rotations.rotate(bias, rotation))
    for module in {module for _, module, _, _ in packed}:
        unpack_module(module)
        detach_transforms(module)
    return finish(model)


def _values(module: nn.Module, name: str, weight: QTensor) -> Tensor:
    """A checkpoint's factors and rotations for a layer go into the weight, since a dense layer has no such things."""
    factors, rotated = getattr(module, INPUT_FACTORS[1:], None), rotations_of(module, name)
    if all(each is None for each in (factors, *rotated)):
        return weight.dequantize().contiguous()
    dim = weight_dims(module)[name]
    values = rotations.folded(weight.dequantize(torch.float32).movedim(dim, -1), *rotated)
    values = values if factors is None else values * factors.float().flatten()
    return values.movedim(-1, dim).to(weight.dtype).contiguous()
