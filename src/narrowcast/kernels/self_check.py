"""Hold a GPU kernel's values against the reference's, on the device at hand."""

import torch
from torch import Tensor

from narrowcast.kernels.calls import FUSED_OPS, Variant
from narrowcast.kernels.entry import Entry
from narrowcast.kernels.runner import run_entry
from narrowcast.kernels.samples import sample_call, shrunk
from narrowcast.kernels.selection import entries_for
from narrowcast.targets import TARGETS, Target

_TOLERANCE = 1e-2  # two roundings of bf16 apart; a misread code or scale is far beyond it


def find_fault(entry: Entry, variant: Variant, device: torch.device, target: Target) -> str | None:
    """Run every tile on a small problem. Returns what was wrong, if anything."""
    small, tiles = shrunk(variant), entry.tiles_for(variant.role)
    rows = max(tile.m for tile in tiles) + 3
    expected = sample_call(small, rows, torch.device("cpu"))
    run_entry(entries_for(entry.op, variant.formats, "cpu")[-1], expected, TARGETS["cpu"])
    for tile in tiles:
        call = sample_call(small, rows, device, entry.layout)
        run_entry(entry, call, target, tile)
        for actual, wanted in zip(call.results, expected.results, strict=True):
            if fault := _difference(actual.cpu(), wanted, variant.op):
                return f"tile {tile} {fault}"
    return None


def _difference(actual: Tensor, expected: Tensor, op: str) -> str | None:
    if op != "linear":
        # In a fused op, `exp` and the order of a sum may move a scale's last bits, and a few codes.
        slack = 2**-7 if op in FUSED_OPS and actual.is_floating_point() else 0
        allowed = actual.numel() // 50 if op in FUSED_OPS else 0
        wrong = int((~torch.isclose(actual.float(), expected.float(), rtol=slack, atol=0)).sum())
        return f"has {wrong} of {actual.numel()} values wrong" if wrong > allowed else None
    # By rows, so that a fault in a few outputs is not lost among the rest.
    error = ((actual.float() - expected.float()).abs().amax(1) / expected.float().abs().amax(1)).max().item()
    return None if error < _TOLERANCE else f"is off by {error:.2g} of a row's largest value"
