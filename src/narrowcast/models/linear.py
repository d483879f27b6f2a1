"""The quantized counterpart of nn.Linear."""

import warnings

from torch import Tensor, nn

from narrowcast.models.packed import PackedModule, set_origin, set_weight
from narrowcast.models.training_linear import TrainingLinear
from narrowcast.ops.linear import linear
from narrowcast.tensor import QTensor


class QuantizedLinear(PackedModule, nn.Linear):
    """An nn.Linear whose weight is a frozen QTensor."""

    weight: QTensor
    activations: str | None
    activation_scale: Tensor | None
    ahead: tuple[Tensor, Tensor] | None = None  # an input and its output, while a fused parent runs

    def forward(self, input: Tensor) -> Tensor:
        if (ahead := self.ahead) is not None and ahead[0] is input:
            return ahead[1]
        # Module.__getattr__ costs a microsecond a name, of the thirty that a small call takes.
        weight, scale, bias = self._parameters["weight"], self._buffers["activation_scale"], self.bias
        if not isinstance(weight, QTensor):  # a DTensor, whose module is slow to import
            from narrowcast.distributed.sharded import sharded_linear

            return sharded_linear(input, self.weight, bias, self.activations, scale)
        return linear(input, weight, bias, self.activations, activation_scale=scale)

    def activations_of(self, weight_name: str) -> str | None:
        return self.activations

    def extra_repr(self) -> str:
        format = getattr(self.weight, "_local_tensor", self.weight).format
        return f"{super().extra_repr()}, format={format}, activations={self.activations}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and hasattr(param, "placements") and isinstance(self._parameters.get(name), QTensor):
            from narrowcast.distributed.sharded import prepare_shard  # a tensor-parallel plan is sharding the layer

            param = nn.Parameter(prepare_shard(param, self.activations), requires_grad=False)
        super().register_parameter(name, param)


def adopt(layer: nn.Module, name: str, weight: QTensor, activations: str | None, scale: Tensor | None = None) -> None:
    """Give a layer a quantized weight, in place, so that its hooks and other references to it stay good."""
    set_origin(layer, "weight", weight.format)
    if type(layer) not in (nn.Linear, QuantizedLinear, TrainingLinear):
        # Its own forward, or its parent's, reaches our kernels through F.linear or addmm.
        if activations is not None:
            warnings.warn(f"{name} is a {type(layer).__name__}, so only its weight is quantized", stacklevel=3)
        set_weight(layer, "weight", weight, None)
        return
    layer.__class__ = QuantizedLinear
    layer.activations = activations  # type: ignore[assignment]
    is_calibrated = scale is not None and bool(scale > 0)
    layer.register_buffer("activation_scale", scale.to(weight.device) if is_calibrated else None)  # type: ignore[union-attr]
    set_weight(layer, "weight", weight, activations)


def input_dim(layer: nn.Module) -> int | None:
    """Which dimension of a linear layer's weight meets its input; None for any other module."""
    if isinstance(layer, nn.Linear):
        return -1
    kind = type(layer)
    return -2 if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") else None
