"""The parts of Triton that its documentation does not promise. Importing this imports Triton."""

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import FileCacheManager, triton_key
from triton.runtime.jit import DependenciesFinder, JITFunction, native_specialize_impl

__all__ = ["FileCacheManager", "triton_key"]


class _StandInDriver:
    """Enough of a driver for Triton's JIT, so that binaries get the cache keys a real launch would ask for."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_for_absent_chip(name: str, warp_size: int) -> None:
    """From here on, this process cannot launch."""
    platform, arch = ("cuda", int(name.removeprefix("sm_"))) if name.startswith("sm_") else ("hip", name)
    triton.runtime.driver.set_active(_StandInDriver(GPUTarget(platform, arch, warp_size)))


def start_driver() -> None:
    triton.runtime.driver.active.get_current_target()


def hash_callees_first(function: Any, callers: tuple[Any, ...] = ()) -> None:
    """Give a kernel the same cache key in every process, so that binaries that were built ahead are found.

    Before 3.9, a callee's global constants count in the key only if another kernel has already hashed that callee.
    """
    if function.hash is not None or any(function is caller for caller in callers):
        return
    nonlocals = inspect.getclosurevars(function.fn).nonlocals
    finder = DependenciesFinder(function.__name__, function.__globals__, nonlocals, function.src)
    finder._update_hash = partial(hash_callees_first, callers=(*callers, function))
    finder.visit(function.parse())
    _ = function.cache_key


def specialized_by_field(kernel: JITFunction) -> JITFunction:
    """Let `do_not_specialize` and its twin for alignment name a tuple, or one field as "tuple.field".

    Triton ignores both inside tuples, and would compile anew for each size that is 1 or a multiple of 16.
    """
    if not isinstance(kernel, JITFunction):  # in the interpreter
        return kernel

    lists = kernel.do_not_specialize, kernel.do_not_specialize_on_alignment
    groups = {}  # for each tuple that they name: which fields' values count, and which fields' alignments
    for at, name in enumerate(kernel.arg_names):
        fields = getattr(kernel.fn.__annotations__[name], "_fields", ())
        counted = [[name not in each and f"{name}.{field}" not in each for field in fields] for each in lists]
        if not all(map(all, counted)):
            groups[name] = at, counted

    def create_binder() -> tuple[object, ...]:
        *caches, backend, bind = kernel.create_binder()

        def bind_by_field(*args: object, **kwargs: object) -> tuple[object, ...]:
            given: dict[str, Any] = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
            values, specialization, options = bind(**given | dict.fromkeys(groups))
            for name, (at, counted) in groups.items():
                group = values[name] = given[name]
                pairs = map(native_specialize_impl, repeat(backend), group, repeat(False), *counted)
                kinds, hints = zip(*pairs, strict=True)
                specialization[at] = group._make(kinds), hints
            return values, specialization, options

        return *caches, backend, bind_by_field

    kernel.device_caches.default_factory = create_binder
    return kernel


def typed_arguments(binary: Any, values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each argument of a compiled kernel with the name of its type, in order, and with tuples flattened."""

    def flattened(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                yield from flattened(*pair)
        else:
            yield kind, value

    for name, kind in binary.src.signature.items():
        yield from flattened(kind, values.get(name))
