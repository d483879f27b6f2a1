"""A Triton launch as a value, so that the same one can be run, compiled ahead or cross-compiled."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from narrowcast.targets import Target


class Metadata(Protocol):
    shared: int  # bytes
    num_warps: int
    num_ctas: int
    launch_pdl: bool
    launch_cooperative_grid: bool
    global_scratch_size: int


class Binary(Protocol):
    """What we use of Triton's compiled kernel."""

    asm: Mapping[str, str]
    metadata: Metadata
    function: int  # the driver's handle, once it has been launched


class Kernel(Protocol):
    """A triton.jit or gluon.jit function."""

    arg_names: list[str]

    def run(self, *args: object, grid: tuple[int], warmup: bool, **options: object) -> Binary: ...


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    args: tuple[object, ...]
    options: Mapping[str, object]
    # The least shared memory to ask for, given whether the launch follows itself. Only a replay can honour it.
    least_shared_bytes: Callable[[bool], int] | None = None

    def run(self) -> Binary:
        return self._call(warmup=False)

    def compile(self) -> Binary:
        return self._call(warmup=True)

    def _call(self, warmup: bool) -> Binary:
        if getattr(self.kernel, "hash", "") is None:  # its first use, outside the interpreter
            from narrowcast.compat.triton_internals import hash_callees_first

            hash_callees_first(self.kernel)
        # Overflow checks run only in Triton's debug mode, but building them is a fifth of its front end's time.
        # Fused multiply-adds are its default only up to 3.9.
        options = {"sanitize_overflow": False, "enable_fp_fusion": True, **self.options}
        return self.kernel.run(*self.args, grid=(self.blocks,), warmup=warmup, **options)


def overlap_options(target: Target) -> dict[str, object]:
    """Lets a kernel start before the previous one ends. It must then wait for that one before it touches memory."""
    return {"launch_pdl": True} if target.overlaps_launches else {}
