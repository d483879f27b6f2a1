"""narrowcast.merge_lora"""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.extras import require
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.linear import QuantizedLinear
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor, canonical_parts

_LOSS_TO_WARN_OF = 0.5


class MergeReport(NamedTuple):
    """What rounding lost: |stored - (weight + delta)| / |delta| in L2 norms.

    0 is an exact merge, and 1 is as far from it as having no adapter.
    """

    lost: float  # of all quantized layers together
    layers: dict[str, float]


class _Merge(NamedTuple):
    weight: Tensor
    error: float
    delta: float


@torch.no_grad()
def merge_lora(model: nn.Module, *, dense: bool = False) -> tuple[nn.Module, MergeReport]:
    """Fold a PeftModel's active LoRA adapters into its weights, in place. Returns the bare model and a report.

    A quantized weight is rounded to its format again, which loses any change much smaller than
    the format's steps. With `dense`, it becomes a plain weight of the model's dtype instead.
    """
    peft = require("peft", "peft")
    if not isinstance(model, peft.PeftModel):
        raise ArgumentTypeError(f"model must be a PeftModel, not {type(model).__name__}")
    base = model.get_base_model()
    layers = {
        name: layer
        for name, layer in base.named_modules()
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer)
        and any(isinstance(each, QTensor) for each in layer.get_base_layer().parameters())
    }
    # All of them before any change, so that an error leaves the model whole.
    merges = {name: _merge(name, layer, _adapters(name, layer, peft), dense) for name, layer in layers.items()}
    for name, layer in layers.items():
        base.set_submodule(name, _with_weight(layer, _adapters(name, layer, peft), merges[name].weight))
    lost = _share(math.hypot(*(m.error for m in merges.values())), math.hypot(*(m.delta for m in merges.values())))
    if lost > _LOSS_TO_WARN_OF and not dense:
        warnings.warn(
            f"merging left a rounding error of {lost:.0%} of the adapter's size; "
            "keep the adapter separate, or merge with dense=True",
            stacklevel=3,
        )
    report = MergeReport(lost, {name: _share(merge.error, merge.delta) for name, merge in merges.items()})
    return model.merge_and_unload(), report


def _adapters(name: str, layer: Any, peft: Any) -> list[str]:
    if type(layer) is not peft.tuners.lora.Linear or any(each in layer.lora_variant for each in layer.active_adapters):
        raise UnsupportedError(
            f"only plain LoRA on a linear layer can be merged into a quantized weight, unlike {name}"
        )
    adapters = [each for each in layer.active_adapters if each in layer.lora_A]
    if layer.get_base_layer().bias is None and any(layer.lora_bias[each] for each in adapters):
        raise UnsupportedError(f"the adapter of {name} has a bias, but the layer has none to merge it into")
    return adapters


def _merge(name: str, layer: Any, adapters: list[str], dense: bool) -> _Merge:
    weight = layer.get_base_layer().weight
    values = weight.dequantize(torch.float32)
    delta = sum((layer.get_delta_weight(each).float() for each in adapters), torch.zeros_like(values))
    if not delta.isfinite().all():
        raise ArgumentError(f"the adapter of {name} holds inf or NaN")
    exact = values + delta
    candidates = [exact.to(weight.dtype)] if dense else _roundings(exact, weight) if delta.any() else [weight]
    errors = [float((_values(each) - exact).norm()) for each in candidates]
    return _Merge(candidates[errors.index(min(errors))], min(errors), float(delta.norm()))


def _roundings(exact: Tensor, weight: QTensor) -> list[Tensor]:
    """A new tensor scale moves every value a little; the old one may clip those that grew."""
    scales: list[Tensor | None] = [None]
    if FORMATS[weight.format].has_row_scale and ((old := canonical_parts(weight).tensors[-1]) > 0).all():
        scales.append(old)
    return [quantize(exact, weight.format, weight.block_dim, scale).to(weight.dtype) for scale in scales]


def _with_weight(lora_layer: Any, adapters: list[str], weight: Tensor) -> nn.Module:
    layer: Any = lora_layer.get_base_layer()
    for each in adapters:
        if lora_layer.lora_bias[each]:
            layer.bias += lora_layer.lora_B[each].bias * lora_layer.scaling[each]
    if isinstance(weight, QTensor):
        weight = prepare(weight, getattr(layer, "activations", None))
    elif isinstance(layer, QuantizedLinear):
        del layer.activations, layer.activation_scale, layer.origins
        layer.__class__ = nn.Linear  # type: ignore[assignment]
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer  # type: ignore[no-any-return]


def _values(weight: Tensor) -> Tensor:
    return weight.dequantize(torch.float32) if isinstance(weight, QTensor) else weight.float()


def _share(error: float, delta: float) -> float:
    return error / delta if delta else 0.0
