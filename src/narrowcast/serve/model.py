"""A loaded model as the server and the chat use it: prompts and settings in, jobs and their answers out."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast.errors import CheckpointError
from narrowcast.integrations.transformers import serving
from narrowcast.ops.step import Rule
from narrowcast.serve.answer import Answer
from narrowcast.serve.errors import RequestError
from narrowcast.serve.images import ImageUrl, Vision
from narrowcast.serve.markup import Json, Tools
from narrowcast.serve.parser import MarkupParser, Parser, PlainParser, TokenizersParser
from narrowcast.serve.template import Message, Rendered, Template
from narrowcast.serve.vocabulary import Vocabulary
from narrowcast.serve.worker import Constraint, Job, Worker

_LONGEST_ANSWER = 32768  # if neither the request nor the model has a limit
_COLDEST = 1e-5  # below it, sampling is greedy in effect, and the scaled logits may overflow


class Settings(NamedTuple):
    """What is None comes from the model's generation config, but an answer may then fill the context."""

    most_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: Mapping[int, float] = {}
    seed: int | None = None
    stops: list[str] | None = None
    n: int = 1
    logprobs: int | None = None
    scores_prompt: bool = False
    adapter: str | None = None


class Prompt(NamedTuple):
    tokens: list[int]
    images: serving.Images | None = None
    rendered: Rendered | None = None  # of a chat


