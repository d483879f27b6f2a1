"""What an optimized model keeps from one call of `generate` to the next."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from narrowcast.engine.assistant import Assistant
from narrowcast.engine.drafts import LONGEST_DRAFT, Drafter
from narrowcast.engine.heads import Head
from narrowcast.engine.lookup import Lookup
from narrowcast.engine.loop import Engine
from narrowcast.engine.sampler import Sampler
from narrowcast.errors import ArgumentError
from narrowcast.integrations.transformers.generation import OrdinaryPath, client, heads
from narrowcast.integrations.transformers.generation.attention import CausalLM
from narrowcast.integrations.transformers.generation.optimize import Optimized, fast_path_of
from narrowcast.integrations.transformers.generation.plan import BEFORE_THE_HEAD, Plan, make_plan
from narrowcast.integrations.transformers.generation.request import Generated, read_request
from narrowcast.integrations.transformers.generation.snapshot import Snapshot

_ORDINARY_DRAFTS = ("assistant_early_exit", "assistant_ensemble_weight")
_HEAD_COST = 0.15  # of a step: one layer, and the logits


class FastPath:
    """Each call has an engine to itself, so calls may come from several threads, or from inside one another."""

    def __init__(self, kv_format: str | None = None, speculates: bool = False) -> None:
        self._kv_format, self._speculates = kv_format, speculates
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._snapshot: Snapshot | None = None
        self._plan: Plan | str = ""  # or why there is none
        self.idle: Engine | None = None  # with its graphs, and the cache whose addresses they hold
        self.tokens_a_pass: float | None = None  # that a row got in the last call, if it took this path
        self._finished: torch.cuda.Event | None = None
        self._of_head: tuple[FastPath, Plan] | None = None
        self._of_assistants = weakref.WeakKeyDictionary[nn.Module, FastPath]()

    def generate(self, model: CausalLM, *args: Any, **kwargs: Any) -> Generated | None:
        """None if the call must take the ordinary path."""
        with contextlib.ExitStack() as stack:
            try:
                request = read_request(model, *args, **kwargs)
                plan = self.plan(model, request.config, request.assistant)
                request.prompt.check(plan, request.most_new_tokens)
                drafter = stack.enter_context(self.drafter(model, plan, request.config, request.assistant))
            except OrdinaryPath as reason:
                self.warn_of_ordinary_path(model, str(reason))
                self.tokens_a_pass = None
                return None
            engine = stack.enter_context(self._engine(plan))
            engine.drafter = drafter
            sequences = request.prompt.sequences(plan, request.most_new_tokens)
            result = client.generate(request, plan, engine, sequences)
        self.tokens_a_pass = sum(len(each.answer) for each in sequences) / sum(each.passes for each in sequences)
        return result

    def plan(
        self, model: CausalLM, config: GenerationConfig | None = None, assistant: PreTrainedModel | None = None
    ) -> Plan:
        """Made again whenever the model has changed, or a drafter reads other layers. Raises OrdinaryPath for none."""
        taps: tuple[int, ...] = (BEFORE_THE_HEAD,) if getattr(config, "use_mtp", None) else ()
        if assistant is not None and getattr(config, "speculation_type", None) == "dflash" and not taps:
            taps = heads.dflash_taps(model, assistant)
        if torch.is_autocast_enabled(model.device.type):
            raise OrdinaryPath("autocast is on")
        with self._lock:
            lacks_taps = taps and isinstance(self._plan, Plan) and self._plan.taps != taps
            if lacks_taps or self._snapshot is None or not self._snapshot.matches(model):
                self._snapshot, self._plan, self.idle, self._of_head = None, "", None, None
                try:
                    with torch.inference_mode(False), torch.no_grad():
                        self._plan = make_plan(model, self._kv_format, isinstance(model, Optimized), taps)
                except OrdinaryPath as reason:
                    self._plan = str(reason)
                self._snapshot = Snapshot(model)
            plan = self._plan
        if isinstance(plan, str):
            raise OrdinaryPath(plan)
        if plan.why_no_graph and model.device.type == "cuda":
            self._say(f"{type(model).__name__} generates without CUDA graphs, and so more slowly: {plan.why_no_graph}")
        return plan

    @contextlib.contextmanager
    def drafter(
        self, model: CausalLM, plan: Plan, config: GenerationConfig, assistant: PreTrainedModel | None
    ) -> Iterator[Drafter | None]:
        """The one that transformers' arguments name, or else the text itself."""
        for name in _ORDINARY_DRAFTS:
            if getattr(config, name, None):
                raise OrdinaryPath(f"the call has `{name}`")
        if config.prompt_lookup_num_tokens is not None:
            if config.prompt_lookup_num_tokens <= 0:
                raise ArgumentError(f"prompt_lookup_num_tokens must be positive, not {config.prompt_lookup_num_tokens}")
            yield Lookup(config.prompt_lookup_num_tokens)
        elif getattr(config, "use_mtp", None):
            own, its_plan = self._path_of_head(model)
            with own._engine(its_plan) as engine:
                yield Head(engine, _HEAD_COST)
        elif assistant is not None and getattr(config, "speculation_type", None) == "dflash":
            yield heads.DFlash(model, assistant)
        elif assistant is None:
            yield Lookup() if self._speculates and not plan.model.mixes_tokens else None
        else:
            own = self._path_of(assistant := _unwrapped(assistant))
            try:
                its_plan = own.plan(assistant)
            except OrdinaryPath as reason:
                raise OrdinaryPath(f"of its assistant, {reason}") from None
            most = assistant.generation_config.num_assistant_tokens or LONGEST_DRAFT
            with own._engine(its_plan) as engine:
                yield Assistant(engine, _bytes_of(assistant) / _bytes_of(model), int(most))

    def _path_of_head(self, model: CausalLM) -> tuple["FastPath", Plan]:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._of_head is None:
                own = FastPath()
                own._plan = heads.plan_of_head(model)
                self._of_head = own, own._plan
            return self._of_head

    def _path_of(self, assistant: nn.Module) -> "FastPath":
        """One that has not been optimized is left as it is."""
        if isinstance(assistant, Optimized):
            return fast_path_of(assistant)
        return self._of_assistants.setdefault(assistant, FastPath())

    @contextlib.contextmanager
    def _engine(self, plan: Plan) -> Iterator[Engine]:
        """One that a call leaves by an exception is not used again."""
        device = plan.model.device
        with self._lock:
            idle, finished, self.idle = self.idle, self._finished, None
        if idle is None or idle.model is not plan.model:
            idle = Engine(plan.model)
        elif finished is not None:  # a last step may still be running, on another stream
            torch.cuda.current_stream(device).wait_event(finished)
        yield idle
        idle.picker, idle.drafter, idle.watcher = Sampler(), None, None
        with self._lock:
            if plan is self._plan and plan.model.can_capture:  # otherwise nothing is gained by its memory
                self.idle = idle
                self._finished = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def warn_of_ordinary_path(self, model: nn.Module, reason: str) -> None:
        cache = ", with an unquantized cache" if self._kv_format else ""
        self._say(f"{type(model).__name__} generates on transformers' ordinary path{cache}: {reason}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)


def _unwrapped(model: nn.Module) -> Any:
    """PEFT and torch.compile wrap a model."""
    return next((each for each in model.modules() if isinstance(each, GenerationMixin)), model)


def _bytes_of(model: nn.Module) -> float:
    return sum(weight.numel() * weight.element_size() for weight in model.parameters())
