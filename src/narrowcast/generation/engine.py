"""What an optimized model keeps from one call of `generate` to the next."""

import threading
import warnings
from typing import Any

import torch

from narrowcast.generation.loop import decode
from narrowcast.generation.session import Session
from narrowcast.generation.snapshot import Snapshot
from narrowcast.integrations.transformers.decoding import OrdinaryPath
from narrowcast.integrations.transformers.decoding.dynamic_cache import keeps_only_windows
from narrowcast.integrations.transformers.decoding.plan import Plan, make_plan
from narrowcast.integrations.transformers.decoding.request import Request, read_request


class Engine:
    """Each call has a session to itself, so calls may come from several threads, or from inside one another."""

    def __init__(self, kv_format: str | None) -> None:
        self._kv_format = kv_format
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self.forget()

    def forget(self) -> None:
        with self._lock:
            self._snapshot: Snapshot | None = None
            self._plan: Plan | str = ""  # or why there is none
            self._idle: Session | None = None

    def generate(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """None if the call must take the ordinary path."""
        try:
            request = read_request(model, *args, **kwargs)
            session = self._session(model, request)
        except OrdinaryPath as reason:
            self.warn_of_ordinary_path(model, str(reason))
            return None
        try:
            return decode(request, session)
        finally:
            session.finish()
            with self._lock:
                if session.has_graph and session.plan is self._plan:  # otherwise nothing is gained by its memory
                    self._idle = session

    def plan(self, model: Any) -> Plan:
        """Made again whenever the model has changed. Raises OrdinaryPath if there is none."""
        with self._lock:
            if self._snapshot is None or not self._snapshot.matches(model):
                self.forget()
                try:
                    with torch.inference_mode(False), torch.no_grad():
                        self._plan = make_plan(model, self._kv_format)
                    vars(self._plan.shadow)["_engine"] = None  # a cycle would keep a deleted model's memory
                except OrdinaryPath as reason:
                    self._plan = str(reason)
                self._snapshot = Snapshot(model)
            if isinstance(self._plan, str):
                raise OrdinaryPath(self._plan)
            return self._plan

    def _session(self, model: Any, request: Request) -> Session:
        if torch.is_autocast_enabled(model.device.type):
            raise OrdinaryPath("autocast is on")
        plan, batch = self.plan(model), len(request.ids)
        plan.check(request)
        if plan.why_no_graph and plan.device.type == "cuda":
            self._say(f"{type(model).__name__} generates without CUDA graphs, and so more slowly: {plan.why_no_graph}")
        wants_all = request.is_cache_kept and not keeps_only_windows(request.prompt.cache, plan.layers)
        has_windows = any(layer.window for layer in plan.layers.values())
        kind = (batch, has_windows and not wants_all and not plan.state_layers)
        with self._lock:
            idle, self._idle = self._idle, None
        return idle if idle is not None and idle.plan is plan and idle.kind == kind else Session(plan, *kind)

    def warn_of_ordinary_path(self, model: Any, reason: str) -> None:
        cache = ", with an unquantized cache" if self._kv_format else ""
        self._say(f"{type(model).__name__} generates on transformers' ordinary path{cache}: {reason}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)
