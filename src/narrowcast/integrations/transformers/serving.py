"""A transformers model as engines that run for long, for `narrowcast serve` and `narrowcast chat`."""

import contextlib
import copy
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import greenlet
import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from narrowcast.engine.cache import PAGE_SIZE, bytes_a_token
from narrowcast.engine.loop import BUDGET, Engine
from narrowcast.engine.model import Model
from narrowcast.engine.sampler import Sampler
from narrowcast.engine.sequence import Chunk, FinishReason, Sequence
from narrowcast.errors import ArgumentError
from narrowcast.integrations.transformers.generation import OrdinaryPath
from narrowcast.integrations.transformers.generation.optimize import Optimized, fast_path_of
from narrowcast.integrations.transformers.generation.plan import Plan
from narrowcast.integrations.transformers.generation.prompt import read_prompt
from narrowcast.ops.step import NO_TOKEN

Images = Mapping[str, Tensor]  # what a processor gives beside the tokens

_MOST_ROWS, _MOST_ROWS_WITH_STATES = 128, 32
_BUDGET_ON_A_CPU = 256  # tokens of prompts in a pass, which every running answer waits for
_SHARE_OF_A_GPU = 0.7  # of its free memory, for the cache; passes, graphs and images need the rest
_BYTES_ON_A_CPU = 4 << 30
_SCORED_AT_ONCE = 512

# By setting of a generation config: its processor, from its value, the prompt's length, the end tokens and the device.
_PROCESSORS: dict[str, Callable[[Any, int, list[int], Any], LogitsProcessor]] = {
    "sequence_bias": lambda bias, *_: transformers.SequenceBiasLogitsProcessor(bias),
    "no_repeat_ngram_size": lambda size, *_: transformers.NoRepeatNGramLogitsProcessor(size),
    "bad_words_ids": lambda words, _, ends, __: transformers.NoBadWordsLogitsProcessor(words, ends or None),
    "min_length": lambda least, _, ends, on: transformers.MinLengthLogitsProcessor(least, ends, on),
    "min_new_tokens": lambda least, at, ends, on: transformers.MinLengthLogitsProcessor(at + least, ends, on),
    "suppress_tokens": lambda tokens, _, __, on: transformers.SuppressTokensLogitsProcessor(tokens, on),
    "begin_suppress_tokens": lambda ids, at, _, on: transformers.SuppressTokensAtBeginLogitsProcessor(ids, at, on),
}
# With these, `generate` hands the model's own logits to a processor, and goes on until that stops it.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys((*_PROCESSORS, "eos_token_id", "stop_strings", "max_time", "prompt_lookup_num_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "penalty_alpha", "guidance_scale")),
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0},
}


def end_tokens_of(config: GenerationConfig) -> list[int]:
    ends = config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def processors_of(config: GenerationConfig, prompt_length: int, device: torch.device) -> LogitsProcessorList:
    """What the config asks for beyond the engine's rules."""
    ends, settings = end_tokens_of(config), {name: getattr(config, name, None) for name in _PROCESSORS}
    return LogitsProcessorList(
        _PROCESSORS[name](value, prompt_length, ends, device) for name, value in settings.items() if value
    )


@contextlib.contextmanager
def adapter_active(model: Any, name: str | None) -> Iterator[None]:
    """None is the model without any."""
    if name is not None:
        model.set_adapter(name, inference_mode=True)
    with model.disable_adapter() if name is None and hasattr(model, "peft_config") else contextlib.nullcontext():
        yield


