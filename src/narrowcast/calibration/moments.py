"""What rounding needs to know of a layer's inputs."""

import math

import torch
from torch import Tensor

from narrowcast.calibration.widening import is_slow_to_multiply
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import ceil_div

# Attention rests on a sequence's first token, so an error in its key or value reaches every later one. On SmolLM2
# the loss is 400 to 20,000 times as sensitive there, and this share does as well as weights from true gradients.
_FIRST_TOKEN_SHARE = 0.2
# Correlations seen in n tokens of K channels are partly chance. This times sqrt(K / n) of the diagonal is added.
_SHRINKAGE = 0.6
_LEAST_DAMPING = 0.01
_PRIOR_TOKENS = 32  # with fewer than these, even the sizes of the channels are mostly chance
_PANELS = 6  # of the Hessian's rows; only the upper triangle of panels is multiplied out


class Moments:
    """Sums over tokens of x^T x, and of (dense - x)^T x, where x is what the layer gets in the quantized model."""

    def __init__(self, width: int, like: Tensor) -> None:
        self.tokens = 0
        # A bfloat16 model's batches are multiplied in that type: its rounding is far smaller than the damping.
        self._dtype = (
            torch.bfloat16 if like.dtype == torch.bfloat16 and not is_slow_to_multiply(like) else torch.float32
        )
        self._upper = torch.zeros(width, width, device=like.device)
        self._drift: Tensor | None = None

    def add(self, x: Tensor, dense: Tensor | None, weights: Tensor) -> None:
        """`x` and `dense` are [tokens, K]; `weights` multiply each token's squared error."""
        factors, x, width = weights.sqrt().unsqueeze(1).to(self._dtype), x.to(self._dtype), x.shape[1]
        scaled = (x * factors).T.contiguous()
        for start in range(0, width, panel := max(ceil_div(width, _PANELS), 192)):
            self._upper[start : start + panel, start:] += scaled[start : start + panel] @ scaled[start:].T
        if dense is not None:
            drift = ((dense.to(self._dtype) - x) * factors).T @ scaled.T
            self._drift = drift.float() if self._drift is None else self._drift.add_(drift)
        self.tokens += int(weights.count_nonzero())

    def finish(self) -> tuple[Tensor, Tensor | None]:
        """The damped Hessian, which is positive definite whatever was seen, and the drift in the same unit."""
        hessian = self._upper.triu_()
        hessian += hessian.triu(1).T
        tokens = max(self.tokens, 1)
        unit = damp_(hessian, _LEAST_DAMPING + _SHRINKAGE * math.sqrt(len(hessian) / tokens), tokens)
        return hessian, None if self._drift is None else self._drift.div_(unit)


def damp_(matrix: Tensor, share: float, tokens: float = math.inf) -> Tensor:
    """Scale a second moment to a mean diagonal of 1, and add `share` of that diagonal. Returns the divisor."""
    diagonal = matrix.diagonal()
    unit = diagonal.mean().clamp(min=torch.finfo(torch.float32).tiny)
    matrix.div_(unit)
    floor = _floor(diagonal, tokens)
    diagonal.mul_(1 + share).add_(floor)
    return unit


def shrunk_sizes(squares: Tensor, tokens: float = math.inf) -> Tensor:
    """The channels' sums of squares over their mean, with none near zero."""
    relative = squares / squares.mean().clamp(min=torch.finfo(torch.float32).tiny)
    return relative + _floor(relative, max(tokens, 1))


def _floor(relative: Tensor, tokens: float) -> Tensor:
    """For channels that the samples left silent."""
    return (0.03 + _PRIOR_TOKENS / tokens) * relative.median() + 1e-4


def finite_amax(layer: str, x: Tensor, real: Tensor | None = None) -> Tensor:
    """The largest magnitude of a layer's input, among the `real` tokens. All must be finite, and so must its square."""
    by_token = torch.stack(torch.aminmax(x.detach(), dim=-1)).abs().amax(0).float().flatten()
    amax = by_token.amax() if x.numel() else by_token.new_zeros(())
    if not (amax.square() * x.shape[-1]).isfinite():
        advice = "; float16 overflows easily, so try bfloat16" if x.dtype == torch.float16 else ""
        raise ArgumentError(f"the input of {layer} holds a NaN or an infinity on these samples{advice}")
    return amax if real is None or not x.numel() else by_token.where(real, 0).amax()


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """Which tokens of [..., K] are not padding. Experts get their tokens in one row."""
    if mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),)):
        return mask.reshape(x.shape[:-1]).to(x.device) != 0
    return x.new_ones(x.shape[:-1], dtype=torch.bool)


def token_weights(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """A weight for each token of [..., K], flattened. Padding, where `mask` is 0, gets none.

    The few tokens with huge activations count by their relative error, or they would be all that counts.
    """
    lengths = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
    real = real_tokens(x, mask)
    typical = lengths[real].median().nan_to_num() if real.any() else lengths.new_ones(())
    weights: Tensor = real / (lengths.square() + typical.square() + 1e-30)
    if x.ndim == 3 and x.shape[1] > 1:
        is_first = real & (real.cumsum(1) == 1)
        energy = weights * lengths.square()
        wanted = energy.sum(1, keepdim=True) * _FIRST_TOKEN_SHARE / (1 - _FIRST_TOKEN_SHARE)
        weights = weights + is_first * wanted / (lengths.square() + 1e-3 * typical.square() + 1e-30)
    return weights.flatten()
