"""A Triton launch as a value, so that the same one can be run, compiled ahead or cross-compiled."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple


class Launch(NamedTuple):
    kernel: Any  # a triton.jit or gluon.jit function
    blocks: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        self.kernel.run(*self.args, grid=(self.blocks,), warmup=False, **self.options)

    def compile(self) -> Any:
        return self.kernel.run(*self.args, grid=(self.blocks,), warmup=True, **self.options)


def compile_together(launches: Iterable[Launch]) -> None:
    """Compile in threads: Triton releases the GIL in its passes and in the assembler."""
    import triton

    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        for launch in launches:
            launch.compile()
