"""Sample inputs, checked and cut into batches."""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from narrowcast.calibration.tokenizing import Samples, is_corpus, token_rows
from narrowcast.calibration.widening import widened_products
from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.models.weights import weight_dims

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Batch = dict[str, Any]  # keyword arguments for a model's forward

TOKENS_A_BATCH = 2048
_USUAL_LENGTH = 512
_LEAST_ROWS = 32
_ROWS_WRITTEN_AT_ONCE = 64
_TOKENS_AN_INPUT = 4  # of the widest layer


def text_setting(model: nn.Module, name: str) -> int | None:
    """From the config of a transformers model's text part."""
    config = getattr(model, "config", None)
    return getattr(config.get_text_config(), name, None) if config and hasattr(config, "get_text_config") else None


def row_length(model: nn.Module, asked: int | None = None) -> int:
    context = text_setting(model, "max_position_embeddings")
    return asked or (min(_USUAL_LENGTH, context) if context and context > 1 else _USUAL_LENGTH)


def enough_tokens(layers: Iterable[nn.Module], length: int) -> int:
    """To calibrate these layers, in whole rows."""
    widths = [getattr(layer, name).shape[dim] for layer in layers for name, dim in weight_dims(layer).items()]
    return max(_LEAST_ROWS, -(-_TOKENS_AN_INPUT * max(widths, default=0) // length)) * length


def first_rows(rows: Iterable[Tensor], tokens: int) -> list[Tensor]:
    """As many as hold that many tokens."""
    taken, count = [], 0
    for row in rows:
        taken.append(row)
        if (count := count + len(row)) >= tokens:
            return taken
    if taken:
        warnings.warn(f"the samples give only {count} of the {tokens} tokens wanted", stacklevel=2)
    return taken


def checked_ids(model: nn.Module, ids: Tensor) -> Tensor:
    """Token ids [n, length] that the model can take."""
    if not ids.numel():
        raise ArgumentError("samples is empty, or has an empty row")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ArgumentTypeError(f"samples must be token ids, which are integers, not {ids.dtype}")
    if ids.ndim != 2:
        raise ArgumentError(f"samples must be token ids [n, length], but its shape is {tuple(ids.shape)}")
    ids = ids.long()
    lowest, highest = map(int, torch.aminmax(ids))
    vocabulary = text_setting(model, "vocab_size") or highest + 1
    if lowest < 0 or highest >= vocabulary:
        wrong = lowest if lowest < 0 else highest
        raise ArgumentError(f"samples holds the token id {wrong}, but the model's run from 0 to {vocabulary - 1}")
    if ids.shape[1] > (context := text_setting(model, "max_position_embeddings") or ids.shape[1]) > 0:
        raise ArgumentError(f"samples are {ids.shape[1]} tokens long, but the model's context holds {context}")
    return ids


def read_samples(
    model: nn.Module, samples: Samples, tokenizer: Tokenizer | None, tokens: int
) -> list[Tensor] | list[Batch]:
    """Rows of token ids, or the keyword dictionaries that were given. Of a corpus, only that many tokens are read."""
    length = row_length(model)
    if isinstance(samples, Tensor):
        return list(checked_ids(model, samples))
    if is_corpus(samples):
        rows = first_rows(token_rows(samples, tokenizer, length), tokens)
    else:
        if isinstance(samples, Iterator):
            samples = list(samples)
        given = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, Mapping) else [samples]
        if calls := [dict(each) for each in given if isinstance(each, Mapping) and _is_call(each)]:
            if len(calls) < len(given):
                raise ArgumentTypeError("samples mixes keyword dictionaries of tensors with other records")
            return calls
        rows = list(token_rows(samples, tokenizer, length))
    if not rows:
        raise ArgumentError("samples is empty")
    return [checked_ids(model, row.unsqueeze(0))[0] for row in rows]


def _is_call(record: Mapping[str, object]) -> bool:
    ids = record.get("input_ids")
    is_row = isinstance(ids, Tensor) and ids.ndim == 1
    return not is_row and any(isinstance(leaf, Tensor) for leaf in leaves_of(record))


def batches_of(model: nn.Module, samples: Iterable[Tensor | Batch], tokens: int = TOKENS_A_BATCH) -> list[Batch]:
    """Rows of like length go together, with about that many tokens a batch."""
    samples, parameters = list(samples), inspect.signature(model.forward).parameters
    batches = [each for each in samples if isinstance(each, dict)]
    rows = sorted((each for each in samples if isinstance(each, Tensor)), key=len, reverse=True)
    name = "input_ids" if hasattr(model, "config") else next(iter(parameters))
    while rows:
        shortest = len(rows[0]) // 2 if "attention_mask" in parameters else len(rows[0])
        alike = list(itertools.takewhile(lambda row: len(row) >= shortest, rows[: max(tokens // len(rows[0]), 1)]))  # noqa: B023
        rows, batch = rows[len(alike) :], {name: pad_sequence(alike, batch_first=True)}
        if len(alike[-1]) < len(alike[0]):
            batch["attention_mask"] = pad_sequence([torch.ones_like(row) for row in alike], batch_first=True)
        batches.append(batch)
    return [without_cache(model) | batch for batch in batches]


def can_write(model: Any) -> bool:
    is_causal = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    return is_causal and model.main_input_name == "input_ids"


def written_rows(model: Any, tokens: int, length: int) -> list[Tensor]:
    """Text that a language model samples by itself, the same each time. Half the rows begin with its start token, and
    half with any token. `model` is a copy, whose settings for generation are dropped.
    """
    length, vocabulary = min(length, row_length(model)), text_setting(model, "vocab_size") or 1
    start = text_setting(model, "bos_token_id") or model.generation_config.bos_token_id
    model.generation_config = type(model.generation_config)(do_sample=True, top_k=0, max_length=length, pad_token_id=0)
    model.generation_config.eos_token_id = vocabulary  # no token, so that a row goes on into the next text
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if model.device.type == "cuda":
            torch.cuda.default_generators[model.device.index].manual_seed(0)
        firsts = torch.randint(vocabulary, (-(-tokens // length), 1))
        if start is not None and 0 <= start < vocabulary:
            firsts[::2] = start
        prompts = firsts.to(model.device).split(_ROWS_WRITTEN_AT_ONCE)
        with widened_products(model):
            return [row for each in prompts for row in model.generate(each, attention_mask=torch.ones_like(each)).cpu()]


def without_cache(model: Any) -> dict[str, Any]:
    """transformers would otherwise keep every layer's keys and values."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's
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
