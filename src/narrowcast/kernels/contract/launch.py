"""A Triton launch as a value, so that the same one can be run, compiled ahead or cross-compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

from narrowcast.targets import Target


class Launch(NamedTuple):
    kernel: Any  # a triton.jit or gluon.jit function
    blocks: int
    args: tuple[Any, ...]
    options: dict[str, Any]
    # The least shared memory to ask for, given whether the launch follows itself. Only a replay can honour it.
    least_shared_bytes: Callable[[bool], int] | None = None

    def run(self) -> Any:
        """Like `compile`, it returns Triton's compiled kernel."""
        return self._call(warmup=False)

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
