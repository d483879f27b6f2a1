"""How a back end tells a trace (runtime/trace.py) what it ran, so that it can be repeated without its Python."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

# Repeats one kernel, given a list of addresses and a GPU stream. One thread uses it.
Launcher = Callable[[Sequence[int], int], None]
# Makes a Launcher, given each address of the traced call with its place in that list. None if one is not there.
Step = Callable[[dict[int, int]], Launcher | None]

_listener: ContextVar[Callable[[Step], None] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def noting_steps(listener: Callable[[Step], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note_step(step: Step) -> None:
    """A back end says this of every kernel that it runs past torch; or of none, and its calls are never replayed."""
    if (listener := _listener.get()) is not None:
        listener(step)
