"""What a merge lost, judged against what the adapter does."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.calibration.moments import real_tokens
from narrowcast.calibration.samples import Batch, on_device, output_tensors, padding_mask
from narrowcast.calibration.widening import widened_products
from narrowcast.errors import ArgumentError
from narrowcast.training.adapters import Adapted, values_of

_ROWS_AT_ONCE = 128  # of the logits, in float32


class MergeReport(NamedTuple):
    """Each figure is 0 for an exact merge, and 1 for the model without its adapter."""

    lost: float  # the share of the adapter's effect on the model's output that is gone
    distance: float  # from the adapted model's output, so with rounding's noise: by KL, or else the squared error
    layers: dict[str, float]  # `lost`, for each quantized layer's own output


class _Sums:
    def __init__(self) -> None:
        self.missing = self.effect = self.distance = self.bare_distance = 0.0

    def add(self, adapted: Tensor, bare: Tensor, merged: Tensor) -> None:
        effect, error = adapted.float() - bare.float(), adapted.float() - merged.float()
        self._add(effect * error, effect.square(), error.square(), effect.square())

    def add_logits(self, *logits: Tensor) -> None:
        for rows in zip(*(each.split(_ROWS_AT_ONCE) for each in logits), strict=True):
            adapted, bare, merged = (each.log_softmax(-1, dtype=torch.float32).clamp_(min=-1e4) for each in rows)
            effect, error, chances = adapted - bare, adapted - merged, adapted.exp()
            shift = chances - bare.exp()
            self._add(shift * error, shift * effect, chances * error, chances * effect)

    def _add(self, missing: Tensor, effect: Tensor, distance: Tensor, bare_distance: Tensor) -> None:
        self.missing += float(missing.sum())
        self.effect += float(effect.sum())
        self.distance += float(distance.sum())
        self.bare_distance += float(bare_distance.sum())

    def report(self, layers: dict[str, "_Sums"]) -> MergeReport:
        if not torch.tensor(list(vars(self).values()), dtype=torch.float64).isfinite().all():
            raise ArgumentError("the model's output holds a NaN or an infinity on these samples")
        distance = self.distance / self.bare_distance if self.bare_distance > 0 else 0.0
        return MergeReport(self.lost(), distance, {name: each.lost() for name, each in layers.items()})

    def lost(self) -> float:
        return self.missing / self.effect if self.effect > 0 else 0.0


def share_lost(triples: Iterable[tuple[Tensor, Tensor, Tensor]]) -> float:
    """Of weights with the adapter, without it, and as merged."""
    sums = _Sums()
    for triple in triples:
        sums.add(*triple)
    return sums.lost()


def report_on_weights(layers: dict[str, Adapted], weights: dict[str, dict[str, Tensor]]) -> MergeReport:
    """With no samples, each layer is taken to get white noise. Its output then changes as its weight does."""
    whole = _Sums()
    by_layer: dict[str, _Sums] = {}
    for name, adapted in layers.items():
        merged = weights[name]
        for weight in adapted.adapted_names():
            triple = (adapted.weight(weight), values_of(adapted.layer.get_parameter(weight)), values_of(merged[weight]))
            whole.add(*triple)
            by_layer.setdefault(_label(name, weight), _Sums()).add(*triple)
    return whole.report(by_layer)


def report_on_outputs(
    adapted: nn.Module, bare: nn.Module, merged: nn.Module, layers: dict[str, Adapted], batches: list[Batch]
) -> MergeReport:
    """The three models are copies. `adapted` is left with hooks."""
    whole, by_layer, device = _Sums(), {name: _Sums() for name in layers}, next(adapted.parameters()).device

    def compare(name: str, wrapper: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any], y: Tensor) -> None:
        others = (Adapted.of(wrapper).layer(*args, **kwargs), merged.get_submodule(name)(*args, **kwargs))
        by_layer[name].add(y, *others)

    for name in layers:
        adapted.get_submodule(name).register_forward_hook(functools.partial(compare, name), with_kwargs=True)
    for batch in batches:
        with widened_products(adapted):
            results = [each(**on_device(batch, device)) for each in (adapted, bare, merged)]
        logits = getattr(results[0], "logits", None)
        if isinstance(logits, Tensor) and logits.ndim > 1 and logits.shape[-1] > 1:
            real = real_tokens(logits, padding_mask(batch))
            whole.add_logits(*(each.logits[real] for each in results))
        else:
            for outputs in zip(*map(output_tensors, results), strict=True):
                whole.add(*outputs)
    return whole.report(
        {_label(name, weight): by_layer[name] for name, each in layers.items() for weight in each.adapted_names()}
    )


def _label(name: str, weight: str) -> str:
    return name if weight == "weight" else f"{name}.{weight}"
