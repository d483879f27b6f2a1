"""PEFT's LoRA layers, and the weights that they stand for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.calibration.copies import shallow_copy
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.extras import require
from narrowcast.models.adapter_starts import start_of
from narrowcast.models.experts import expert_weights
from narrowcast.models.linear import input_dim
from narrowcast.models.weights import weight_names
from narrowcast.tensor import QTensor
from narrowcast.weights.packing import unpack_module


def values_of(weight: Tensor) -> Tensor:
    return weight.dequantize(torch.float32) if isinstance(weight, QTensor) else weight.float()


class Adapted(NamedTuple):
    """A layer with its active adapters."""

    layer: nn.Module
    wrappers: tuple[Any, ...] = ()  # outermost first: a set of experts has one for each adapted weight

    @staticmethod
    def of(module: nn.Module) -> "Adapted":
        wrappers: list[nn.Module] = []
        while (inner := module._modules.get("base_layer")) is not None:
            wrappers, module = [*wrappers, module], inner
        return Adapted(module, tuple(wrappers))

    def is_packed(self) -> bool:
        return any(isinstance(getattr(each, "_local_tensor", each), QTensor) for each in self.layer.parameters())

    def stored_format(self, name: str = "weight") -> str:
        """The one that a checkpoint gets. In memory, joining layers may have repeated their scales."""
        return str((getattr(self.layer, "origins", {}).get(name) or getattr(self.layer, name)).format)

    def adapted_names(self) -> list[str]:
        return [_weight_name(wrapper) for wrapper in self.wrappers]

    def weight(self, name: str = "weight") -> Tensor:
        """In float32, with a gradient for the adapters."""
        weight = values_of(self.layer.get_parameter(name))
        with torch.autocast(weight.device.type, enabled=False):
            for wrapper, adapter in self._active():
                if _weight_name(wrapper) == name:
                    weight = self._with_adapter(weight, wrapper, adapter)
        return weight

    def _with_adapter(self, weight: Tensor, wrapper: Any, adapter: str) -> Tensor:
        change: Tensor = wrapper.get_delta_weight(adapter).float()
        if not (dim := input_dim(self.layer)):
            return weight + change
        weight, change = weight.movedim(dim, -1), change.movedim(dim, -1)
        if start := start_of(wrapper, adapter):
            change = change - (start[1].float() @ start[0].float()) * wrapper.scaling[adapter]
        # A checkpoint's factors for the layer's input reach its weight, but not its adapter.
        weight = weight + change / getattr(self.layer, "pre_quant_scale", weight.new_ones(1)).flatten()
        if wrapper.use_dora[adapter]:
            weight = weight * (wrapper.lora_magnitude_vector[adapter].weight / weight.detach().norm(dim=1)).unsqueeze(1)
        return weight.movedim(-1, dim)

    def bias(self) -> Tensor | None:
        bias: Tensor | None = self.layer._parameters.get("bias")
        for wrapper, adapter in self._active():
            if bias is not None and wrapper.lora_bias[adapter]:
                bias = (bias + wrapper.lora_B[adapter].bias * wrapper.scaling[adapter]).to(bias.dtype)
        return bias

    def dense_layer(self) -> nn.Module:
        """A copy of the layer that computes the same with no adapter."""
        twin = shallow_copy(self.layer)
        install_weights(twin, self.dense_weights(), self.bias())
        return twin

    def dense_weights(self) -> dict[str, Tensor]:
        return {name: self.weight(name).to(self.layer.get_parameter(name).dtype) for name in weight_names(self.layer)}

    def _active(self) -> list[tuple[Any, str]]:
        return [(each, adapter) for each in self.wrappers for adapter in each.active_adapters if adapter in each.lora_A]

    def check(self, name: str) -> None:
        """That `weight` and `bias` give what the adapters compute."""
        plain_lora = require("peft", "peft").tuners.lora.Linear
        for wrapper in self.wrappers:
            is_on_experts = _weight_name(wrapper) in expert_weights(self.layer)
            if not is_on_experts and not (isinstance(wrapper, plain_lora) and input_dim(self.layer)):
                raise UnsupportedError(
                    f"only plain LoRA on a linear layer or on experts goes into a quantized weight, unlike {name}"
                )
        for wrapper, adapter in self._active():
            is_lone_dora = wrapper.use_dora[adapter] and len(self._active()) == 1
            if adapter in wrapper.lora_variant and (not is_lone_dora or hasattr(self.layer, "pre_quant_scale")):
                raise UnsupportedError(f"only plain LoRA, or one DoRA, goes into a quantized weight, unlike {name}")
        if any(buffer.endswith(("input_rotation", "output_rotation")) for buffer, _ in self.layer.named_buffers()):
            raise UnsupportedError(f"{name} is rotated as it runs, and its adapter is not; keep the adapter apart")
        if any(each.is_meta for each in self.layer.parameters()):
            raise ArgumentError(f"{name} is offloaded, so its values are not at hand")


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    """By the name that each has without its adapters."""
    found = {name: Adapted.of(module) for name, module in model.named_modules() if "base_layer" not in name.split(".")}
    return {name: each for name, each in found.items() if each.wrappers}


def install_weights(layer: Any, weights: dict[str, Tensor], bias: Tensor | None) -> None:
    """Packed ones in place of packed ones, with the layer's recipe for its inputs; or dense ones."""
    for name, weight in weights.items():
        if isinstance(weight, QTensor) and hasattr(layer, "hold"):
            layer.hold(name, weight)
        else:
            setattr(layer, name, nn.Parameter(weight, requires_grad=False))
    if bias is not None and bias is not layer.bias:
        layer.bias = nn.Parameter(bias.detach(), layer.bias.requires_grad)
    if not any(isinstance(weight, QTensor) for weight in weights.values()):
        unpack_module(layer)


def _weight_name(wrapper: nn.Module) -> str:
    return getattr(wrapper, "parameter_name", "weight")
