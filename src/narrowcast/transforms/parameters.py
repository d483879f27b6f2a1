"""Find a model's parameter by its name in a state dict."""

from torch import Tensor, nn

from narrowcast.tensor import QTensor


def owner_of(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def as_parameter(model: nn.Module, key: str, tensor: Tensor) -> Tensor:
    """A stack of quantized experts is [E, N, K] in a file; gpt-oss's parameter is its transpose."""
    if not isinstance(tensor, QTensor) or tensor.block_dim != -1:
        return tensor
    return tensor.transpose(-1, -2) if getattr(owner_of(model, key)[0], "is_transposed", False) else tensor
