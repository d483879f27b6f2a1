"""What kernels did during one call, so that it can be repeated without the Python that chose them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from narrowcast.kernels.contract.calls import Variant
from narrowcast.kernels.contract.entry import Entry

# Repeats one kernel, given a list of addresses and a GPU stream. One thread uses it.
Launcher = Callable[[Sequence[int], int], None]
# Makes a Launcher, given each address of the observed call with its place in that list. None if one is not there.
Step = Callable[[dict[int, int]], Launcher | None]


@dataclass(slots=True)
class Observation:
    entries: list[Entry] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)  # of the call that each entry served
    steps: list[Step] = field(default_factory=list)


observation: ContextVar[Observation | None] = ContextVar("observation", default=None)


@contextlib.contextmanager
def observing() -> Iterator[Observation]:
    token = observation.set(seen := Observation())
    try:
        yield seen
    finally:
        observation.reset(token)


_listener: ContextVar[Callable[[Step], None] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def noting_steps(listener: Callable[[Step], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note_step(step: Step) -> None:
    """A back end says this of every kernel that it runs; or of none, and its calls are never replayed."""
    if (seen := observation.get()) is not None:
        seen.steps.append(step)
    if (listener := _listener.get()) is not None:
        listener(step)