class Engines:
    """Of a model with one adapter or none, which must be active whenever they are made or used.

    `share` is their part of the device's memory, or of `cache_tokens`. With neither, the cache grows as needed.
    `drafting` names a drafter, in the arguments that `generate` takes for one.
    """

    def __init__(
        self,
        model: Any,
        adapter: str | None,
        share: float | None,
        cache_tokens: int | None = None,
        drafting: Mapping[str, Any] | None = None,
        speculates: bool = True,
    ) -> None:
        self._model = cast(Any, next(each for each in model.modules() if isinstance(each, Optimized)))
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        self.ordinary, self.fast = OrdinaryEngine(model), None
        self._drafting, path = contextlib.ExitStack(), fast_path_of(model)
        try:
            settings = None if adapter is None else model.peft_config[adapter]
            if settings and (settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None)):
                raise OrdinaryPath(f"the adapter {adapter} works on the prompt")
            config, arguments = copy.deepcopy(model.generation_config), dict(drafting or {})
            assistant = arguments.pop("assistant_model", None)
            vars(config).update(arguments)
            self._plan: Plan = path.plan(self._model, config, assistant)
            drafts = path.drafter(self._model, self._plan, config, assistant)
            drafter = self._drafting.enter_context(drafts) if speculates or drafting else None
        except OrdinaryPath as reason:
            if drafting:
                raise ArgumentError(f"a drafter needs the fast path, which this model cannot take: {reason}") from None
            path.warn_of_ordinary_path(self._model, str(reason))
            return
        described = self._plan.model
        rows = _MOST_ROWS_WITH_STATES if described.states else _MOST_ROWS
        tokens = None if share is None else _cache_tokens(described, rows, share, cache_tokens)
        budget = _BUDGET_ON_A_CPU if described.device.type == "cpu" and share is not None else BUDGET
        self.fast = Engine(described, cache_tokens=tokens, budget=budget, most_rows=rows, shares_prefixes=True)
        self.fast.drafter, self.fast.scheduler.spreads = drafter, self.fast.runner.pads
        self._most_kept = tokens or 0  # in the cache, before finished texts are dropped
        if described.device.type == "cpu" and share is not None and cache_tokens is None:
            self._most_kept = _tokens_on_a_cpu(described, share)
        if tokens is not None:
            self.context = min(self.context, self.fast.cache.capacity)

    def step(self) -> list[Sequence]:
        """One pass of each that has work."""
        stepped = self.ordinary.step() if self.ordinary.is_busy else []
        if self.fast is not None and self.fast.is_busy:
            stepped += self.fast.step()
            self._forget_old_texts(self.fast)
        return stepped

    def _forget_old_texts(self, engine: Engine) -> None:
        """Only while some run, which have taken what they share. So the last text stays, however long."""
        while engine.scheduler.running and not engine.scheduler.waiting:
            pages = max((pool.size - len(pool.free) for pool in engine.cache.pools.values()), default=0)
            if pages * engine.cache.page_size <= self._most_kept or not engine.scheduler.evict():
                return

    def sequence_for(
        self, prompt: list[int], most_new_tokens: int, images: Images | None
    ) -> tuple[Sequence, "Engine | OrdinaryEngine"]:
        """With the engine to add it to."""
        if self.fast is not None and len(prompt) + most_new_tokens <= self._plan.longest:
            if images is None:
                return Sequence(prompt, most_new_tokens), self.fast
            with contextlib.suppress(OrdinaryPath):
                return self._with_images(prompt, most_new_tokens, images), self.fast
        self.ordinary.images[sequence := Sequence(prompt, most_new_tokens)] = images
        return sequence, self.ordinary

    def _with_images(self, tokens: list[int], most_new_tokens: int, images: Images) -> Sequence:
        def read(
            model: Any,
            input_ids: Tensor,
            logits_processor: object,
            stopping_criteria: object,
            generation_config: GenerationConfig,
            **inputs: object,
        ) -> Sequence:
            prompt = read_prompt(model, input_ids, generation_config, inputs)
            prompt.check(self._plan, most_new_tokens)
            return prompt.sequences(self._plan, most_new_tokens)[0]

        inputs = _inputs(self._model, tokens, images)
        sequence: Sequence = self._model.generate(**inputs, **_NEUTRAL, max_new_tokens=1, custom_generate=read)
        return sequence


