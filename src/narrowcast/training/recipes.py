"""narrowcast.convert_for_training"""

import warnings
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.models.aware import TrainingForward, dense_rounding, set_forward
from narrowcast.models.experts import expert_weights
from narrowcast.models.training_linear import TrainingLinear, experts_forward
from narrowcast.models.weights import weight_names
from narrowcast.tensor import QTensor, check_plain_dtype
from narrowcast.weights.planning import DEFAULT_SKIP, chosen_layers

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert_for_training(
    model: ModuleT, recipe: str, skip: Iterable[str] | None = DEFAULT_SKIP, *, fast_accumulation: bool = False
) -> ModuleT:
    """Run the forward and backward matmuls of every nn.Linear and set of experts in a narrow format, in place.

    `recipe` is "fp8_hybrid", "fp8_row", "fp8_block", "mxfp8" or "nvfp4". Parameters stay the same objects under the
    same names, so optimizers and checkpoints are not affected. `skip` is as in `quantize_model`; quantized layers stay
    as they are. `fast_accumulation` lets the forward matmul keep its sums in fewer bits.
    """
    # This loads torch's compiler, which takes a second that inference should not pay.
    from narrowcast.ops.training import RECIPES

    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ArgumentError(f"unknown recipe {recipe!r}; the recipes are {', '.join(RECIPES)}")
    chosen = chosen_layers(model, skip)
    dense = {name: layer for name, layer in chosen.items() if not any(map(_is_quantized, layer.parameters()))}
    layers = {
        name: layer
        for name, layer in dense.items()
        if type(layer) in (nn.Linear, TrainingLinear) or expert_weights(layer)
    }
    if not layers:
        raise ArgumentError("the model has no nn.Linear to convert that is neither skipped nor quantized")
    for name, layer in layers.items():  # before any change, so that an error leaves the model whole
        if dense_rounding(layer):
            raise ArgumentError(f"{name} is quantization-aware, which already decides how it is rounded")
        for weight in weight_names(layer):
            check_plain_dtype(f"the weight of {name or 'the model'}", layer.get_parameter(weight).dtype)
    if left := [name for name in dense if name not in layers]:
        kind = type(dense[left[0]]).__name__
        warnings.warn(
            f"{len(left)} layers are not plain nn.Linear and keep their precision, such as {left[0]}, a {kind}",
            stacklevel=2,
        )
    for layer in layers.values():
        if expert_weights(layer):
            set_forward(layer, TrainingForward(experts_forward, layer, recipe, fast_accumulation))
        else:
            layer.__class__ = TrainingLinear
            vars(layer).update(recipe=recipe, fast_accumulation=fast_accumulation)
    return model


def _is_quantized(parameter: nn.Parameter) -> bool:
    return isinstance(parameter, QTensor)
