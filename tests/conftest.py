import gc
import logging
import sys
from typing import NamedTuple

import pytest
import torch
from helpers import INTERPRETED, needs_gpu


def pytest_configure():
    if not INTERPRETED:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # The interpreter gives a comparison its operands' type. Broadcasting then makes integers, and 3.9 refuses such
    # a mask.
    def splat(builder, type, value, original=InterpreterBuilder.create_splat):
        return original(builder, type, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    InterpreterBuilder.create_splat = splat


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


@pytest.fixture
def drafts_are_free(monkeypatch):
    """So that an engine checks every draft that it can get, whatever the clock says."""
    from narrowcast.engine import drafts

    monkeypatch.setattr(drafts, "_TIMES_NEEDED", 0)
    monkeypatch.setattr(drafts.Pace, "_ratios_of", lambda *_: [1.0])
    monkeypatch.setattr(drafts, "_LEAST_GAIN", 1.0)
