"""One call of `generate`, after transformers has turned its arguments into rules for sampling and stopping."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.modules import module as torch_module
from transformers.generation.utils import GenerateDecoderOnlyOutput

from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.attention import CACHE_ARGUMENT
from narrowcast.integrations.transformers.decoding.prompt import Prompt, read_prompt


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
    model: Any,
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
    if synced_gpus or generation_config.is_assistant:
        raise OrdinaryPath("it works in step with another model")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise OrdinaryPath("all modules have a hook, which would miss steps")
    prompt = read_prompt(model, input_ids, generation_config, inputs)
    return Request(input_ids, prompt, logits_processor, stopping_criteria, streamer, generation_config)
