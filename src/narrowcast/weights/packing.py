"""Give a module a quantized weight in place, so that its hooks and other references to it stay good. And undo that."""

import warnings
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import INPUT_FACTORS, OUTPUT_ROTATION, TRANSFORMS
from narrowcast.compat.torch_internals import forward_hooks, is_fake
from narrowcast.kernels.contract.calls import aligned
from narrowcast.models.experts import QuantizedExperts, expert_weights, pack_experts, scale_buffer
from narrowcast.models.linear import QuantizedLinear, input_dim, scale_input
from narrowcast.models.packed import (
    PackedModule,
    QuantizedWeights,
    before_distributed_state_dict,
    mix_in,
    mix_out,
    set_origin,
    set_weight,
)
from narrowcast.models.training_linear import TrainingLinear
from narrowcast.models.transforms import clamp_input, rotate_input, rotate_output
from narrowcast.models.weights import weight_dims
from narrowcast.tensor import QTensor, stored_parts, wrap

_PLAIN_LINEARS = (nn.Linear, QuantizedLinear, TrainingLinear)
_HOOKS = (scale_input, rotate_input, rotate_output, clamp_input)


def pack_weight(
    module: nn.Module, name: str, weight: QTensor, activations: str | None = None, scale: Tensor | None = None
) -> None:
    """`weight` has the shape of the parameter `name`. `scale` is the static scale of the `activations`."""
    weight = _aligned(weight)
    if expert_weights(module):
        pack_experts(module, name, weight, activations, scale)
        return
    set_origin(module, name, weight.format)
    if type(module) in _PLAIN_LINEARS:
        module.__class__ = QuantizedLinear
        assert isinstance(module, QuantizedLinear)
        module.activations = activations
        module.register_buffer("activation_scale", scale.to(weight.device) if scale is not None and scale > 0 else None)
        module.hold(name, weight)
    elif input_dim(module) and not hasattr(module, "n_groups"):  # DeepSeek-V4 cuts a layer's rows into groups
        set_weight(module, name, weight, None)  # its own forward, or its parent's, reaches our kernels
        vars(module)["_fqn_modifiers"] = before_distributed_state_dict
    else:
        mix_in(module, QuantizedWeights)
        cast(QuantizedWeights, module).hold(name, weight)


def attach_transforms(layer: nn.Module, transforms: Mapping[str, Tensor]) -> None:
    """Make a layer apply what its checkpoint has beside its weight. Experts look their rotations up themselves."""
    for name, tensor in transforms.items():
        weight = layer.get_parameter(next(iter(weight_dims(layer))))
        if dim := input_dim(layer):
            tensor = tensor[: weight.shape[dim]] if name == INPUT_FACTORS[1:] else tensor  # without ComfyUI's padding
            if not hasattr(layer, name) and name == OUTPUT_ROTATION[1:]:
                layer.register_forward_hook(rotate_output, prepend=True)
            elif not hasattr(layer, name):
                layer.register_forward_pre_hook(
                    scale_input if name == INPUT_FACTORS[1:] else rotate_input, prepend=True
                )
        # Contiguous, as it will be once saved and loaded: a GPU sums a transposed matrix's product in another order.
        device = tensor.device if weight.is_meta else weight.device
        layer.register_buffer(name, tensor.to(device, copy=True, memory_format=torch.contiguous_format))


def attach_bound(layer: nn.Module) -> None:
    """Make a linear layer clamp its input as its recipe says. Experts look that up themselves."""
    if isinstance(layer, QuantizedLinear) and not any(clamp_input in each.values() for each in forward_hooks(layer)):
        layer.register_forward_pre_hook(clamp_input)


def detach_transforms(layer: nn.Module) -> None:
    for hooks in forward_hooks(layer):
        for key in [key for key, hook in hooks.items() if hook in _HOOKS]:
            del hooks[key]
    for name, _ in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
        if name.endswith(tuple(suffix[1:] for suffix in TRANSFORMS)):
            delattr(layer, name)


def _aligned(weight: QTensor) -> QTensor:
    """A mapped file's codes lie where its header's length puts them. Off their boundary, each call would copy them."""
    parts = stored_parts(weight)
    is_placeholder = is_fake(parts.codes) or not parts.codes.is_contiguous()  # a loader's is one byte, expanded
    if is_placeholder or (codes := aligned(parts.codes)) is parts.codes:
        return weight
    return wrap(parts._replace(codes=codes), weight.block_dim, weight.dtype)


def can_quantize_inputs(layer: nn.Module) -> bool:
    return type(layer) in _PLAIN_LINEARS or bool(expert_weights(layer))


def warn_of_plain_inputs(layers: dict[str, nn.Module]) -> None:
    """Of those among these layers that were to quantize their inputs, and run a forward of their own."""
    for name, layer in layers.items():
        if not can_quantize_inputs(layer) and not isinstance(layer, nn.Embedding):
            warnings.warn(f"{name} is a {type(layer).__name__}, so only its weight is quantized", stacklevel=3)


def set_compute(model: nn.Module, compute: str | None) -> None:
    """For all its quantized layers. None leaves them as they are."""
    exact = []
    for name, module in model.named_modules() if compute else ():
        if isinstance(module, QuantizedLinear | QuantizedExperts):
            module.compute = compute
        elif "origins" in vars(module) and not isinstance(module, nn.Embedding):
            exact.append(f"{name} is a {type(module).__name__}")
    if exact:
        warnings.warn(f"{exact[0]}, with a forward of its own, so it and its like ignore compute", stacklevel=3)


def unpack_module(module: nn.Module) -> None:
    """Make it the module that it was. A weight that is still packed is dequantized."""
    for name in weight_dims(module):
        if isinstance(weight := getattr(module, name), QTensor):
            setattr(module, name, nn.Parameter(weight.dequantize(), requires_grad=False))
    for name in ("origins", "_fqn_modifiers"):
        vars(module).pop(name, None)
    if isinstance(module, PackedModule):
        vars(module).pop("compute", None)
    if isinstance(module, QuantizedLinear):
        del module.activations, module.activation_scale
        module.__class__ = nn.Linear  # type: ignore[assignment]
    elif isinstance(module, QuantizedExperts):
        for name in module.activations:
            delattr(module, scale_buffer(name))
        del module.activations, module.uncalibrated, module.gate_is_silu
        mix_out(module)
    elif isinstance(module, QuantizedWeights):
        mix_out(module)
