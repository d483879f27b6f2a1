"""The prompt of one call of `generate`: what is cached, what is new, and where the padding lies."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.attention import CACHE_ARGUMENT
from narrowcast.integrations.transformers.decoding.dynamic_cache import batch_of, check_cache

_TEXT_INPUTS = (CACHE_ARGUMENT, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep")
# Models put what they make of these in place of some of the prompt's tokens, and need them no further.
_IMAGE_INPUTS = (
    *("mm_encoder_outputs", "pixel_values", "pixel_values_videos", "pixel_attention_mask", "image_sizes"),
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_position_ids"),
)


class Prompt(NamedTuple):
    tokens: Tensor  # those not yet cached: ids [batch, n] or embeddings [batch, n, size]
    positions: Tensor  # [batch or 1, n]
    padding: Tensor | None  # how many tokens of each row are masked
    cache: Any  # transformers' own, or None
    cached: int
    chunk: int | None  # the most tokens of a row for one forward pass, if the caller chose that
    # Has transformers read the prompt into `cache`, and gives the logits: for images, for padding that is not on the
    # left, and past Llama 4's first attention chunk.
    prefill: Callable[[], Tensor] | None = None
    order: Tensor | None = None  # [batch, length]: of that cache's tokens, if it takes one to have the padding first

    @property
    def length(self) -> int:
        return self.cached + self.tokens.shape[1]

    @property
    def in_cache(self) -> int:
        """The tokens in transformers' cache once the prompt has been read."""
        return self.cached if self.prefill is None else self.length


def read_prompt(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Prompt:
    """Raises OrdinaryPath for inputs that only transformers' loop can take."""
    has_images = _has_images(model.config.model_type, inputs)
    cache, mask, positions, embeddings = map(inputs.get, _TEXT_INPUTS[:4])
    if cache is not None:
        check_cache(cache)
    if positions is not None and positions.ndim == 3:
        positions = _text_positions(model.config.model_type, positions, has_images)
    if positions is None or positions.ndim != 2 or ids.ndim != 2:
        raise OrdinaryPath("it does not take one position for each token")
    cached = 0 if cache is None else int(cache.get_seq_length())
    tokens = ids if embeddings is None else embeddings
    # transformers drops a mask of ones. The mask covers the whole text; the ids may be only the new ones.
    length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
    if length == tokens.shape[1]:
        tokens = tokens[:, cached:]
    count = tokens.shape[1]
    if not 0 < count <= positions.shape[1] or length != cached + count:
        raise OrdinaryPath("the tokens, the mask and the cache do not add up to one text")
    if cached and batch_of(cache) != len(tokens):
        raise OrdinaryPath("the cache is of another batch")
    positions = positions[:, -count:]
    if bool(((positions < 0) | (positions >= length)).any()):  # rotary tables end where the cache does
        raise OrdinaryPath("its positions lie outside the text")
    padding, order = (None, None) if mask is None else _padding_and_order(mask != 0)
    prompt = Prompt(tokens, positions, padding, cache, cached, config.prefill_chunk_size)
    if not has_images and order is None and length <= attention_chunk(model):
        return prompt
    if cache is None:
        raise OrdinaryPath("transformers must read this prompt, and keeps no cache of it")
    return prompt._replace(prefill=functools.partial(_prefill, model, ids, config, inputs), order=order)


def attention_chunk(model: Any) -> float:
    return getattr(model.config.get_text_config(), "attention_chunk_size", None) or math.inf


def _has_images(model_type: str, inputs: dict[str, Any]) -> bool:
    # Processors add these to any prompt. In other models than Gemma 3, the second means other things.
    marks = ("mm_token_type_ids", "token_type_ids") if model_type == "gemma3" else ("mm_token_type_ids",)
    others = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}
    given = [name for name, value in others.items() if isinstance(value, Tensor) or value]
    for name in given:
        if name not in (*_IMAGE_INPUTS, *marks):
            raise OrdinaryPath(f"the call has `{name}`")
    return any(name not in marks or inputs[name].any() for name in given)


def _text_positions(model_type: str, positions: Tensor, has_images: bool) -> Tensor:
    """A token's time, row and column differ only in images. Where they do, only the last token's are ours to use."""
    if model_type.startswith("qwen") and len(positions) == 4:  # its first are for masks alone
        positions = positions[1:]
    used = positions[..., -1:] if has_images else positions
    return positions[0] if bool((used == used[0]).all()) else positions


def _padding_and_order(is_token: Tensor) -> tuple[Tensor, Tensor | None]:
    in_order, order = is_token.to(torch.uint8).sort(dim=1, stable=True)
    is_on_the_left = (in_order == is_token).all() & is_token[:, -1].all()
    return (~is_token).sum(1), None if bool(is_on_the_left) else order


def _prefill(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Tensor:
    logits: Tensor = model._prefill(ids, config, dict(inputs)).logits
    return logits[:, -1]
