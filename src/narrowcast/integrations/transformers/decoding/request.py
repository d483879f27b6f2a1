"""One call of `generate`, after transformers has turned its arguments into rules for sampling and stopping."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from transformers.generation.utils import GenerateDecoderOnlyOutput

from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.attention import CACHE_ARGUMENT
from narrowcast.integrations.transformers.decoding.dynamic_cache import batch_of, check_cache

_KNOWN_INPUTS = (CACHE_ARGUMENT, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep")


class Prompt(NamedTuple):
    tokens: Tensor  # those not yet cached: ids [batch, n] or embeddings [batch, n, size]
    positions: Tensor  # [batch or 1, n]
    padding: Tensor | None  # how many tokens on the left of each row are masked
    cache: Any  # transformers' own, or None
    cached: int
    chunk: int | None  # the most tokens of a row for one forward pass, if the caller chose that

    @property
    def length(self) -> int:
        return self.cached + self.tokens.shape[1]


class Request(NamedTuple):
    ids: Tensor  # the text so far, as the processors and criteria see it
    prompt: Prompt
    processors: Any
    criteria: Any
    streamer: Any
    config: Any

    @property
    def most_new_tokens(self) -> int:
        return int(self.criteria.max_length or self.config.max_length) - self.ids.shape[1]

    @property
    def pad_token(self) -> Tensor | None:
        """What follows the end of a row while others go on."""
        has_end_token = any(hasattr(each, "eos_token_id") for each in self.criteria)
        return self.config._pad_token_tensor.to(self.ids.device) if has_end_token else None

    @property
    def is_cache_kept(self) -> bool:
        """Whether the caller will see the cache afterwards."""
        cache = self.prompt.cache
        return cache is not None and bool(self.config.return_dict_in_generate or hasattr(cache, "_is_user_defined"))

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))

    def result(self, ids: Any, scores: Any, logits: Any) -> Any:
        if not self.config.return_dict_in_generate:
            return ids
        cache = {CACHE_ARGUMENT: self.prompt.cache}
        return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=logits, **cache)


def read_request(
    model_type: str,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Request:
    """Takes the arguments of transformers' decoding loop. Raises OrdinaryPath for what only that loop can do."""
    inputs.pop("tokenizer", None)  # it has served the stopping criteria
    for name, value in inputs.items():
        if name not in _KNOWN_INPUTS and not _says_nothing(model_type, name, value):
            raise OrdinaryPath(f"the call has `{name}`")
    if synced_gpus or generation_config.is_assistant:
        raise OrdinaryPath("it works in step with another model")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise OrdinaryPath("all modules have a hook, which would miss steps")
    prompt = _prompt(input_ids, generation_config, inputs)
    return Request(input_ids, prompt, logits_processor, stopping_criteria, streamer, generation_config)


def _says_nothing(model_type: str, name: str, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return not value
    marks_images = name == "mm_token_type_ids" or (name, model_type) == ("token_type_ids", "gemma3")
    return marks_images and not value.any()  # processors add them to any prompt


def _prompt(ids: Tensor, config: Any, inputs: dict[str, Any]) -> Prompt:
    cache, mask, positions, embeddings = map(inputs.get, _KNOWN_INPUTS[:4])
    if cache is not None:
        check_cache(cache)
    if positions is not None and positions.ndim == 3 and bool((positions == positions[0]).all()):
        positions = positions[0]  # Qwen-VL has a time, a row and a column, which differ only in images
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
    return Prompt(tokens, positions, _padding(mask), cache, cached, config.prefill_chunk_size)


def _padding(mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    is_token = mask != 0
    padding = (~is_token).sum(1)
    is_on_the_left = is_token == (torch.arange(mask.shape[1], device=mask.device) >= padding[:, None])
    if not bool(is_on_the_left.all() & is_token[:, -1].all()):
        raise OrdinaryPath("the batch is padded elsewhere than on the left")
    return padding
