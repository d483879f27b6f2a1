"""narrowcast.merge_lora"""

import math
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.extras import require
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.experts import expert_weights
from narrowcast.models.lora import MergeReport
from narrowcast.models.packed import PackedModule
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor, canonical_parts
from narrowcast.weights.finishing import finish
from narrowcast.weights.packing import unpack_module

_LOSS_TO_WARN_OF = 0.5


class _Merge(NamedTuple):
    weight: Tensor
    error: float
    delta: float


@torch.no_grad()
def merge_lora(model: nn.Module, *, dense: bool = False) -> tuple[nn.Module, MergeReport]:
    """Fold a model's active LoRA adapters into its weights, in place. Returns the bare model and a report.

    It is a PeftModel, or has its adapters from `add_adapter` or `load_lora_weights`.
    A quantized weight is rounded to its format again, which loses any change much smaller than
    the format's steps. With `dense`, it becomes a plain weight of the model's dtype instead.
    """
    peft = require("peft", "peft")
    is_wrapped = isinstance(model, peft.PeftModel)
    if not is_wrapped and not (isinstance(model, nn.Module) and vars(model).get("peft_config")):
        raise ArgumentTypeError(
            f"model must be a PeftModel or hold PEFT's adapters, unlike this {type(model).__name__}"
        )
    adapted: Any = model
    base = adapted.get_base_model() if is_wrapped else model
    layers = {
        name: layer
        for name, layer in base.named_modules()
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer)
        and any(isinstance(each, QTensor) for each in layer.get_base_layer().parameters())
    }
    # All of them before any change, so that an error leaves the model whole.
    merges = {name: _merge(name, layer, _adapters(name, layer, peft), dense) for name, layer in layers.items()}
    for name, layer in reversed(layers.items()):  # the adapters of a set of experts wrap one another
        base.set_submodule(name, _with_weight(layer, _adapters(name, layer, peft), merges[name].weight))
    for module in {layer.get_base_layer() for layer in layers.values()} if dense else ():
        unpack_module(module)
    lost = _share(*_totals(merges.values()))
    if lost > _LOSS_TO_WARN_OF and not dense:
        warnings.warn(
            f"merging left a rounding error of {lost:.0%} of the adapter's size; "
            "keep the adapter separate, or merge with dense=True",
            stacklevel=3,
        )
    shares = {_label(name, layers[name]): _share(merge.error, merge.delta) for name, merge in merges.items()}
    return finish(adapted.merge_and_unload() if is_wrapped else _unloaded(model, peft)), MergeReport(lost, shares)


def _unloaded(model: nn.Module, peft: Any) -> nn.Module:
    """What `merge_and_unload` does for a PeftModel."""
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer | peft.utils.other.AuxiliaryTrainingWrapper):
            if hasattr(layer, "unload_and_optionally_merge_module"):
                bare = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                layer.merge()
                bare = layer.get_base_layer()
            model.set_submodule(name, bare)
    del model.peft_config
    vars(model).pop("_hf_peft_config_loaded", None)
    return model


def _weight_name(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")


def _label(name: str, layer: Any) -> str:
    return name if _weight_name(layer) == "weight" else f"{name.replace('.base_layer', '')}.{_weight_name(layer)}"


def _adapters(name: str, layer: Any, peft: Any) -> list[str]:
    is_lora = type(layer) is peft.tuners.lora.Linear or _weight_name(layer) in expert_weights(layer.get_base_layer())
    if not is_lora or any(each in layer.lora_variant for each in layer.active_adapters):
        raise UnsupportedError(
            f"only plain LoRA on a linear layer or on experts can be merged into a quantized weight, unlike {name}"
        )
    adapters = [each for each in layer.active_adapters if each in layer.lora_A]
    if any(layer.lora_bias[each] for each in adapters) and layer.get_base_layer().bias is None:
        raise UnsupportedError(f"the adapter of {name} has a bias, but the layer has none to merge it into")
    return adapters


def _merge(name: str, layer: Any, adapters: list[str], dense: bool) -> _Merge:
    weight = layer.get_base_layer().get_parameter(_weight_name(layer))
    delta = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
    for each in adapters:
        delta += layer.get_delta_weight(each)
    if not delta.isfinite().all():
        raise ArgumentError(f"the adapter of {_label(name, layer)} holds inf or NaN")
    if weight.ndim == 2:
        return _merge_matrix(weight, delta, dense)
    experts = [_merge_matrix(*pair, dense) for pair in zip(weight.unbind(), delta, strict=True)]
    return _Merge(torch.stack([each.weight for each in experts]), *_totals(experts))


def _merge_matrix(weight: QTensor, delta: Tensor, dense: bool) -> _Merge:
    exact = weight.dequantize(torch.float32) + delta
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
    name = _weight_name(lora_layer)
    if isinstance(weight, QTensor) and isinstance(layer, PackedModule):
        layer.hold(name, weight)
    else:
        setattr(layer, name, nn.Parameter(weight, requires_grad=False))
    return layer  # type: ignore[no-any-return]


def _values(weight: Tensor) -> Tensor:
    return weight.dequantize(torch.float32) if isinstance(weight, QTensor) else weight.float()


def _totals(merges: Collection[_Merge]) -> tuple[float, float]:
    return math.hypot(*(merge.error for merge in merges)), math.hypot(*(merge.delta for merge in merges))


def _share(error: float, delta: float) -> float:
    return error / delta if delta else 0.0
