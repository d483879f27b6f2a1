"""A forward pass that stops at each layer to be quantized, so that all samples can meet there.

Each pass is a greenlet, which keeps its place without a thread. So any model's own forward runs once from end to end,
and nothing needs to be known of its blocks, or of how they are wired.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import greenlet
import torch
from torch import Tensor


class Call(NamedTuple):
    """A pass waits for this layer's output."""

    layer: str
    args: tuple[Any, ...]  # the first is the layer's input


class Run:
    def __init__(self, forward: Callable[[], None]) -> None:
        self.call: Call | None = None  # None once the pass has ended
        self._greenlet = greenlet.greenlet(forward)

    def resume(self, *output: Tensor) -> None:
        """Start the pass, or give the waiting layer its output. It goes on to the next."""
        self.call = None
        with _own_modes():
            self.call = self._greenlet.switch(*output)

    def abandon(self) -> None:
        if self._greenlet:
            with _own_modes():
                self._greenlet.throw()  # a model's `except Exception` does not catch that


def pause(call: Call) -> Tensor:
    """Within a pass: wait for a layer's output."""
    walk = greenlet.getcurrent().parent
    assert walk is not None
    with _own_modes():
        output: Tensor = walk.switch(call)
    return output


@contextlib.contextmanager
def _own_modes() -> Iterator[None]:
    """torch keeps these for the thread, and a model may change them around a layer."""
    has_gradients = torch.is_grad_enabled()
    casts = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    try:
        yield
    finally:
        torch.set_grad_enabled(has_gradients)
        for kind, is_enabled, dtype in casts:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
