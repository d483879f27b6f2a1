"""Even out the channels of the layers' inputs, so that a few large ones do not take a block's whole range.

The size moves into the weights, as in SmoothQuant (Xiao et al., 2022). A block's rounding error grows with its largest
value, so the output's error is about (sum of x^2 / f^2) (sum of w^2 f^2) over the block's channels, whichever side is
rounded. That is least at f^4 = x^2 / w^2. On SmolLM2, gradient descent on a finer model of the error did no better.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.calibration.copies import matrix_of
from narrowcast.calibration.folds import DenseModel, Fold, exact_folds, first_argument
from narrowcast.calibration.moments import finite_amax, real_tokens, shrunk_sizes, token_weights
from narrowcast.calibration.samples import padding_mask
from narrowcast.formats.catalog import ceil_div
from narrowcast.models.smoothed import FACTOR_DTYPE

_BATCHES = 4  # a channel's size needs far fewer tokens than a Hessian does


class _Channels:
    """Of one fold's input."""

    def __init__(self, fold: Fold) -> None:
        self._fold, self._tokens = fold, 0
        self._energy, self._peaks = torch.zeros(2, fold.width)

    def add(self, mask: Tensor | None, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = first_argument(args, kwargs)
        finite_amax(self._fold.readers[0], x)
        x = x[real_tokens(x, mask)].reshape(-1, self._fold.width).float()
        if len(x):
            self._energy += (token_weights(x) @ x.square()).cpu()
            self._peaks = torch.maximum(self._peaks, x.abs().amax(0).cpu())
            self._tokens += len(x)

    def factors(self, layers: dict[str, nn.Module]) -> Tensor:
        columns = torch.stack([matrix_of(layers[name]).float().square().sum(0).cpu() for name in self._fold.readers])
        factors = (shrunk_sizes(self._energy, self._tokens) / shrunk_sizes(columns.sum(0))) ** 0.25
        # No channel may outgrow the largest: that would coarsen a static scale, and could overflow float16.
        factors = torch.maximum(factors / factors.median(), self._peaks / self._peaks.amax().clamp(min=1e-30))
        return factors.to(FACTOR_DTYPE).float()


def smoothing_factors(dense: DenseModel, batches: list[dict[str, Any]]) -> dict[Fold, Tensor]:
    """What to divide the channels of each exact fold by."""
    found = {fold: _Channels(fold) for fold in exact_folds(dense, batches[0])}
    for batch in batches[:: ceil_div(len(batches), _BATCHES)] if found else ():
        hollow = dense.hollow({})
        for fold, channels in found.items():
            hook = functools.partial(channels.add, padding_mask(batch))
            hollow.get_submodule(fold.readers[0]).register_forward_pre_hook(hook, with_kwargs=True)
        dense.run(hollow, batch)
    return {fold: channels.factors(dense.layers) for fold, channels in found.items()}
