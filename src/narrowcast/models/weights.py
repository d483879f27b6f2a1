"""Which of a module's parameters can be quantized, and how they are."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.experts import expert_weights, stack
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import PackedModule
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor

# transformers' experts that lack its common interface and hold [experts, inputs, outputs].
_TRANSPOSED_EXPERTS = ("Llama4TextExperts", "AriaGroupedExpertsGemm")
_FLAT_EXPERTS = "DbrxExpertGLU"  # holds the rows of all its experts in one matrix


def weight_dims(module: nn.Module) -> dict[str, int]:
    """The module's own parameters that can be quantized, each with the dimension that its blocks run along."""
    if dim := input_dim(module):
        return {"weight": dim}
    if isinstance(module, nn.Embedding):
        return {"weight": -1}
    if names := expert_weights(module):
        return dict.fromkeys(names, -2 if module.is_transposed else -1)
    kind = type(module).__name__
    if "Expert" not in kind or not is_from_transformers(module):
        return {}
    rank = 2 if kind == _FLAT_EXPERTS else 3
    stacks = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == rank]
    return dict.fromkeys(stacks, -2 if kind in _TRANSPOSED_EXPERTS else -1)


def weight_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(weight_dims(module))


def owner_of(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def is_input_scale(model: nn.Module, key: str) -> bool:
    """Whether that key of the model's state dict is a quantized layer's static scale, and no tensor of the user's."""
    if not key.endswith("activation_scale"):
        return False
    module, name = owner_of(model, key)
    return isinstance(module, PackedModule) and name in module._buffers


def is_from_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


class Rounding(NamedTuple):
    """How one weight is to be quantized."""

    format: str
    dim: int
    rule: str | None = None


def quantized_weights(
    roundings: Mapping[str, Rounding],
    read: Callable[[str], Tensor | Iterable[Tensor]],
    are_fused: bool = False,
) -> Iterator[tuple[str, QTensor]]:
    """Quantize weights one at a time. `read` gives a weight by its name: a matrix, or the matrices of its experts.

    Each expert gets scales of its own. NVFP4 layers that vLLM multiplies as one matrix get one global scale:
    all of these if they `are_fused`, and otherwise as their names tell.
    """
    with_global = [key for key, rounding in roundings.items() if FORMATS[rounding.format].has_global_scale]
    groups = {
        key: tuple(group) for group in ([with_global] if are_fused else fused_groups(with_global)) for key in group
    }
    scales: dict[tuple[str, ...], Tensor | None] = {(): None}
    for key, (format, dim, rule) in roundings.items():
        if (group := groups.get(key, ())) not in scales:
            scales[group] = _global_scale(map(read, group))
        values, scale = read(key), scales[group]
        if _is_matrix(values):
            yield key, quantize(values, format, dim, None if scale is None else scale.to(values.device), rule)
        else:
            yield key, stack([quantize(matrix, format, dim, scale_rule=rule) for matrix in values])


def _is_matrix(values: object) -> TypeGuard[Tensor]:
    return isinstance(values, Tensor) and values.ndim == 2


def _global_scale(weights: Iterable[Tensor | Iterable[Tensor]]) -> Tensor | None:
    """None leaves each weight its own, so that one's NaN or infinity does not reach the others."""
    largest = []
    for weight in weights:
        if not _is_matrix(weight) or weight.is_meta or not weight.numel():
            return None
        largest.append(torch.stack(torch.aminmax(weight)).abs().amax().float().cpu())
    amax = torch.stack(largest).amax()
    return scale_rules.nvfp4_global_scale(amax) if amax.isfinite() else None
