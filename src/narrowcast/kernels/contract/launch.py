"""A Triton launch as a value, so that the same one can be run, compiled ahead or cross-compiled."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from narrowcast.targets import Target


class Launch(NamedTuple):
    kernel: Any  # a triton.jit or gluon.jit function
    blocks: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        binary = self._call(warmup=False)
        if (observed := _observed.get()) is not None:
            observed.append((self, binary))

    def compile(self) -> Any:
        return self._call(warmup=True)

    def _call(self, warmup: bool) -> Any:
        # Overflow checks run only in Triton's debug mode, but building them is a fifth of its front end's time.
        return self.kernel.run(*self.args, grid=(self.blocks,), warmup=warmup, sanitize_overflow=False, **self.options)


_observed: ContextVar[list[tuple[Launch, Any]] | None] = ContextVar("observed", default=None)


@contextlib.contextmanager
def observe_launches() -> Iterator[list[tuple[Launch, Any]]]:
    """Collect this thread's launches inside the block, each with its compiled kernel."""
    observed: list[tuple[Launch, Any]] = []
    token = _observed.set(observed)
    try:
        yield observed
    finally:
        _observed.reset(token)


def overlap_options(target: Target) -> dict[str, Any]:
    """Lets a kernel start before the previous one ends. It must then wait for that one before it touches memory."""
    return {"launch_pdl": True} if target.overlaps_launches else {}
