"""narrowcast.quantization_aware"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from narrowcast.calibration.calibrate import dense_layers
from narrowcast.calibration.copies import sharing_copy
from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.formats.catalog import get_format
from narrowcast.models import aware
from narrowcast.models.adapter_guards import watch_wrapping
from narrowcast.models.adapter_starts import start_of
from narrowcast.models.aware import DenseRounding, Rounded, TrainingForward
from narrowcast.models.experts import expert_weights, scale_buffer
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import PackedModule
from narrowcast.models.weights import weight_names
from narrowcast.training.adapters import Adapted, adapted_layers
from narrowcast.weights.finishing import ModuleT, finish
from narrowcast.weights.packing import can_quantize_inputs, pack_weight, warn_of_plain_inputs
from narrowcast.weights.planning import DEFAULT_SKIP


def quantization_aware(
    model: ModuleT,
    format: str | None = None,
    activations: str | None = None,
    *,
    skip: Iterable[str] | None = DEFAULT_SKIP,
) -> ModuleT:
    """Make every forward pass use the weights that will be stored, in place, and return the model.

    Gradients pass straight through the rounding. A dense model takes a `format`, and `activations` and `skip` as in
    `quantize_model`; its parameters stay as they are, and `save` packs them. A quantized model with LoRA adapters
    takes no arguments: each adapter is added to its weight and rounded, so `merge_lora` then loses nothing.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    format, activations = (None if each is None else get_format(each).name for each in (format, activations))
    if adapted := adapted_layers(model):
        forwards = _adapter_forwards(adapted, format, activations)
    elif format is None:
        raise ArgumentError("a dense model needs a format, such as nvfp4; a quantized one needs LoRA adapters")
    else:
        forwards = _dense_forwards(dense_layers(model, skip), format, activations)
    for name in forwards:
        module = model.get_submodule(name)
        if "forward" in vars(module) and "_old_forward" not in vars(module) and not aware.training_forward(module):
            raise UnsupportedError(f"{name} has been given a forward of its own, which this would replace; skip it")
    for name, forward in forwards.items():
        aware.set_forward(model.get_submodule(name), forward)
    watch_wrapping()
    return model


def _dense_forwards(layers: dict[str, nn.Module], format: str, activations: str | None) -> dict[str, TrainingForward]:
    for name, layer in layers.items():
        if not (can_quantize_inputs(layer) or input_dim(layer) == -2):
            raise UnsupportedError(f"{name} is a {type(layer).__name__}, which computes in a way of its own; skip it")
    if activations is not None:
        warn_of_plain_inputs(layers)
    groups = fused_groups(name for name, layer in layers.items() if input_dim(layer))
    fused = {name: tuple(map(layers.__getitem__, group)) for group in groups for name in group}
    return {
        name: TrainingForward(
            aware.dense_forward,
            DenseRounding(layer, format, activations if can_quantize_inputs(layer) else None, fused.get(name, ())),
        )
        for name, layer in layers.items()
    }


def _adapter_forwards(
    every: dict[str, Adapted], format: str | None, activations: str | None
) -> dict[str, TrainingForward]:
    layers = {name: each for name, each in every.items() if each.is_packed()}
    if not layers:
        raise ArgumentError("no adapter is on a quantized layer; quantize the model before adding adapters")
    for name, adapted in layers.items():
        adapted.check(name)
        layer, wrapper = adapted.layer, adapted.wrappers[0]
        for weight in weight_names(layer):
            own = (adapted.stored_format(weight), _activations(layer, weight))
            if format not in (None, own[0]) or activations not in (None, own[1]):
                raise ArgumentError(
                    "{} is already {}, with activations={}; leave those arguments out".format(name, *own)
                )
        if any(getattr(each, "p", 0) for each in wrapper.lora_dropout.values()):
            raise UnsupportedError("a stored weight has no dropout, so the adapter may have none; set lora_dropout=0")
        if layer._forward_pre_hooks or any(start_of(wrapper, each) for each in wrapper.lora_A):
            raise UnsupportedError(
                f"{name} has a hook on its input, or is PiSSA or OLoRA; train it as usual, and merge"
            )
    return {name: TrainingForward(adapter_forward, each) for name, each in layers.items()}


def _activations(layer: nn.Module, name: str) -> str | None:
    return layer.activations_of(name) if isinstance(layer, PackedModule) else None


def adapter_forward(adapted: Adapted, *args: Tensor, **kwargs: Any) -> Tensor:
    if kwargs.pop("adapter_names", None) is not None:
        raise UnsupportedError("a quantization-aware model runs the same adapters for a whole batch")
    if adapted.wrappers[0].disable_adapters:
        return adapted.layer(*args, **kwargs)  # type: ignore[no-any-return]
    return aware.rounded_forward(
        adapted.layer, functools.partial(rounded_with_adapter, adapted), adapted.bias(), *args, **kwargs
    )


def rounded_with_adapter(adapted: Adapted, name: str) -> Rounded:
    """The weight keeps all its scales, so that an untrained adapter changes nothing."""
    layer: Any = adapted.layer
    values, scale = (
        adapted.weight(name),
        getattr(layer, scale_buffer(name) if expert_weights(layer) else "activation_scale", None),
    )
    return Rounded(values, aware.round_like(values, getattr(layer, name)), _activations(layer, name), lambda _: scale)


def as_stored(model: nn.Module) -> nn.Module:
    """A packed copy of a dense model in quantization-aware training; any other model itself."""
    if not isinstance(model, nn.Module) or not any(map(aware.dense_rounding, model.modules())):
        return model
    twin = sharing_copy(model)
    roundings = [rounding for module in twin.modules() if (rounding := aware.dense_rounding(module))]
    weights = [(each, name, each(name).stored) for each in roundings for name in weight_names(each.layer)]
    for rounding, name, weight in weights:
        pack_weight(rounding.layer, name, weight, rounding.activations)
    return finish(twin)
