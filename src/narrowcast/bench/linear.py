"""Time `linear` beside Humming, torch._scaled_mm and the dense product."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.bench import cpu, humming, scaled_mm
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.contenders import (
    Contender,
    activations_for,
    contest,
    dense_name,
    our_weights,
    random_source,
    rotation,
)
from narrowcast.bench.humming import HUMMING
from narrowcast.bench.scaled_mm import SCALED_MM
from narrowcast.bench.timing import copies_for
from narrowcast.ops.linear import linear
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor

EXACT = "ours, exact"


@torch.no_grad()
def measure(case: Case, settings: Settings) -> Iterator[Cell]:
    for n, k in settings.shapes:
        yield from _measure_shape(case, settings, n, k)


def _measure_shape(case: Case, settings: Settings, n: int, k: int) -> Iterator[Cell]:
    random = random_source(settings)
    dense = random(n, k).mul_(0.02)
    w = quantize(dense, case.format)
    values, ours, dense_weights = w.dequantize(torch.float32), our_weights(case, settings, w), rotation(dense)
    has_humming = HUMMING in case.peers and humming.takes(w, case.activations)
    layers = humming.layers(w, case.activations, settings.rows, copies_for(w.nbytes)) if has_humming else []
    fp8_weights = rotation(w) if SCALED_MM in case.peers and scaled_mm.takes(case.format, dense) else []
    cast = case.activations if case.cast_is_timed else None
    product = partial(linear, activations=cast, fast_accumulation=case.fast_accumulation)

    for m in settings.rows:
        plain, x, x_values = activations_for(case, random(m, k))
        expected = x_values @ values.T
        field = {OURS: Contender([partial(product, x, each) for each in ours], expected)}
        if layers:
            operands = _humming_operands(x)
            field[HUMMING] = Contender([partial(layer, **operands) for layer in layers], expected)
        if fp8_weights and isinstance(x, QTensor) and scaled_mm.takes_rows(case.format, m):
            field[SCALED_MM] = Contender([scaled_mm.product(x, each) for each in fp8_weights], expected)
        if case.activations is None or len(field) == 1:
            calls = [partial(F.linear, plain, each) for each in dense_weights]
            field[dense_name(settings.device)] = Contender(calls, plain.float() @ dense.float().T)
        if plain.is_cpu and plain.dtype != torch.float32 and m >= cpu.FLOAT32_FROM_ROWS:
            in_float32 = partial(F.linear, plain.float(), dense.float())
            field[cpu.FLOAT32] = Contender([in_float32], in_float32())
        yield case.cell(settings, n=n, k=k, m=m, **contest(case, settings, field, x.nbytes + w.nbytes, k))


@torch.no_grad()
def measure_compute(case: Case, settings: Settings) -> Iterator[Cell]:
    """Beside our own exact product, with the rounding of both operands included."""
    random = random_source(settings)
    for n, k in settings.shapes:
        w = quantize(random(n, k).mul_(0.02), case.format)
        values, weights = w.dequantize(torch.float32), our_weights(case, settings, w)
        for m in settings.rows:
            x = random(m, k)
            expected = x.float() @ values.T
            field = {
                name: Contender([partial(linear, x, each, compute=compute) for each in weights], expected)
                for name, compute in ((OURS, case.compute), (EXACT, None))
            }
            yield case.cell(settings, n=n, k=k, m=m, **contest(case, settings, field, x.nbytes + w.nbytes, k))


def _humming_operands(x: Tensor) -> dict[str, Tensor]:
    return {"inputs": scaled_mm.as_float8(x), "input_scale": x.scales} if isinstance(x, QTensor) else {"inputs": x}
