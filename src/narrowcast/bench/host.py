"""Time what a small call costs the host."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.bench import humming
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.contenders import Contender, checked, random_source
from narrowcast.bench.timing import time_on_host
from narrowcast.ops.linear import linear
from narrowcast.ops.quantize import quantize
from narrowcast.weights.quantize_model import quantize_model

SIDE = 1024  # the kernel then takes a few microseconds, so the GPU waits for the host
_LAYERS = 16


@torch.no_grad()
def measure_layer(case: Case, settings: Settings) -> Iterator[Cell]:
    yield _measure(case, settings, lambda layer, x: partial(layer, x))


@torch.no_grad()
def measure_function(case: Case, settings: Settings) -> Iterator[Cell]:
    yield _measure(case, settings, lambda layer, x: partial(linear, x, layer.weight))  # type: ignore[arg-type]


@torch.no_grad()
def measure_compiled(case: Case, settings: Settings) -> Iterator[Cell]:
    """Each of many layers in one graph, so that the cost of entering it hardly counts. A CPU only traces two."""
    device, on_gpu = settings.device, settings.device.type == "cuda"
    layers = [nn.Linear(SIDE, SIDE, device=device, dtype=settings.dtype) for _ in range(_LAYERS if on_gpu else 2)]
    dense, x = nn.Sequential(*layers), random_source(settings)(1, SIDE)
    ours = quantize_model(copy.deepcopy(dense), case.format, case.activations, progress=lambda *_: None)
    torch.compiler.reset()
    calls = {
        name: partial(torch.compile(model, fullgraph=True, backend="inductor" if on_gpu else "eager"), x)
        for name, model in ((OURS, ours), ("nn.Linear", dense))
    }
    times = {name: time / len(layers) for name, time in time_on_host(calls, device, len(layers)).items()}
    wrong = [] if torch.equal(calls[OURS](), ours(x)) else [OURS]
    yield case.cell(settings, n=SIDE, k=SIDE, m=1, microseconds=times, peers=["nn.Linear"], wrong=wrong)


def _measure(case: Case, settings: Settings, our_call: Callable[[nn.Linear, Tensor], Callable[[], Tensor]]) -> Cell:
    random = random_source(settings)
    dense, x = random(SIDE, SIDE).mul_(0.02), random(1, SIDE)
    layer = nn.Linear(SIDE, SIDE, bias=False, device="meta")
    layer.weight = nn.Parameter(dense)
    quantize_model(layer, case.format)
    w = quantize(dense, case.format)
    expected = x.float() @ w.dequantize(torch.float32).T
    field = {
        OURS: Contender([our_call(layer, x)], expected),
        "F.linear": Contender([partial(F.linear, x, dense)], x.float() @ dense.float().T),
    }
    if humming.takes(w, None):
        field[humming.HUMMING] = Contender([partial(each, x) for each in humming.layers(w, None, [1], 1)], expected)
    verdict = checked(case, field)
    times = time_on_host({name: contender.calls[0] for name, contender in field.items()}, settings.device)
    return case.cell(settings, n=SIDE, k=SIDE, m=1, microseconds=times, **verdict)
