"""The quantized counterpart of nn.Linear."""

import warnings
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from narrowcast.ops.linear import linear
from narrowcast.ops.prepare import prepare
from narrowcast.tensor import QTensor


class QuantizedLinear(nn.Linear):
    """An nn.Linear whose weight is a frozen QTensor, kept in the order its device's kernel reads."""

    weight: QTensor
    activations: str | None
    activation_scale: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.activations, activation_scale=self.activation_scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.format}, activations={self.activations}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Module._apply would round the scale in .half(), and cannot swap a weight that torch.compile has seen.
        weight, scale = self.weight, self.activation_scale
        converted = fn(weight)
        self._parameters["weight"] = self.activation_scale = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters["weight"], self.activation_scale = weight, scale  # type: ignore[assignment]
        _set_weight(self, converted, self.activations)
        if scale is not None:
            self.activation_scale = fn(scale).float() if scale.is_meta else scale.to(converted.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        before = self.weight
        super()._load_from_state_dict(*args, **kwargs)
        if self.weight is not before:  # assign=True
            _set_weight(self, self.weight, self.activations)


def adopt(layer: nn.Module, name: str, weight: QTensor, activations: str | None, scale: Tensor | None = None) -> None:
    """Give a layer a quantized weight, in place, so that its hooks and other references to it stay good."""
    if type(layer) not in (nn.Linear, QuantizedLinear):
        # Its own forward, or its parent's, reaches our kernels through F.linear or addmm.
        if activations is not None:
            warnings.warn(f"{name} is a {type(layer).__name__}, so only its weight is quantized", stacklevel=3)
        _set_weight(layer, weight, None)
        return
    layer.__class__ = QuantizedLinear
    layer.activations = activations  # type: ignore[assignment]
    layer.register_buffer("activation_scale", scale)
    _set_weight(layer, weight, activations)


def _set_weight(layer: nn.Module, weight: Tensor, activations: str | None) -> None:
    prepared = prepare(weight, activations)  # type: ignore[arg-type]
    if prepared is not layer.weight or prepared.requires_grad:
        layer.weight = nn.Parameter(prepared, requires_grad=False)
