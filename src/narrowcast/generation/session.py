"""Forward passes for one batch of texts: the prompt in chunks, then a token at a time, replayed from a graph."""

import threading

import torch
from torch import Tensor

from narrowcast.integrations.transformers.decoding.dynamic_cache import read_from
from narrowcast.integrations.transformers.decoding.kv_cache import KVCache
from narrowcast.integrations.transformers.decoding.plan import Plan
from narrowcast.integrations.transformers.decoding.request import Prompt
from narrowcast.runtime.cpu_graph import CpuGraph

_CHUNK_TOKENS = 4096  # of all rows together; enough to fill a GPU
_TOKENS_RESERVED = 1024  # of an answer that may be longer; more room is found when it is needed
_CAPACITY_STEP = 256
_MOST_SLACK = 4  # a kept cache this many times too large is given up

# While one thread captures, torch lets no other capture or draw random numbers on the GPU.
capture_lock = threading.Lock()


class Session:
    """Serves one call at a time. Between calls it keeps the cache's memory, and the graph that has its addresses."""

    def __init__(self, plan: Plan, batch: int) -> None:
        self.plan = plan
        with torch.inference_mode(False):  # a later call may be outside it, and could then not write them
            self.cache = KVCache(plan.heads, batch, plan.device)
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
        cache.length, self._longest = 0, prompt.length + most_new_tokens
        wanted = self._capacity_for(prompt.length)
        if not min(wanted, self._longest) <= cache.capacity <= _MOST_SLACK * max(wanted, _TOKENS_RESERVED):
            self._resize(wanted)
        if prompt.padding is None:
            cache.starts.zero_()
        else:
            cache.starts.copy_(prompt.padding)
        read_from(prompt.cache, cache, prompt.cached)
        tokens, positions = prompt.tokens.to(device), prompt.positions.to(device)
        size = prompt.chunk or max(_CHUNK_TOKENS // cache.batch, 1)
        for chunk, places in zip(tokens.split(size, 1), positions.split(size, 1), strict=True):
            cache.lengths.add_(chunk.shape[1])
            logits = self.plan.forward(cache, chunk.contiguous(), places.contiguous())[:, -1]
            cache.length += chunk.shape[1]
        self._positions.copy_(positions[:, -1:])
        return logits

    def step(self, ids: Tensor) -> Tensor:
        """Takes a token for each row. The logits are good until the next step. Nothing waits for the GPU."""
        if self.cache.length == self.cache.capacity:
            self._resize(self._capacity_for(self.cache.length))
        self._ids.copy_(ids)
        # The first step compiles and checks kernels, which a capture does not allow.
        if self._graph is not None:
            graph, logits = self._graph
            graph.replay()
        elif self._has_stepped and self._can_capture:
            with torch.inference_mode(False), torch.no_grad():
                logits = self._capture_on_cpu() if self.side_stream is None else self._capture()
        else:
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
        self.cache.lengths.add_(1)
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
        with torch.inference_mode(False):
            self.cache.resize(capacity)
