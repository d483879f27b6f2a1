"""Which layers lose most."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration.copies import matrix_of, output_of
from narrowcast.calibration.gradients import backpropagate
from narrowcast.calibration.runs import Call
from narrowcast.calibration.samples import batches_of, on_device
from narrowcast.models.linear import input_dim
from narrowcast.models.weights import weight_names
from narrowcast.tensor import QTensor

_FITTING_ROUNDS = 4
_SMOOTHING_LEAVES = 0.75  # of the weights' squared difference, at most. Of rounding's, a fit explains next to nothing.


def layer_losses(model: nn.Module, reference: nn.Module, rows: Sequence[Tensor]) -> dict[str, float]:
    """An estimate of the KL that each quantized layer would cause alone, largest first.

    It is half the squared product of the layer's output error and the gradient there, which takes one backward pass
    through the reference for all layers. Layers that the reference lacks, or has in another shape, are left out.
    """
    theirs, ours = dict(reference.named_modules()), dict(model.named_modules())
    layers = {name: theirs[name] for name, layer in ours.items() if _is_rounded(layer, theirs.get(name))}
    smoothing = {name: _smoothing(ours[name], layer) for name, layer in layers.items() if input_dim(layer)}
    totals: dict[str, float] = defaultdict(float)

    def observe(call: Call, output: Tensor, gradient: Tensor) -> None:
        layer = ours[call.layer]
        x, *rest = on_device(call.args, next(layer.parameters()).device)
        inputs, outputs = smoothing.get(call.layer) or (1, 1)
        error = (output_of(layer, (x / inputs).to(x.dtype), *rest) * outputs).to(output.device) - output
        totals[call.layer] += float((error.float() * gradient).sum(-1).square().sum()) / 2

    if layers:
        with torch.no_grad():
            batches = batches_of(reference, rows, tokens=1)
            backpropagate(reference, layers, batches, None, observe)
    tokens = sum(map(len, rows))
    return {name: total / tokens for name, total in sorted(totals.items(), key=lambda item: -item[1])}


def _smoothing(layer: Any, original: nn.Module) -> tuple[Tensor, Tensor] | None:
    """What smoothing divided the layer's inputs and outputs by, if anything. No checkpoint says, so they are fitted."""
    ours = layer.weight.dequantize(torch.float32).movedim(input_dim(layer), -1)
    theirs = matrix_of(original).to(ours)
    crossed, squares, rows = ours * theirs, theirs.square(), ours.new_ones(len(ours))
    for _ in range(_FITTING_ROUNDS):  # least squares for ours = rows x theirs x columns, one side at a time
        columns = _ratios(rows @ crossed, rows.square() @ squares)
        rows = _ratios(crossed @ columns, squares @ columns.square())
    columns, rows = columns * rows.median(), rows / rows.median()
    left = (ours - rows.unsqueeze(1) * theirs * columns).square().sum()
    return (columns, 1 / rows) if left < _SMOOTHING_LEAVES * (ours - theirs).square().sum() else None


def _ratios(above: Tensor, below: Tensor) -> Tensor:
    return torch.where((above > 0) & (below > 0), above / below, 1.0)


def _is_rounded(layer: nn.Module, original: nn.Module | None) -> bool:
    names = weight_names(layer)
    if original is None or isinstance(layer, nn.Embedding) or names != weight_names(original):
        return False
    pairs = [(getattr(layer, name), getattr(original, name)) for name in names]
    return bool(pairs) and all(isinstance(ours, QTensor) and ours.shape == theirs.shape for ours, theirs in pairs)