def _cache_tokens(model: Model, rows: int, share: float, asked: int | None) -> int:
    if asked is not None:
        return max(int(asked * share), 1)
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        states = 4 * rows * sum(each.nbytes for each in model.states)
        room = torch.cuda.mem_get_info(model.device)[0] * _SHARE_OF_A_GPU * share - states
        tokens = int(room / (_size(model) + _widened_size(model)))
    else:  # memory is taken only as it is written, so there can be room for one whole text
        tokens = max(_tokens_on_a_cpu(model, share), model.context if model.context < sys.maxsize else 0)
    return max(min(tokens, 2 * rows * max(model.context, PAGE_SIZE)), PAGE_SIZE)


def _tokens_on_a_cpu(model: Model, share: float) -> int:
    return int(_BYTES_ON_A_CPU * share / _size(model))


def _size(model: Model) -> int:
    return max(bytes_a_token(model), 1)


def _widened_size(model: Model) -> int:
    """On a GPU, a prompt's attention takes room for all pages of one packed layer in the queries' type."""
    packed = ([each for each in layer.heads if each.format] for layer in model.layers.values())
    return max((sum(each.number * each.size * each.dtype.itemsize for each in heads) for heads in packed), default=0)


def _inputs(model: Any, tokens: list[int], images: Images | None) -> dict[str, Tensor]:
    ids = torch.tensor([tokens], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name, value in (images or {}).items():
        inputs[name] = value.to(model.device, model.dtype if value.is_floating_point() else None)
    return inputs


class OrdinaryEngine:
    """`model.generate` behind the engine's interface, for one sequence at a time. The engine's sampler picks tokens."""

    def __init__(self, model: Any) -> None:
        self._model, self._sampler = model, Sampler()
        self.images: dict[Sequence, Images | None] = {}
        self._queue: deque[Sequence] = deque()
        self._call: greenlet.greenlet | None = None  # for the first in the queue; it is suspended after each token

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def add(self, sequence: Sequence) -> None:
        if sequence.sampling.scores_prompt and self._model.config.is_encoder_decoder:
            del self.images[sequence]
            raise ArgumentError("a model with an encoder gives no log-probabilities for its prompt")
        self._queue.append(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason = "cancelled") -> None:
        if sequence.is_done:
            return
        if sequence is self._queue[0] and self._call is not None:
            self._call.throw()
            self._call = None
        self._queue.remove(sequence)
        del self.images[sequence]
        sequence.finish_reason, sequence.is_done = reason, True

    def step(self) -> list[Sequence]:
        sequence = self._queue[0]
        if self._call is None:
            self._call = greenlet.greenlet(lambda: self._generate(sequence))
        with torch.no_grad():  # which also undoes what the suspended call has set
            token = self._call.switch()
        if token == NO_TOKEN:
            self.finish(sequence, "error")
        elif token is None:
            self.finish(sequence, "length")
        else:
            sequence.tokens.append(token)
            sequence.passes += 1
            if token in sequence.stop_tokens or not sequence.room:
                self.finish(sequence, "stop" if token in sequence.stop_tokens else "length")
        return [sequence]

    def _generate(self, sequence: Sequence) -> None:
        def pick(_: Tensor, logits: Tensor) -> Tensor:
            last = Chunk(sequence, len(sequence.tokens) - 1, [sequence.tokens[-1]], 0, 1)
            self._sampler.begin_masks([last])
            ((token,),) = self._sampler.pick([last], logits).wait()
            greenlet.getcurrent().parent.switch(token)
            scores = torch.full_like(logits, -math.inf)
            scores[0, token] = 0
            return scores

        prompt = sequence.tokens.tolist()
        inputs = _inputs(self._model, prompt, self.images[sequence])
        if sequence.sampling.scores_prompt:
            logits = self._model(**inputs).logits[0, -len(prompt) : -1]
            for start in range(0, len(logits), _SCORED_AT_ONCE):
                rows = logits[start : start + _SCORED_AT_ONCE]
                self._sampler.pick([Chunk(sequence, start, prompt[start : start + len(rows)], 0, 0)], rows).wait()
            del logits
        if sequence.room:
            processors = LogitsProcessorList([pick])
            self._model.generate(**inputs, **_NEUTRAL, max_new_tokens=sequence.room, logits_processor=processors)
