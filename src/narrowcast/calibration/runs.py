"""A forward pass that stops at each layer to be quantized, so that all samples can meet there.

Each pass has a thread, but only as a way to keep its place: one of them runs at a time. So any model's own forward
runs once from end to end, and nothing needs to be known of its blocks, or of how they are wired.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """A pass waits for this layer's output."""

    layer: str
    args: tuple[Any, ...]  # the first is the layer's input


class _Abandoned(BaseException):
    """Unwinds a pass. A model's `except Exception` does not catch it."""


class Run(threading.Thread):
    def __init__(self, forward: Callable[[], object], device: torch.device) -> None:
        super().__init__(daemon=True)
        self.call: Call | None = None  # None once the pass has ended
        self._forward = forward
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._calls: queue.SimpleQueue[Call | BaseException | None] = queue.SimpleQueue()
        self._outputs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def begin(self) -> None:
        self.start()
        self._wait()

    def resume(self, output: Any) -> None:
        """Give the waiting layer its output, and let the pass go on to the next."""
        self.call = None
        self._outputs.put(output)
        self._wait()

    def abandon(self) -> None:
        if self.is_alive():
            self._outputs.put(_Abandoned)
            self.join()

    def _wait(self) -> None:
        call = self._calls.get()
        if isinstance(call, BaseException):
            raise call
        self.call = call

    def run(self) -> None:
        try:
            with torch.no_grad(), torch.cuda.stream(self._stream):  # both settings belong to a thread
                self._forward()
            self._calls.put(None)
        except BaseException as error:
            self._calls.put(error)


def pause(call: Call) -> Any:
    """In a pass's own thread: wait for a layer's output."""
    run = threading.current_thread()
    assert isinstance(run, Run)
    run._calls.put(call)
    output = run._outputs.get()
    if output is _Abandoned:
        raise _Abandoned
    return output
