import gc
import logging
import sys
from typing import NamedTuple

import pytest
import torch
from helpers import needs_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Workers share the card, and a few tests take many gigabytes."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    # Those caches key on op names, so they would hide a change to our fake implementations.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def fresh_stores():
    """For a test that changes the table, a chip or what has run: nothing is remembered into it or out of it."""
    from narrowcast import stores

    stores.reset()
    yield
    stores.reset()


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process."""
    from narrowcast.cli import main

    logger = logging.getLogger("narrowcast")
    for setting in ("handlers", "propagate"):
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["narrowcast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run
