"""Sample inputs, checked and cut into batches."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.errors import ArgumentError, ArgumentTypeError

_TOKENS_A_BATCH = 2048


def checked_ids(model: Any, samples: Any) -> Tensor:
    """Token ids [n, length] that the model can take."""
    if not isinstance(samples, Tensor):
        try:
            samples = torch.stack([torch.as_tensor(row) for row in samples]) if len(samples) else torch.empty(0, 0)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentTypeError(f"samples must be token ids [n, length], in rows of one length: {error}") from error
    ids: Tensor = samples
    if not ids.numel():
        raise ArgumentError("samples is empty")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ArgumentTypeError(f"samples must be token ids, which are integers, not {ids.dtype}")
    if ids.ndim != 2:
        raise ArgumentError(f"samples must be token ids [n, length], but its shape is {tuple(ids.shape)}")
    ids = ids.long()
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    lowest, highest = map(int, torch.aminmax(ids))
    vocabulary = getattr(config, "vocab_size", None) or highest + 1
    if lowest < 0 or highest >= vocabulary:
        wrong = lowest if lowest < 0 else highest
        raise ArgumentError(f"samples holds the token id {wrong}, but the model's run from 0 to {vocabulary - 1}")
    if ids.shape[1] > (context := getattr(config, "max_position_embeddings", None) or ids.shape[1]) > 0:
        raise ArgumentError(f"samples are {ids.shape[1]} tokens long, but the model's context holds {context}")
    return ids


def batches_of(model: nn.Module, samples: Any) -> list[dict[str, Any]]:
    """Keyword arguments for the model's forward."""
    if isinstance(samples, Mapping):
        samples = [samples]
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise ArgumentTypeError(f"samples must be token ids or keyword dictionaries, not {type(samples).__name__}")
    samples = samples if isinstance(samples, Tensor) else list(samples)
    if isinstance(samples, list) and samples and all(isinstance(each, Mapping) for each in samples):
        return [without_cache(model) | dict(each) for each in samples]
    ids, first = checked_ids(model, samples), next(iter(inspect.signature(model.forward).parameters))
    name = "input_ids" if hasattr(model, "config") else first
    return [without_cache(model) | {name: batch} for batch in ids.split(max(_TOKENS_A_BATCH // ids.shape[1], 1))]


def without_cache(model: nn.Module) -> dict[str, Any]:
    """transformers would otherwise keep every layer's keys and values."""
    return {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}


def forward_arguments(model: nn.Module, batch: dict[str, Any], device: torch.device | None) -> dict[str, Any]:
    """For a pass that needs only the last token's logits, on `device` or else the model's."""
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters and "labels" not in batch
    arguments: dict[str, Any] = on_device(batch, device or next(model.parameters()).device)
    return ({"logits_to_keep": 1} if can_skip else {}) | arguments


def padding_mask(batch: dict[str, Any]) -> Tensor | None:
    """Its attention mask, if that is one of ones for tokens and zeros for padding."""
    mask = batch.get("attention_mask")
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 and mask.min() >= 0 else None


def output_tensors(result: Any) -> list[Tensor]:
    """Of whatever a model's forward returns."""
    leaves = leaves_of(vars(result) if hasattr(result, "__dataclass_fields__") else result)
    return [each for each in leaves if isinstance(each, Tensor)]


def on_device(value: Any, device: torch.device) -> Any:
    if type(value) is dict:
        return {key: on_device(each, device) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(on_device(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value


def leaves_of(value: Any) -> list[Any]:
    """The leaves of nested dictionaries, lists and tuples."""
    if isinstance(value, Mapping | list | tuple):
        return [leaf for each in (value.values() if isinstance(value, Mapping) else value) for leaf in leaves_of(each)]
    return [value]
