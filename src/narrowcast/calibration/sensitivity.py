"""How much an error in each layer matters to the model's output, from one backward pass over the samples."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from narrowcast.calibration.copies import matrix_of
from narrowcast.calibration.gradients import backpropagate
from narrowcast.calibration.moments import damp_
from narrowcast.calibration.runs import Call
from narrowcast.errors import ArgumentError
from narrowcast.formats.packing import split_blocks
from narrowcast.models.linear import input_dim

_ROWS_TOGETHER = 1024  # correlations are kept within panels of at most this many outputs, to bound their memory
_COLUMNS_TOGETHER = 64
_IMPORTANCE_DAMPING = 0.7  # on SmolLM2, 0.5 and 1 do equally well, and 0.1 is 2% worse
_INPUT_DAMPING = 0.15
_EXPERT_NOISE = 1.5  # three matrices each add their relative error, and feedback removes about half


class Sensitivity:
    """Of one layer. The sums stay on the device of its weights."""

    def __init__(self, layer: nn.Module, keeps_importance: bool) -> None:
        self._layer, self._keeps_importance = layer, keeps_importance
        self._sums: dict[str, Tensor] = {}
        self._tokens = 0

    def add(self, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        x, y, gradient = (each.reshape(-1, each.shape[-1]).float() for each in (x, y, gradient))
        lengths = gradient.norm(dim=1, keepdim=True)
        self._tokens += int(lengths.count_nonzero())  # padding has no gradient
        if not input_dim(self._layer) or x.shape[1] * y.shape[1] != self._layer.get_parameter("weight").numel():
            self._sum("relative", (lengths.square().flatten() * y.square().mean(1)).sum())
            return
        groups = split_blocks(x * lengths, _COLUMNS_TOGETHER).transpose(0, 1)
        self._sum("inputs", groups.mT @ groups)
        # A few tokens have huge gradients. At their square root, they no longer decide the directions alone.
        tempered = gradient * (lengths + 1e-30).rsqrt()
        self._sum("rows", tempered.square().sum(0))
        if self._keeps_importance:
            for at, panel in enumerate(tempered.tensor_split(-(-y.shape[1] // _ROWS_TOGETHER), 1)):
                self._sum(f"panel {at}", panel.T @ panel)

    def _sum(self, key: str, value: Tensor) -> None:
        value = value.to(next(self._layer.parameters()).device)
        self._sums[key] = self._sums[key].add_(value) if key in self._sums else value

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self._sums.values())

    def importance(self, device: torch.device, divisors: Tensor | None) -> Tensor | None:
        """The G that `round_matrices` takes, once smoothing has divided the last outputs by `divisors`."""
        panels = [each.to(device) for key, each in self._sums.items() if key.startswith("panel")]
        if not panels:
            return None
        matrix: Tensor = torch.block_diag(*panels)
        if divisors is not None:
            factors = F.pad(divisors.to(device), (len(matrix) - len(divisors), 0), value=1.0)
            matrix.mul_(factors).mul_(factors.unsqueeze(1))
        damp_(matrix, _IMPORTANCE_DAMPING, self._tokens)
        return matrix

    def loss(self) -> float:
        """In proportion to the loss that a given relative error in this layer's weights would cause, after feedback."""
        if "inputs" not in self._sums:
            return _EXPERT_NOISE * float(self._sums.get("relative", 0.0))
        weight = matrix_of(self._layer).float()
        rows, groups = self._sums["rows"], self._sums["inputs"].double()
        if not rows.any() or not groups.any():
            return 0.0
        # Feedback leaves each column its variance given the others; a block's scale then serves its largest.
        diagonal = groups.diagonal(dim1=1, dim2=2)
        damped = groups + torch.diag_embed(_INPUT_DAMPING * diagonal + 1e-6 * diagonal.mean())
        pivots = torch.linalg.cholesky(damped).diagonal(dim1=1, dim2=2).flatten()[: weight.shape[1]]
        variance = pivots.square().log().mean().exp()
        return float(variance * (weight.square().sum(1) * rows).sum() / rows.sum())


def measure(
    model: nn.Module,
    layers: dict[str, nn.Module],
    batches: list[dict[str, Any]],
    device: torch.device | None,
    keeps_importance: bool,
    advance: Callable[[], None],
) -> dict[str, Sensitivity]:
    found = {name: Sensitivity(layer, keeps_importance) for name, layer in layers.items()}

    def observe(call: Call, output: Tensor, gradient: Tensor) -> None:
        found[call.layer].add(call.args[0], output, gradient)

    backpropagate(model, layers, batches, device, observe, advance)
    if spoilt := [name for name, each in found.items() if not each.is_finite()]:
        raise ArgumentError(f"the gradient at {spoilt[-1]} holds a NaN or an infinity on these samples")
    return found
