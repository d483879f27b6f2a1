"""Hold a GPU kernel's values against the reference's, on the device at hand."""

import torch
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.calls import FUSED_OPS, Call, InputGradientCall, LinearCall, Variant
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.samples import sample_call, shrunk
from narrowcast.runtime.runner import run_entry
from narrowcast.runtime.selection import entries_for
from narrowcast.targets import TARGETS, Target

_TOLERANCE = 1e-2  # two roundings of bf16 apart; a misread code or scale is far beyond it


def find_fault(entry: Entry, variant: Variant, device: torch.device, target: Target) -> str | None:
    """Run every tile on a small problem. Returns what was wrong, if anything."""
    small, tiles = shrunk(variant), entry.tiles_for(variant)
    rows = max(tile.m for tile in tiles) + 3 if tiles else entry.min_rows
    expected = sample_call(small, rows, torch.device("cpu"))
    run_entry(entries_for(entry.op, variant.formats, "cpu")[-1], expected, TARGETS["cpu"])
    for tile in tiles or [None]:
        call = sample_call(small, rows, device, entry.layout)
        run_entry(entry, call, target, tile)
        if fault := _difference(call, expected):
            return fault if tile is None else f"tile {tile} {fault}"
    return None


def _difference(call: Call, expected: Call) -> str | None:
    if isinstance(call, LinearCall | InputGradientCall) and isinstance(expected, LinearCall | InputGradientCall):
        return _sums_difference(call.out, expected.out)
    # In a fused op, `exp` and the order of a sum may move a scale's last bits, and a few codes.
    is_fused = call.op in FUSED_OPS
    for actual, wanted in zip(call.results, expected.results, strict=True):
        slack = 2**-7 if is_fused and actual.is_floating_point() else 0
        wrong = int((~torch.isclose(actual.cpu().float(), wanted.float(), rtol=slack, atol=0)).sum())
        if wrong > (actual.numel() // 50 if is_fused else 0):
            return f"has {wrong} of {actual.numel()} values wrong"
    return None


def _sums_difference(out: Tensor | Parts, wanted: Tensor | Parts) -> str | None:
    actual, expected = _values(out), _values(wanted)
    # By rows, so that a fault in a few outputs is not lost among the rest.
    errors = (actual - expected).abs() / expected.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if isinstance(out, Parts):  # a sum near a tie may round to the next code
        wrong = int((~(errors < _TOLERANCE)).sum())
        return f"has {wrong} of {errors.numel()} values wrong" if wrong > errors.numel() // 100 else None
    error = errors.max().item()
    return None if error < _TOLERANCE else f"is off by {error:.2g} of a row's largest value"


def _values(out: Tensor | Parts) -> Tensor:
    return codec.dequantize(out.map(Tensor.cpu), torch.float32) if isinstance(out, Parts) else out.cpu().float()
