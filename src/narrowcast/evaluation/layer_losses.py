"""Which layers lose most."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from narrowcast.models.weights import weight_names
from narrowcast.tensor import QTensor
from narrowcast.transforms.calibration.copies import output_of
from narrowcast.transforms.calibration.gradients import backpropagate
from narrowcast.transforms.calibration.runs import Call
from narrowcast.transforms.samples import batches_of, on_device


def layer_losses(model: nn.Module, reference: nn.Module, rows: Sequence[Tensor]) -> dict[str, float]:
    """An estimate of the KL that each quantized layer would cause alone, largest first.

    It is half the squared product of the layer's output error and the gradient there, which takes one backward pass
    through the reference for all layers. Layers that the reference lacks, or has in another shape, are left out.
    """
    theirs, ours = dict(reference.named_modules()), dict(model.named_modules())
    layers = {name: theirs[name] for name, layer in ours.items() if _is_rounded(layer, theirs.get(name))}
    totals: dict[str, float] = defaultdict(float)

    def observe(call: Call, output: Tensor, gradient: Tensor) -> None:
        layer = ours[call.layer]
        error = output_of(layer, *on_device(call.args, next(layer.parameters()).device)).to(output.device) - output
        totals[call.layer] += float((error.float() * gradient).sum(-1).square().sum()) / 2

    if layers:
        with torch.no_grad():
            batches = [batch for row in rows for batch in batches_of(reference, row.unsqueeze(0))]
            backpropagate(reference, layers, batches, None, observe)
    tokens = sum(map(len, rows))
    return {name: total / tokens for name, total in sorted(totals.items(), key=lambda item: -item[1])}


def _is_rounded(layer: nn.Module, original: nn.Module | None) -> bool:
    names = weight_names(layer)
    if original is None or isinstance(layer, nn.Embedding) or names != weight_names(original):
        return False
    pairs = [(getattr(layer, name), getattr(original, name)) for name in names]
    return bool(pairs) and all(isinstance(ours, QTensor) and ours.shape == theirs.shape for ours, theirs in pairs)
