"""Faults that the interpreter must find. Each function takes over Triton's driver."""

from unittest import mock

import torch
import triton
import triton.language as tl

from amd_interpreter import backend
from amd_interpreter.program import Program
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.triton_backend.cross import compile_for
from narrowcast.runtime.selection import entries_for


@triton.jit
def _row_sums(x, sums, IN_FOUR_DIMENSIONS: tl.constexpr):
    """Of [16, 128]. In four dimensions it loads as our casts once did, counting on an order that Triton 3.7 changed."""
    rows = tl.arange(0, 16)
    if IN_FOUR_DIMENSIONS:
        starts = 8 * tl.arange(0, 16)[:, None, None, None] + 4 * tl.arange(0, 2)[None, None, :, None]
        cols = starts + tl.arange(0, 4)[None, None, None, :]
        values = tl.load(x + 128 * rows[None, :, None, None] + cols).permute(1, 0, 2, 3).reshape(16, 128)
    else:
        values = tl.load(x + 128 * rows[:, None] + tl.arange(0, 128)[None, :])
    tl.store(sums + rows, tl.sum(values, 1))


def row_sums(chip):
    """For each way to load: whether the sums are right, and what the proof reads from the kernel."""
    target, results = backend.take_over_triton(chip), []
    x = torch.randint(100, (16, 128), generator=torch.Generator().manual_seed(0)).float()
    for in_four_dimensions in (False, True):
        sums = torch.empty(16)
        launch = Launch(_row_sums, 1, (x, sums, in_four_dimensions), {"num_warps": 4})
        backend.interpret(launch)
        results.append((torch.equal(sums, x.sum(1)), compile_for(target, [launch], None)))
    return results


def row_sums_past_the_end():
    backend.take_over_triton("gfx942")
    backend.interpret(Launch(_row_sums, 1, (torch.zeros(16 * 128 - 1), torch.empty(16), False), {"num_warps": 4}))


def mixed_fnuz():
    """The fault with each order of the instruction's types. Triton 3.6 swaps the operands but not their types."""
    target = backend.take_over_triton("gfx942")
    variant = LinearVariant("linear", ("fp8_e5m2fnuz:tensor", "fp8_e4m3fnuz:tensor"), k=128, n=64)
    entry = next(each for each in entries_for("linear", variant.formats, target) if each.name == "fp8_dot")
    faults = {}
    for old, new in [("_fp8_bf8", "_bf8_fp8"), ("_bf8_fp8", "_fp8_bf8")]:
        with mock.patch.object(backend, "program_of", lambda text, chip: Program(text.replace(old, new), chip)):  # noqa: B023
            faults[new] = backend.fault_of(entry, variant, target, entry.tiles[0])
    return faults
