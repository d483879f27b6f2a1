"""A model's parameters by their keys, which are their names in its state dict."""

from collections.abc import Mapping

from torch import Tensor, nn

from narrowcast.models.packed import PackedModule


def owner_of(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def is_input_scale(model: nn.Module, key: str) -> bool:
    """Whether that key of the model's state dict is a quantized layer's static scale, and no tensor of the user's."""
    if not key.endswith("activation_scale"):
        return False
    module, name = owner_of(model, key)
    return isinstance(module, PackedModule) and name in module._buffers


def tie_roots(state: Mapping[str, Tensor], declared: Mapping[str, str] | None = None) -> dict[str, str]:
    """For each key, the one that stands for all the keys of its tensor.

    `declared` gives the key that each is to be tied to, for a model that ties them only once it is loaded.
    """
    declared = {key: root for key, root in (declared or {}).items() if root in state}
    first = {id(state[root]): root for root in declared.values()}
    return {key: first.setdefault(id(state[declared.get(key, key)]), key) for key in state}
