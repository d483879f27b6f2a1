"""The prompt of one call of `generate`, as the engine's sequences: what is cached, what is new, what is padding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from narrowcast.engine.cache import Cache
from narrowcast.engine.sequence import Prefill, Sequence, Vectors
from narrowcast.integrations.transformers.generation import OrdinaryPath, dynamic_cache
from narrowcast.integrations.transformers.generation.attention import CACHE_ARGUMENT
from narrowcast.integrations.transformers.generation.plan import Plan

_TEXT_INPUTS = (CACHE_ARGUMENT, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep")
# Models put what they make of these in place of some of the prompt's tokens, and need them no further.
_IMAGE_INPUTS = (
    *("mm_encoder_outputs", "pixel_values", "pixel_values_videos", "pixel_attention_mask", "image_sizes"),
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_position_ids"),
)


class Prompt(NamedTuple):
    """The first two are on the host, and span the whole text: [batch, length]."""

    ids: Tensor  # 0 where they are not known
    is_token: Tensor  # not padding
    last_positions: list[int]
    embeddings: Tensor | None  # of the whole text
    cache: Any  # transformers' own, or None
    cached: int
    chunk_size: int | None
    # Has transformers read the prompt into `cache`, and gives the logits: for images, for padding that is not on the
    # left, and for positions that do not count up.
    prefill: Callable[[], Tensor] | None

    @property
    def in_cache(self) -> int:
        """The columns in transformers' cache once the prompt has been read."""
        return self.cached if self.prefill is None else self.ids.shape[1]

    @property
    def is_padded_on_the_left(self) -> bool:
        return bool((self.is_token[:, 1:] >= self.is_token[:, :-1]).all())

    def check(self, plan: Plan, most_new_tokens: int) -> None:
        """Raises OrdinaryPath if this model's fast path cannot serve it."""
        length, layers = self.ids.shape[1] + most_new_tokens, plan.model.layers
        if self.cache is not None:
            dynamic_cache.check_layers(self.cache, plan)
        if length > plan.longest:
            raise OrdinaryPath(f"its cache changes after {plan.longest} tokens")
        first, last = (plan.model.horizon(at) for at in (self.in_cache - 1, length - 2))
        if plan.model.restarts and self.in_cache and first != last:
            raise OrdinaryPath("it may have to read its text again, and part of that is only in a cache")
        if any(length > (each.window or length) for each in layers.values()) and not self.is_padded_on_the_left:
            raise OrdinaryPath("the batch is padded elsewhere than on the left, and may outgrow a sliding window")

    def sequences(self, plan: Plan, most_new_tokens: int) -> list[Sequence]:
        rows: dict[Sequence, int] = {}
        write = functools.partial(self._write, plan, rows)
        for row, (ids, is_token) in enumerate(zip(self.ids.numpy(), self.is_token.numpy(), strict=True)):
            sequence = Sequence(ids[is_token].tolist(), most_new_tokens, chunk_size=self.chunk_size)
            length, rows[sequence] = sequence.prompt_length, row
            sequence.padding = len(ids) - length
            sequence.position_shift = self.last_positions[row] + 1 - length
            sequence.horizon_shift = max(self.last_positions) + 1 - length
            if cached := int(is_token[: self.in_cache].sum()):
                sequence.prefill = Prefill(cached, write)
            if self.embeddings is not None:
                sequence.vectors = Vectors(
                    length, functools.partial(_between, self.embeddings[row, sequence.padding :])
                )
        return list(rows)

    def _write(self, plan: Plan, rows: dict[Sequence, int], cache: Cache, sequences: list[Sequence]) -> Tensor | None:
        logits, own = None if self.prefill is None else self.prefill(), [rows[each] for each in sequences]
        indices = dynamic_cache.indices_of(self.is_token[own, : self.in_cache])
        dynamic_cache.read_from(self.cache, own, indices, plan, cache, [each.text for each in sequences])
        return logits if logits is None else logits[own]


def _between(rows: Tensor, start: int, end: int) -> Tensor:
    return rows[start:end]


def read_prompt(model: Any, ids: Tensor, config: GenerationConfig, inputs: dict[str, Any]) -> Prompt:
    """Raises OrdinaryPath for inputs that only transformers' loop can take."""
    has_images = _has_images(model.config.model_type, inputs)
    cache, mask, positions, embeddings = map(inputs.get, _TEXT_INPUTS[:4])
    if cache is not None:
        dynamic_cache.check_cache(cache)
    if positions is not None and positions.ndim == 3:
        positions = _text_positions(model.config.model_type, positions, has_images)
    if positions is None or positions.ndim != 2 or ids.ndim != 2:
        raise OrdinaryPath("it does not take one position for each token")
    cached = 0 if cache is None else int(cache.get_seq_length())
    # transformers drops a mask of ones. The mask covers the whole text; the ids may be only the new ones.
    length = getattr(config, "_mask_length", 0) if mask is None else mask.shape[1]
    is_token = torch.ones((len(ids), length), dtype=torch.bool) if mask is None else mask.cpu() != 0
    given, count = ids.shape[1] if embeddings is None else embeddings.shape[1], length - cached
    is_one_text = given == length or (given == count and embeddings is None)
    if not (is_one_text and 0 < count <= positions.shape[1] and is_token.any(1).all()):
        raise OrdinaryPath("the tokens, the mask and the cache do not add up to one text for each row")
    if cache is not None and cached and dynamic_cache.batch_of(cache) != len(ids):
        raise OrdinaryPath("the cache is of another batch")
    known = torch.zeros_like(is_token, dtype=torch.long)
    if ids.shape[1] == given:
        known[:, -given:] = ids
    positions = positions[:, -count:].cpu().expand(len(ids), count)
    prompt = Prompt(
        known, is_token, positions[:, -1].tolist(), embeddings, cache, cached, config.prefill_chunk_size, None
    )
    counts_up = ((positions.diff() == 1) | ~is_token[:, cached:-1]).all()
    if counts_up and not has_images and prompt.is_padded_on_the_left:
        return prompt
    if cache is None:
        raise OrdinaryPath("transformers must read this prompt, and keeps no cache of it")
    known[(known < 0) | (known >= model.get_input_embeddings().weight.shape[0])] = 0  # a draft may repeat them
    return prompt._replace(embeddings=None, prefill=functools.cache(lambda: _prefill(model, ids, config, inputs)))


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


def _prefill(model: Any, ids: Tensor, config: GenerationConfig, inputs: dict[str, Any]) -> Tensor:
    logits: Tensor = model._prefill(ids, config, dict(inputs)).logits
    return logits[:, -1]
