"""Run some code once, then repeat its work on the same memory without its Python, on a GPU or a CPU."""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from narrowcast.runtime.cpu_graph import replay_of
from narrowcast.runtime.trace import tracing

ResultT = TypeVar("ResultT")

# While one thread captures, torch lets no other capture or draw random numbers on the GPU.
capture_lock = threading.Lock()


class Graphs:
    """Graphs that share their memory. They never run at the same time, and one's results last until any runs again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A pool's handle dies with its last graph, so the next capture asks one that lives.
        self._living: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, function: Callable[[], ResultT]) -> tuple[ResultT, Callable[[], None] | None]:
        """Do the function's work once. Returns its result, and a replay that refills those tensors, or None.

        The function must not read a tensor's values in Python. On a GPU that raises. On a CPU it gives no replay,
        except that `tolist` and `numpy` go unseen.

        On a GPU, first call it on this thread without a graph: a capture cannot compile or check kernels.
        """
        if self.device.type == "cuda":
            return self._capture_on_gpu(function)
        if self.device.type != "cpu":
            return function(), None
        with tracing() as trace:
            result = function()
        return result, replay_of(trace)

    def _capture_on_gpu(self, function: Callable[[], ResultT]) -> tuple[ResultT, Callable[[], None]]:
        """Not with torch.cuda.graph, which waits for the GPU and empties the allocator's cache."""
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._living), None)
        with capture_lock, torch.cuda.stream(self._side_stream):
            # Relaxed, so that other threads go on using the GPU.
            graph.capture_begin(pool=None if sibling is None else sibling.pool(), capture_error_mode="relaxed")
            try:
                result = function()
            finally:
                graph.capture_end()
        self._living.add(graph)
        graph.replay()
        return result, graph.replay
