"""Time every tile of the kernel that serves a matmul, beside the kernel's own choice."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.bench.timing import copies_for, time_side_by_side
from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.layouts import to_canonical
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.entry import Entry, Tile
from narrowcast.kernels.contract.specs.linear import SPEC, LinearCall, LinearVariant
from narrowcast.ops.compute import choose
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize
from narrowcast.runtime import tuned
from narrowcast.runtime.runner import compile_entry, run_entry
from narrowcast.runtime.selection import first_fitting, serving_entries
from narrowcast.runtime.trace import tracing
from narrowcast.targets import target_of
from narrowcast.tensor import stored_parts

_LEAST_GAIN = 1.03  # less is within the noise of a timing
_OWN_CHOICE = "own choice"


class Trial(NamedTuple):
    variant: LinearVariant
    rows: int
    entry: Entry
    tile: Tile | None = None  # None: the kernel's own choice stays
    own_microseconds: float = 0.0  # 0: the kernel has no tiles to choose from
    microseconds: float = 0.0
    faults: tuple[str, ...] = ()  # of tiles whose values were wrong

    @property
    def key(self) -> tuple[Entry, str]:
        return self.entry, tuned.key_of(self.entry, self.variant, self.rows)


def variants_called_by(model: nn.Module, device: torch.device) -> list[LinearVariant]:
    """From a pass over a few tokens, so that joined layers and epilogues are seen as they run."""
    with torch.no_grad(), tracing(torch_ops=False) as trace:
        model(torch.zeros(1, 4, dtype=torch.long, device=device))
    variants = dict.fromkeys(kernel.call.variant for kernel in trace.kernels)
    return [each for each in variants if isinstance(each, LinearVariant) and each.op in SPEC.ops]


def products(
    variants: Iterable[LinearVariant], row_counts: Sequence[int], compute: str | None, device: torch.device
) -> dict[LinearVariant, list[int]]:
    """What is multiplied for which numbers of rows. INT8 is left out: its kernels have one tile each."""
    target, found = target_of(device), defaultdict[LinearVariant, list[int]](list)
    for exact, rows in itertools.product(variants, row_counts):
        entries = serving_entries(exact.op, exact.formats, target)
        layout = next(entry.layout for entry in entries if not entry.min_rows)  # as `prepare` orders a weight
        product = (compute and choose(compute, exact, rows, target, layout).product) or exact
        if product.op in SPEC.ops and rows not in found[product]:
            found[product].append(rows)
    return found


def trials(variant: LinearVariant, row_counts: Iterable[int], device: torch.device) -> Iterator[Trial]:
    generator, target = torch.Generator(device).manual_seed(0), target_of(device)
    (x_format, w_format), dtype = variant.formats, variant.out_dtype or torch.bfloat16
    x_dtype, activations = PLAIN_DTYPES.get(x_format, dtype), x_format if x_format in FORMATS else None

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=x_dtype)

    values = random(*filter(None, (variant.experts, variant.n, variant.k))).mul_(variant.k**-0.5)
    weight = stored_parts(prepare(quantize(values, w_format), activations))
    del values
    copies = [weight.map(Tensor.clone) for _ in range(copies_for(weight.nbytes))]
    entries = serving_entries(variant.op, variant.formats, target, weight.layout)
    for rows in row_counts:
        x = random(rows, variant.k)
        out = x.new_empty((rows, variant.n // 2 if variant.epilogue == "silu_mul" else variant.n), dtype=dtype)
        call = LinearCall(stored_parts(quantize(x, activations)) if activations else x, weight, None, out)
        call.epilogue, call.rounds_to = variant.epilogue, dtype
        if variant.experts:  # each row picks one at random
            picks = torch.randint(variant.experts, (rows,), generator=generator, device=device)
            call.offsets = picks.bincount(minlength=variant.experts).cumsum(0).int()
        entry = first_fitting(entries, variant, rows)
        has_choice = len(entry.tiles_for(variant, target)) > 1 and entry.layout == weight.layout
        trial = Trial(variant, rows, entry)
        yield _timed(trial, call, copies, reference=entries[-1]) if has_choice else trial


def _timed(trial: Trial, call: LinearCall, copies: list[Parts], reference: Entry) -> Trial:
    entry, target, out = trial.entry, target_of(call.device), call.results[0]
    expected = replace(call, weight=to_canonical(call.weight), out=torch.empty_like(out))
    run_entry(reference, expected, target)
    compile_entry(entry, call, target)
    sound: dict[str, Tile | None] = {_OWN_CHOICE: None}
    faults = []
    for tile in entry.tiles_for(call.variant, target):
        out.fill_(torch.nan)
        entry.backend.run(entry, call, target, tile)
        if fault := SPEC.difference(call, expected):
            faults.append(f"tile {tile} {fault}")
        else:
            sound[repr(tile)] = tile
    contenders = {
        name: [partial(entry.backend.run, entry, replace(call, weight=copy), target, tile) for copy in copies]
        for name, tile in sound.items()
    }
    times = time_side_by_side(contenders, call.device)
    best = min(times, key=times.__getitem__)
    if times[_OWN_CHOICE] < _LEAST_GAIN * times[best]:
        best = _OWN_CHOICE
    return Trial(trial.variant, trial.rows, entry, sound[best], times[_OWN_CHOICE], times[best], tuple(faults))
