"""Run a call on each instruction set that this machine has, and on NEON under an emulator.

The emulator takes a sample of the formats, or all of them with EMULATE_ALL=1.
"""

import contextlib
import importlib
import os
from unittest import mock

import pytest
import torch

from narrowcast.kernels.cpu import launch
from narrowcast.runtime.selection import entries_for, usable_entries
from narrowcast.targets import TARGETS, target_of

CPU = target_of(torch.device("cpu"))
_EMULATED_FORMATS = ("nvfp4", "mxfp8")


def sets_for(x, format):
    names = [entry.name for entry in usable_entries("linear", (x, format), CPU)[:-1]]
    is_emulated = "neon" not in names and (format in _EMULATED_FORMATS or os.environ.get("EMULATE_ALL") == "1")
    return names + ["neon"] * is_emulated


def with_sets(formats, x="bf16"):
    """Only bf16 x reaches the sets that multiply in bf16."""
    return pytest.mark.parametrize(("format", "name"), [(f, name) for f in formats for name in sets_for(x, f)])


LINEAR_SETS, PLAIN_SETS = sets_for("bf16", "nvfp4"), sets_for("fp32", "nvfp4")


def run_on(name, call):
    """The name of a set, or "reference"."""
    target = TARGETS.get(name, CPU)
    entry = next(each for each in entries_for(call.variant.op, call.variant.formats, target) if each.name == name)
    with _emulating() if name == "neon" and not entry.serves(CPU) else contextlib.nullcontext():
        entry.backend.run(entry, call, target, None)
    return call


def _emulating():
    pytest.importorskip("unicorn")
    emulator = importlib.import_module("arm_emulator").emulator()
    return mock.patch.multiple(launch, address_of=emulator.address_of, _parallel_for=emulator.parallel_for)
