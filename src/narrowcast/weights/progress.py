"""A progress bar on stderr, for work that takes long."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm

Progress = Callable[[int, int], None]
_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar(label: str, instead: Progress | None = None, is_quiet: bool = False) -> Iterator[Progress]:
    """Yields a function of the steps done and their total: `instead`, if there is one."""
    if instead is not None:
        yield instead
        return
    with tqdm(desc=label, delay=_QUIET_SECONDS, disable=is_quiet) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
