"""Run a call on each instruction set that this machine has."""

import pytest
import torch

from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import usable_entries
from narrowcast.targets import target_of

CPU = target_of(torch.device("cpu"))


def sets_for(op, *formats):
    return [entry.name for entry in usable_entries(op, formats, CPU)[:-1]]


LINEAR_SETS, PLAIN_SETS = sets_for("linear", "bf16", "nvfp4"), sets_for("linear", "fp32", "nvfp4")
needs_cpu_kernels = pytest.mark.skipif(not PLAIN_SETS, reason="this processor runs the reference")


def run_on(name, call, tile=None):
    """ "reference" is a name too."""
    entry = next(each for each in usable_entries(call.variant.op, call.variant.formats, CPU) if each.name == name)
    run_entry(entry, call, CPU, tile)
    return call
