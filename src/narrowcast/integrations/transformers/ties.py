"""Tied weights, such as a head and its embedding, which quantizing may have made differ."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Settings
from narrowcast.tensor import QTensor, canonical_parts

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def drop_broken(model: "PreTrainedModel") -> None:
    """`tie_weights`, which Trainer and PEFT call, would put one of them in the other's place."""
    state, own = dict(model.named_parameters(remove_duplicate=False)), model.get_expanded_tied_weights_keys()
    pairs = {key: (state[key], state[to]) for key, to in own.items() if {key, to} <= state.keys()}
    if broken := {key: own[key] for key, pair in pairs.items() if QTensor in map(type, pair) and differ(*pair)}:
        model._tied_weights_keys = {key: to for key, to in own.items() if key not in broken}
        vars(model)["broken_ties"] = vars(model).get("broken_ties", {}) | broken


def declared(model: "PreTrainedModel") -> dict[str, str]:
    """What each weight is tied to, as the model's config will have it when it is loaded again."""
    ties: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
    for path, module in model.named_modules():
        at = f"{path}." if path else ""
        ties |= {at + key: at + to for key, to in vars(module).get("broken_ties", {}).items()}
    return ties


def differ(first: Tensor, second: Tensor) -> bool:
    """Dense tensors by their memory; packed ones by their values, since each layer may hold its own order."""
    if not (isinstance(first, QTensor) and isinstance(second, QTensor)):
        return type(first) is not type(second) or first.data_ptr() != second.data_ptr()
    if first is second or first.format != second.format or first.is_meta or second.is_meta:
        return first.format != second.format
    pairs = zip(canonical_parts(first).tensors, canonical_parts(second).tensors, strict=True)
    return not all(torch.equal(own.cpu(), other.cpu()) for own, other in pairs)


def untie(model: "PreTrainedModel", config: Settings) -> Settings:
    """Change the config of a checkpoint that holds every tied tensor, and return the changes.

    Encoder-decoders keep the setting, since in T5's family it also scales the decoder's output.
    """
    changes = {} if getattr(model.config, "is_encoder_decoder", False) else {"tie_word_embeddings": False}
    for holder in (config, config.get("text_config")):
        if isinstance(holder, dict):
            holder.update(changes)
    return changes
