"""One call of `generate`, after transformers has turned its arguments into rules for sampling and stopping."""

import math
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor
from torch.nn.modules import module as torch_module
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from narrowcast.integrations.transformers.generation import OrdinaryPath
from narrowcast.integrations.transformers.generation.attention import CACHE_ARGUMENT, CausalLM
from narrowcast.integrations.transformers.generation.prompt import Prompt, read_prompt
from narrowcast.models.patches import is_shipped
from narrowcast.ops.step import Rule

Generated = Tensor | GenerateDecoderOnlyOutput
# The processors that our sampler can stand in for, from the last that transformers applies, with their settings.
_RULES = (
    (transformers.MinPLogitsWarper, "min_p", "min_p"),
    (transformers.TopPLogitsWarper, "top_p", "top_p"),
    (transformers.TopKLogitsWarper, "top_k", "top_k"),
    (transformers.TemperatureLogitsWarper, "temperature", "temperature"),
    (transformers.RepetitionPenaltyLogitsProcessor, "penalty", "repetition_penalty"),
)


class Request(NamedTuple):
    ids: Tensor  # the text so far, as the processors and criteria see it
    prompt: Prompt
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    streamer: BaseStreamer | None
    config: GenerationConfig
    assistant: PreTrainedModel | None

    @property
    def most_new_tokens(self) -> int:
        return max(int(self.criteria.max_length or self.config.max_length) - self.ids.shape[1], 1)

    @property
    def pad_token(self) -> int | None:
        """What follows the end of a row while others go on."""
        has_end_token = any(hasattr(each, "eos_token_id") for each in self.criteria)
        pad = self.config._pad_token_tensor
        return int(pad) if has_end_token and pad is not None else None

    @property
    def end_tokens(self) -> set[int]:
        criteria = (each for each in self.criteria if _is_plain(each, transformers.EosTokenCriteria))
        return {token for each in criteria for token in each.eos_token_id.flatten().tolist()}

    @property
    def has_own_criteria(self) -> bool:
        """Besides a length and end tokens, which need no call."""
        lengths = sum(_is_plain(each, transformers.MaxLengthCriteria) for each in self.criteria)
        return lengths != 1 or len(self.criteria) > 1 + sum(
            _is_plain(each, transformers.EosTokenCriteria) for each in self.criteria
        )

    @property
    def is_cache_kept(self) -> bool:
        """Whether the caller will see the cache afterwards."""
        cache = self.prompt.cache
        return cache is not None and bool(self.config.return_dict_in_generate or hasattr(cache, "_is_user_defined"))

    @property
    def shows_finished_rows(self) -> bool:
        """Whether anything of the caller's could tell that they had left the batch."""
        has_own_processor = not all(is_shipped(type(each).__call__) and is_shipped(each) for each in self.processors)
        return has_own_processor or self.wants("scores") or self.wants("logits") or self.is_cache_kept

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))

    def rule(self, takes_penalty: bool) -> tuple[LogitsProcessorList, Rule]:
        """The processors that must be called, and then a rule that does what the others would."""
        processors, settings = list(self.processors), {"temperature": float(bool(self.config.do_sample))}
        for kind, theirs, ours in () if self.wants("scores") else _RULES:
            is_wanted = takes_penalty and len(processors) == 1 if theirs == "penalty" else self.config.do_sample
            if is_wanted and processors and _is_plain(last := processors[-1], kind) and _filters_plainly(last):
                settings[ours] = getattr(processors.pop(), theirs)
        return LogitsProcessorList(processors), Rule(**settings)  # type: ignore[arg-type]

    def penalized(self, row: int) -> list[int]:
        """The prompt as a repetition penalty, the first processor, sees it."""
        ignored = getattr(self.processors[0], "prompt_ignore_length", None)
        return self.ids[row, ignored[row] if isinstance(ignored, Tensor) else ignored :].tolist()

    def result(self, ids: Tensor, scores: Any, logits: Any) -> Generated:
        if not self.config.return_dict_in_generate:
            return ids
        cache = {CACHE_ARGUMENT: self.prompt.cache}
        return GenerateDecoderOnlyOutput(sequences=cast(torch.LongTensor, ids), scores=scores, logits=logits, **cache)


def _is_plain(rule: object, kind: type) -> bool:
    return type(rule) is kind and is_shipped(kind.__call__)


def _filters_plainly(processor: object) -> bool:
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf and getattr(processor, "min_tokens_to_keep", 1) == 1
    )


def read_request(
    model: CausalLM,
    /,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: BaseStreamer | None = None,
    assistant_model: PreTrainedModel | None = None,
    **inputs: Any,
) -> Request:
    """Takes the arguments of transformers' decoding loops. Raises OrdinaryPath for what only those can do."""
    inputs.pop("tokenizer", None)  # it has served the stopping criteria
    if synced_gpus or generation_config.is_assistant:
        raise OrdinaryPath("it works in step with another model")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise OrdinaryPath("all modules have a hook, which would miss steps")
    prompt = read_prompt(model, input_ids, generation_config, inputs)
    return Request(input_ids, prompt, logits_processor, stopping_criteria, streamer, generation_config, assistant_model)