class ServedModel:
    """`model` has been optimized. `folder` has its processor, if it takes images.

    With `is_shared` the cache has a fixed size, which `cache_tokens` may set. Without, it grows with the text.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        adapters: list[str | None] | None = None,
        folder: Path | None = None,
        *,
        is_shared: bool = True,
        cache_tokens: int | None = None,
        drafting: Mapping[str, Any] | None = None,
        speculates: bool = True,
    ) -> None:
        self.tokenizer, self.vocabulary, self.device = tokenizer, Vocabulary(tokenizer), model.device
        self.config, adapters = model.generation_config, adapters or [None]
        self.size: int = min(model.get_input_embeddings().weight.shape[0], model.config.get_text_config().vocab_size)
        self._check_config()
        self.vision: Vision | str = "this model takes no images"
        if folder is not None and getattr(model.config, "vision_config", None) is not None:
            try:
                self.vision = Vision(folder, tokenizer.chat_template)
            except Exception as error:  # mostly for a missing library or file; text can still be served
                self.vision = f"this model's processor for images does not load: {error}"
        self.template: Template | str = "this model has no chat template, so it can only continue a text"
        try:
            if tokenizer.chat_template:
                self.template = Template(tokenizer)
            elif isinstance(self.vision, Vision):
                self.template = self.vision.template
        except CheckpointError as error:
            self.template = str(error)
        self.end_tokens = self.chat_end_tokens = frozenset(serving.end_tokens_of(self.config))
        if self.end_tokens and isinstance(self.template, Template):
            self.chat_end_tokens |= {*self.template.end_of_turn()}
        made: list[str | None] = []

        def make_engines(adapter: str | None) -> serving.Engines:
            # A GPU's free memory shrinks with each cache that is made.
            is_measured = self.device.type == "cuda" and cache_tokens is None
            share = 1 / (len(adapters) - len(set(made) - {adapter}) * is_measured) if is_shared else None
            made.append(adapter)
            return serving.Engines(model, adapter, share, cache_tokens, drafting, speculates)

        self.worker = Worker(model, adapters, make_engines)
        self.context = min(each.context for each in self.worker.engines.values())

    def warm_up(self) -> None:
        """So that no client waits for a compiler, or is the one to find that the model cannot generate."""
        is_gpu = self.device.type == "cuda"
        length, drawn = min(600 if is_gpu else 20, self.context - 4), Rule(1.0, top_p=0.9)
        for adapter, engines in list(self.worker.engines.items()):
            job = functools.partial(Job, most_new_tokens=4, seed=0, adapter=adapter)
            batches = [[job([0] * length)], [job([0] * length), job([1, 1], rule=drawn)]]
            batches += [[job([0, 1], rule=rule, bias={0: 1.0})] for rule in (Rule(), Rule(1.0, presence_penalty=1.0))]
            if is_gpu and engines.fast is not None:  # attention has another kernel for a large batch
                batches.append([job([0, 1]) for _ in range(64)])
            for batch in batches:
                for each in batch:
                    self.worker.submit(each)
                while True:
                    for update in self.worker.step():
                        if update.error is not None:
                            raise CheckpointError(f"this model cannot be served: {update.error}")
                    if not self.worker.jobs:
                        break
            while engines.fast is not None and engines.fast.scheduler.evict():
                pass

    def chat_prompt(
        self,
        messages: list[Message],
        images: list[ImageUrl] | None = None,
        tools: list[Json] | None = None,
        instruction: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Prompt:
        vision = self.vision if images else None
        if isinstance(vision, str):
            raise RequestError(vision, "messages", "unsupported_value")
        template = self.template if vision is None else vision.template
        if isinstance(template, str):
            raise RequestError(template, "messages", "unsupported_value")
        rendered = template.render(messages, tools or [], instruction, options or {})
        if vision is None:
            return Prompt(template.encode(rendered.text), None, rendered)
        return Prompt(*vision.encode(rendered.text, images or []), rendered)

    def answers(
        self,
        prompt: Prompt,
        settings: Settings,
        tools: Tools | None = None,
        has_one_call: bool = False,
        constrain: Callable[[], Constraint] | None = None,
    ) -> list[Answer]:
        """Their jobs have yet to be submitted. `tools` are those that may be called."""
        most, rule = self._room(prompt, settings), self._rule(settings)
        if (largest := max(settings.bias, default=0)) >= self.size:
            raise RequestError(f"the request has token {largest}, but the model has only {self.size}", "logit_bias")
        stops = settings.stops or self.config.stop_strings or []
        stops, answers = [stops] if isinstance(stops, str) else stops, []
        is_completion = prompt.rendered is None
        ends = self.end_tokens if is_completion else self.chat_end_tokens
        for index in range(settings.n):
            job = Job(
                prompt.tokens,
                most,
                rule,
                None if settings.seed is None else settings.seed + (index << 64),
                settings.bias,
                constrain() if constrain else None,
                settings.logprobs,
                settings.scores_prompt and len(prompt.tokens) > 1,
                prompt.images,
                settings.adapter,
                ends,
            )
            parser = self._parser(prompt, tools or {}, constrain is not None)
            answers.append(Answer(job, self.vocabulary, parser, stops, is_completion, has_one_call))
        return answers

    def _parser(self, prompt: Prompt, tools: Tools, is_constrained: bool) -> Parser:
        if prompt.rendered is None:
            return PlainParser()
        template = self.template
        assert isinstance(template, Template)
        if template.own_markup is None and getattr(self.tokenizer, "response_template", None) and not is_constrained:
            return TokenizersParser(self.tokenizer, template.generation_prompt, tools)
        return MarkupParser(template.markup, tools, prompt.rendered.is_reasoning)

    def _room(self, prompt: Prompt, settings: Settings) -> int:
        """For the answer. Raises if the model cannot read the prompt."""
        param, length, most = "messages" if prompt.rendered else "prompt", len(prompt.tokens), settings.most_new_tokens
        if not length:
            raise RequestError("the prompt comes to no tokens", param)
        if length + (most != 0) > self.context:
            message = f"the prompt has {length} tokens, but the model's context holds {self.context}"
            raise RequestError(message, param, "context_length_exceeded")
        if prompt.images is None and (largest := max(prompt.tokens)) >= self.size:
            raise RequestError(f"the prompt has token {largest}, but the model has only {self.size}", param)
        if most is None:
            most = self.context if self.context < sys.maxsize else _LONGEST_ANSWER
        return min(most, self.context - length)

    def _rule(self, settings: Settings) -> Rule:
        setting = functools.partial(self._setting, settings)
        filters = (settings.top_p, settings.top_k, settings.min_p)
        is_drawn = self.config.do_sample or settings.n > 1 or any(each is not None for each in filters)
        temperature = setting("temperature", 1.0) if is_drawn else settings.temperature or 0.0
        penalties = setting("repetition_penalty", 1.0), settings.frequency_penalty, settings.presence_penalty
        if temperature < _COLDEST:
            return Rule(0.0, 0, 1.0, 0.0, *penalties)
        top_k = min(max(int(setting("top_k", 0)), 0), self.size)
        return Rule(temperature, top_k, setting("top_p", 1.0), setting("min_p", 0.0), *penalties)

    def _setting(self, settings: Settings, name: str, neutral: float) -> float:
        given = (getattr(settings, name), getattr(self.config, name, None), neutral)
        return float(next(each for each in given if each is not None))

    def _check_config(self) -> None:
        ranges = {"temperature": (0, math.inf), "top_k": (-1, math.inf), "top_p": (0, 1), "min_p": (0, 1)}
        for name, (least, most) in (ranges | {"repetition_penalty": (0.01, 100)}).items():
            value = getattr(self.config, name, None)
            if value is not None and not (isinstance(value, int | float) and least <= value <= most):
                raise CheckpointError(f"the model's generation config has {value!r} for {name}")
        try:
            serving.processors_of(self.config, 1, self.device)
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"the model's generation config is wrong: {error}") from error
