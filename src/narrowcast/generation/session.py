"""Forward passes for one batch of texts: the prompt in chunks, then a token at a time, replayed from a graph."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from narrowcast.integrations.transformers.decoding.dynamic_cache import read_from
from narrowcast.integrations.transformers.decoding.plan import Plan
from narrowcast.integrations.transformers.decoding.prompt import Prompt
from narrowcast.runtime.cpu_graph import CpuGraph

_CHUNK_TOKENS = 4096  # of all rows together; enough to fill a GPU
_LEAST_SPARE = 256  # tokens of room beyond a window
_TOKENS_RESERVED = 1024  # of an answer that may be longer; more room is found when it is needed
_CAPACITY_STEP = 256
_MOST_SLACK = 4  # a kept cache this many times too large is given up

# While one thread captures, torch lets no other capture or draw random numbers on the GPU.
capture_lock = threading.Lock()


class Session:
    """Serves one call at a time. Between calls it keeps the cache's memory, and the graph that has its addresses."""

    def __init__(self, plan: Plan, batch: int, keeps_only_windows: bool) -> None:
        self.plan, self.kind = plan, (batch, keeps_only_windows)
        self._chunk = max(_CHUNK_TOKENS // batch, 1)
        with _lasting_tensors():
            self.cache = plan.empty_cache(batch, spare=max(self._chunk, _LEAST_SPARE) if keeps_only_windows else 0)
            self._ids, self._positions = torch.zeros((2, batch, 1), dtype=torch.long, device=plan.device)
        self.side_stream = torch.cuda.Stream(plan.device) if plan.device.type == "cuda" else None
        self._finished: torch.cuda.Event | None = None
        self._graph: tuple[torch.cuda.CUDAGraph | CpuGraph, Tensor] | None = None  # with its logits
        # On a CPU nothing shows when a model reads a tensor's values, so only the layers that we know will do.
        is_safe = plan.device.type == "cuda" or (plan.device.type == "cpu" and plan.has_fused_layers)
        self._can_capture = is_safe and not plan.why_no_graph
        self._has_stepped = False
        self._longest = 0

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    def start(self, prompt: Prompt, most_new_tokens: int) -> Tensor:
        """Returns the logits of the first new token."""
        cache, device = self.cache, self.plan.device
        if self._finished is not None:
            torch.cuda.current_stream(device).wait_event(self._finished)
        logits = None if prompt.prefill is None else prompt.prefill()
        cache.length, self._longest = 0, prompt.length + most_new_tokens
        wanted = self._capacity_for(prompt.length)
        if not min(wanted, self._longest) <= cache.capacity <= _MOST_SLACK * max(wanted, _TOKENS_RESERVED):
            self._resize(wanted)
        cache.begin(prompt.in_cache, prompt.padding)
        with _lasting_tensors():
            read_from(prompt.cache, cache, prompt.order)
            for table in cache.rotary_tables.values():
                table.refill()
            logits = self._read(prompt) if logits is None else logits
        self._positions.copy_(prompt.positions[:, -1:])
        return logits

    def _read(self, prompt: Prompt) -> Tensor:
        cache, device = self.cache, self.plan.device
        size = min(prompt.chunk or self._chunk, self._chunk)
        if self.plan.state_layers:  # not every such layer can go on from a state with several tokens
            size = prompt.chunk or prompt.length
        chunks = (each.to(device).split(size, 1) for each in (prompt.tokens, prompt.positions))
        for tokens, positions in zip(*chunks, strict=True):
            count, mask = tokens.shape[1], {}
            if self.plan.state_layers and prompt.padding is not None:  # which must not enter the states
                is_token = torch.arange(cache.length + count, device=device) >= prompt.padding.to(device)[:, None]
                mask = {"attention_mask": is_token.long()}
            cache.make_room(count)
            logits = self.plan.forward(cache, tokens.contiguous(), positions.contiguous(), **mask)[:, -1]
            cache.length += count
        return logits

    def step(self, ids: Tensor) -> Tensor:
        """Takes a token for each row. The logits are good until the next step. Nothing waits for the GPU."""
        if self.cache.length == self.cache.capacity:
            self._resize(self._capacity_for(self.cache.length))
        self.cache.make_room(1)
        self._ids.copy_(ids)
        # The first step compiles and checks kernels, which a capture does not allow.
        if self._graph is not None:
            graph, logits = self._graph
            graph.replay()
        elif self._has_stepped and self._can_capture:
            with _lasting_tensors():
                logits = self._capture_on_cpu() if self.side_stream is None else self._capture()
        else:
            with _lasting_tensors():
                logits = self._forward()
        self._has_stepped = True
        self.cache.length += 1
        return logits

    def finish(self) -> None:
        """A last step may still be running, and the next call may be on another stream."""
        if self.side_stream is not None:
            self._finished = torch.cuda.current_stream(self.plan.device).record_event()

    def _forward(self) -> Tensor:
        self._positions.add_(1)
        return self.plan.forward(self.cache, self._ids, self._positions)[:, -1]

    def _capture(self) -> Tensor:
        """Not with torch.cuda.graph, which waits for the GPU and empties the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with capture_lock, torch.cuda.stream(self.side_stream):
            graph.capture_begin(capture_error_mode="relaxed")  # other threads go on using the GPU
            try:
                logits = self._forward()
            finally:
                graph.capture_end()
        self._graph = graph, logits
        graph.replay()
        return logits

    def _capture_on_cpu(self) -> Tensor:
        graph = CpuGraph()
        with graph.capturing():
            logits = self._forward()
        self._graph, self._can_capture = (graph, logits) if graph.is_whole else None, graph.is_whole
        return logits

    def _capacity_for(self, length: int) -> int:
        wanted = length + max(length // 4, min(self._longest - length, _TOKENS_RESERVED), 1)
        return wanted + -wanted % _CAPACITY_STEP

    def _resize(self, capacity: int) -> None:
        self._graph, self._has_stepped = None, False
        with _lasting_tensors():
            self.cache.resize(capacity)


@contextlib.contextmanager
def _lasting_tensors() -> Iterator[None]:
    """Outside inference mode, since a later call may be, and could then not write them."""
    with torch.inference_mode(False), torch.no_grad():
        yield
