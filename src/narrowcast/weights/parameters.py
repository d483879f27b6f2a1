"""Find a model's parameter by its name in a state dict."""

from torch import Tensor, nn

from narrowcast.models.packed import PackedModule
from narrowcast.models.weights import weight_dims
from narrowcast.tensor import QTensor


def owner_of(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def is_input_scale(model: nn.Module, key: str) -> bool:
    """Whether that key of the model's state dict is a quantized layer's static scale, and no tensor of the user's."""
    if not key.endswith("activation_scale"):
        return False
    module, name = owner_of(model, key)
    return isinstance(module, PackedModule) and name in module._buffers


def as_parameter(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    """A quantized weight is [N, K] or [E, N, K] in a checkpoint; GPT-2's and gpt-oss's parameters are transposed."""
    if not isinstance(tensor, QTensor) or tensor.block_dim != -1:
        return tensor
    module, name = owner_of(model, key)
    return tensor.transpose(-1, -2) if weight_dims(module).get(name) == -2 else tensor
