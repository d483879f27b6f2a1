"""Everything that the package remembers between calls is registered here, so that one call forgets it all."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar


class Clearable(Protocol):
    def clear(self) -> None: ...


StoreT = TypeVar("StoreT", bound=Clearable)
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_MOST_RESULTS = 4096
_clears: list[Callable[[], None]] = []


def store(container: StoreT) -> StoreT:
    _clears.append(container.clear)
    return container


def remembered(function: FunctionT) -> FunctionT:
    """A bounded cache of a function's results."""
    cached = functools.lru_cache(_MOST_RESULTS)(function)
    _clears.append(cached.cache_clear)
    return cached  # type: ignore[return-value]


def reset() -> None:
    """The next call looks at its chip, chooses its kernel and checks it, as in a new process."""
    for clear in _clears:
        clear()
