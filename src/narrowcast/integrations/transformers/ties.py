"""Tied weights, such as a head and its embedding, which quantizing may have made differ."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.tensor import QTensor, canonical_parts


def drop_broken(model: Any) -> None:
    """`tie_weights`, which Trainer and PEFT call, would put one of them in the other's place."""
    state = dict(model.named_parameters(remove_duplicate=False))
    own = model.get_expanded_tied_weights_keys()
    if broken := {key: to for key, to in own.items() if _differ(state.get(key), state.get(to))}:
        model._tied_weights_keys = {key: to for key, to in own.items() if key not in broken}
        model.broken_ties = getattr(model, "broken_ties", {}) | broken


def declared(model: Any) -> dict[str, str]:
    """What each weight is tied to, as the model's config will have it when it is loaded again."""
    ties: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
    for path, module in model.named_modules():
        at = f"{path}." if path else ""
        ties |= {at + key: at + to for key, to in vars(module).get("broken_ties", {}).items()}
    return ties


def _differ(first: Tensor | None, second: Tensor | None) -> bool:
    if isinstance(first, QTensor) and isinstance(second, QTensor):
        return first.format != second.format if first.is_meta or second.is_meta else not have_same_parts(first, second)
    return isinstance(first, QTensor) or isinstance(second, QTensor)


def have_same_parts(first: QTensor, second: QTensor) -> bool:
    if first is second or first.format != second.format:
        return first is second
    pairs = zip(canonical_parts(first).tensors, canonical_parts(second).tensors, strict=True)
    return all(torch.equal(own.cpu(), other.cpu()) for own, other in pairs)
