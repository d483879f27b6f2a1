"""A Triton launch as a value, so that the same one can be run, compiled ahead or cross-compiled."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from narrowcast.kernels.contract.observation import Launcher, note_step
from narrowcast.targets import Target


class Launch(NamedTuple):
    kernel: Any  # a triton.jit or gluon.jit function
    blocks: int
    args: tuple[Any, ...]
    options: dict[str, Any]
    spreading_bytes: int = 0
    # The least shared memory to ask for, given whether the launch follows itself. Only a replay can honour it.
    least_shared_bytes: Callable[[bool], int] | None = None

    def run(self) -> None:
        binary = self._call(warmup=False)

        def step(index_of: dict[int, int]) -> Launcher | None:
            return importlib.import_module("narrowcast.kernels.triton_backend.direct").launcher(self, binary, index_of)  # type: ignore[no-any-return]

        note_step(step)

    def compile(self) -> Any:
        return self._call(warmup=True)

    def _call(self, warmup: bool) -> Any:
        if getattr(self.kernel, "hash", "") is None:  # its first use, outside the interpreter
            from narrowcast.compat.triton_internals import hash_callees_first

            hash_callees_first(self.kernel)
        # Overflow checks run only in Triton's debug mode, but building them is a fifth of its front end's time.
        # Fused multiply-adds are its default only up to 3.9.
        options = {"sanitize_overflow": False, "enable_fp_fusion": True} | self.options
        return self.kernel.run(*self.args, grid=(self.blocks,), warmup=warmup, **options)


def overlap_options(target: Target) -> dict[str, Any]:
    """Lets a kernel start before the previous one ends. It must then wait for that one before it touches memory."""
    return {"launch_pdl": True} if target.overlaps_launches else {}
