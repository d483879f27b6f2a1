"""Time `grouped_linear` beside Humming, on tokens routed at random."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.bench import humming
from narrowcast.bench.case import Case, ExpertShape, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.contenders import Contender, activations_for, contest, our_weights, random_source
from narrowcast.bench.humming import HUMMING
from narrowcast.bench.timing import copies_for
from narrowcast.ops.linear import grouped_linear
from narrowcast.ops.quantize import quantize


@torch.no_grad()
def measure(case: Case, settings: Settings) -> Iterator[Cell]:
    for shape in settings.expert_shapes:
        yield from _measure_shape(case, settings, shape)


def route(tokens: int, experts: int, top_k: int) -> Tensor:
    """Each expert's number of rows when every token picks `top_k` different ones. The same on every machine."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
    return scores.topk(top_k).indices.flatten().bincount(minlength=experts)


def _measure_shape(case: Case, settings: Settings, shape: ExpertShape) -> Iterator[Cell]:
    experts, top_k, n, k = shape
    random = random_source(settings)
    w = quantize(random(experts, n, k).mul_(0.02), case.format)
    values, ours = w.dequantize(torch.float32), our_weights(case, settings, w)
    rows = [tokens * top_k for tokens in settings.tokens]
    has_humming = HUMMING in case.peers and humming.takes(w, case.activations)
    layers = humming.layers(w, case.activations, rows, copies_for(w.nbytes)) if has_humming else []

    for tokens in settings.tokens:
        counts = route(tokens, experts, top_k)
        ends = counts.cumsum(0).to(settings.device)
        _, x, x_values = activations_for(case, random(tokens * top_k, k))
        groups = x_values.split(counts.tolist())
        expected = torch.cat([group @ weight.T for group, weight in zip(groups, values, strict=True)])
        grouped = partial(
            grouped_linear, offsets=ends.int(), activations=case.activations, fast_accumulation=case.fast_accumulation
        )
        field = {OURS: Contender([partial(grouped, x, each) for each in ours], expected)}
        if layers:
            bounds = F.pad(ends, (1, 0))
            field[HUMMING] = Contender([partial(layer, x, expert_layout=bounds) for layer in layers], expected)
        nbytes = x.nbytes + w.nbytes * int(counts.count_nonzero()) // experts  # an expert with no rows is not read
        yield case.cell(settings, m=tokens, **shape._asdict(), **contest(case, settings, field, nbytes, k))
