"""narrowcast.evaluate"""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from narrowcast.calibration.samples import checked_ids, row_length, without_cache
from narrowcast.calibration.tokenizing import Samples, token_rows
from narrowcast.calibration.widening import widened_products
from narrowcast.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_LOGITS_AT_ONCE = 2**22  # in float32


@dataclass(frozen=True)
class Score:
    """Means over every token but each sample's first. Each `_error` is the standard error of the figure before it."""

    tokens: int
    perplexity: float
    perplexity_error: float
    kl: float | None = None  # from the reference's distribution to the model's, in nats
    kl_error: float | None = None
    top1: float | None = None  # how often the two agree on the likeliest token
    top1_error: float | None = None
    reference_perplexity: float | None = None
    reference_perplexity_error: float | None = None
    kl_p99: float | None = None  # not a mean: one token in a hundred has a larger KL


def evaluate(
    model: nn.Module,
    samples: Samples,
    reference: nn.Module | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    progress: Callable[[int], None] | None = None,
) -> Score:
    """A causal language model's perplexity on `samples`; with a `reference`, also how far it is from that model.

    `samples` is rows of token ids. With a `tokenizer` it may be texts, conversations, a `datasets` object or a file's
    Path. It is read a row at a time. The models may be on different devices. `progress` gets the number of rows done.
    """
    models = {"model": model} | ({} if reference is None else {"reference": reference})
    for role, each in models.items():
        if not isinstance(each, nn.Module):
            raise ArgumentTypeError(f"{role} must be an nn.Module, not {type(each).__name__}")
    means, divergences = _Means(), array.array("f")
    with torch.no_grad(), _in_eval_mode(models.values()):
        for done, row in enumerate(_rows(samples, tokenizer, list(models.values())), 1):
            logits = [_logits(role, each, row) for role, each in models.items()]
            if logits[0].shape != logits[-1].shape:
                sizes = (each.shape[-1] for each in logits)
                raise ArgumentError("the model has {} tokens in its vocabulary, and the reference {}".format(*sizes))
            means.add(figures := _figures(row[1:], *logits))
            divergences.extend(figures[:, 1].tolist() if reference is not None else ())
            del logits
            if progress is not None:
                progress(done)
    if not means.tokens:
        raise ArgumentError("samples is empty")
    (loss, loss_error), *others = means.with_errors()
    if reference is None:
        return Score(means.tokens, *_perplexity(loss, loss_error))
    kl, top1, reference_loss = others
    worst = float(np.quantile(divergences, 0.99, method="inverted_cdf"))
    return Score(means.tokens, *_perplexity(loss, loss_error), *kl, *top1, *_perplexity(*reference_loss), worst)


def _perplexity(loss: float, error: float) -> tuple[float, float]:
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return perplexity, perplexity * error


@contextlib.contextmanager
def _in_eval_mode(models: Iterable[nn.Module]) -> Iterator[None]:
    training = [module for model in models for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _rows(samples: Samples, tokenizer: Tokenizer | None, models: list[nn.Module]) -> Iterator[Tensor]:
    if isinstance(samples, Tensor):  # refuse a bad one before any work
        for model in models:
            checked_ids(model, samples)
    for row in token_rows(samples, tokenizer, min(map(row_length, models))):
        for model in models:
            ids = checked_ids(model, row.unsqueeze(0))
        if ids.shape[1] < 2:
            raise ArgumentError("a sample needs at least 2 tokens: one to read, and one to predict")
        yield ids[0]


def _logits(role: str, model: nn.Module, row: Tensor) -> Tensor:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ArgumentError(f"the {role} is an encoder-decoder, but perplexity here is of causal language models")
    device = next((each.device for each in model.parameters() if not each.is_meta), row.device)
    with widened_products(model):
        result = model(row.to(device).unsqueeze(0), **without_cache(getattr(model, "_orig_mod", model)))
    logits = result[0] if isinstance(result, tuple) else getattr(result, "logits", result)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, len(row)) or logits.shape[-1] <= row.max():
        raise ArgumentError(f"the {role} is a {type(model).__name__}, which gives no logits for each token")
    if not logits.amax(-1).isfinite().all():  # -inf beside others is only a token ruled out
        raise ArgumentError(f"the {role}'s logits hold a NaN or an infinity on these samples")
    return logits[0, :-1]


def _figures(targets: Tensor, logits: Tensor, reference: Tensor | None = None) -> Tensor:
    """[tokens, figures]: the loss; with a reference also the KL, the agreement and the reference's loss."""
    pieces, step = [], max(_LOGITS_AT_ONCE // logits.shape[1], 1)
    for start in range(0, len(targets), step):
        wanted = targets[start : start + step, None].to(logits.device)
        ours = logits[start : start + step].log_softmax(-1, dtype=torch.float32)
        figures = [-ours.gather(1, wanted).flatten()]
        if reference is not None:
            theirs = reference[start : start + step].to(logits.device).log_softmax(-1, dtype=torch.float32)
            terms = (theirs - ours).mul_(theirs.exp()).nan_to_num_(nan=0.0, posinf=math.inf)  # 0 log 0 is 0
            agree = ours.max(-1).indices == theirs.max(-1).indices
            figures += [terms.sum(-1), agree.float(), -theirs.gather(1, wanted).flatten()]
        pieces.append(torch.stack(figures, 1))
    return torch.cat(pieces).cpu().double()


class _Means:
    """Tokens of one sample are alike, so the error is taken between samples; between tokens only if there is one."""

    def __init__(self) -> None:
        self.tokens = self._samples = 0
        self._sums = self._by_token = torch.zeros((), dtype=torch.float64)

    def add(self, figures: Tensor) -> None:
        self._sums = self._sums + self._terms(figures.sum(0), len(figures))
        if not self._samples:
            self._by_token = self._terms(figures, 1).sum(1)
        self.tokens, self._samples = self.tokens + len(figures), self._samples + 1

    @staticmethod
    def _terms(totals: Tensor, count: int) -> Tensor:
        return torch.stack([totals, totals.square(), totals * count, torch.full_like(totals, count**2)])

    def with_errors(self) -> list[tuple[float, float]]:
        units, sums = (self._samples, self._sums) if self._samples > 1 else (self.tokens, self._by_token)
        total, squares, crossed, counts = sums
        mean = total / self.tokens
        spread = (squares - 2 * mean * crossed + mean.square() * counts).clamp(min=0)
        error = (spread * units / (units - 1)).sqrt() / self.tokens if units > 1 else torch.full_like(mean, math.inf)
        return list(zip(mean.tolist(), error.tolist(), strict=True))
