"""The quantized counterpart of nn.Linear."""

import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.compat.torch_internals import can_be_sealed, is_sealed, local_tensor
from narrowcast.models.packed import PackedModule
from narrowcast.ops.linear import linear
from narrowcast.ops.quantize import quantize
from narrowcast.ops.shared_cast import linear_sharing_casts
from narrowcast.tensor import QTensor

# An input may bring, under this name, the outputs that a joined product has made of it, by layer. They hold for
# as long as it stays sealed.
KNOWN_OUTPUTS = "_narrowcast_outputs"


class QuantizedLinear(PackedModule, nn.Linear):
    """An nn.Linear whose weight is a frozen QTensor."""

    weight: QTensor
    activations: str | None
    activation_scale: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        for layer, output in getattr(input, KNOWN_OUTPUTS, ()):
            if layer is self and (not can_be_sealed(input) or is_sealed(input)):
                return output  # type: ignore[no-any-return]
        # Module.__getattr__ costs a microsecond a name, of the thirty that a small call takes.
        weight, scale, bias = self._parameters["weight"], self._buffers["activation_scale"], self.bias
        if isinstance(weight, QTensor):
            if self.activations is None and self.compute is None:
                return linear(input, weight, bias, activation_scale=scale)
            return linear_sharing_casts(self, input, weight, bias, self.activations, scale, self.compute)
        if hasattr(weight, "placements"):  # a DTensor, whose module is slow to import
            from narrowcast.distributed.sharded import sharded_linear

            return sharded_linear(input, self.weight, bias, self.activations, scale, self.compute)
        if self.activations is not None:  # accelerate.disk_offload hands back dense values
            input = quantize(input, self.activations, scale=scale).dequantize()
        return F.linear(input, self.weight, bias)

    def activations_of(self, weight_name: str) -> str | None:
        return self.activations

    def extra_repr(self) -> str:
        format = getattr(local_tensor(self.weight), "format", None)
        compute = f", compute={self.compute}" if self.compute else ""
        return f"{super().extra_repr()}, format={format}, activations={self.activations}{compute}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and hasattr(param, "placements") and isinstance(self._parameters.get(name), QTensor):
            from narrowcast.distributed.sharded import prepare_shard  # a tensor-parallel plan is sharding the layer

            param = nn.Parameter(prepare_shard(param, self.activations), requires_grad=False)
        super().register_parameter(name, param)


def input_dim(layer: nn.Module) -> int | None:
    """Which dimension of a linear layer's weight meets its input; None for any other module."""
    if isinstance(layer, nn.Linear):
        return -1
    kind = type(layer)
    return -2 if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") else None


def scale_input(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The hook on a layer whose checkpoint has factors for its input."""
    return (args[0] * layer.get_buffer("pre_quant_scale").to(args[0].dtype), *args[1:])
