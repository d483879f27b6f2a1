"""narrowcast.merge_lora

An adapter changes most weights by far less than a 4-bit step, so rounding each to its nearest value gives the old
weights back. Calibration passes each rounding error on to the next weights, until it adds up to a step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from narrowcast.calibration.copies import sharing_copy
from narrowcast.calibration.fitting import Choice
from narrowcast.calibration.samples import (
    Batch,
    batches_of,
    can_write,
    enough_tokens,
    read_samples,
    row_length,
    written_rows,
)
from narrowcast.calibration.tokenizing import Samples
from narrowcast.calibration.walk import Walk
from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from narrowcast.extras import require
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.adapter_guards import note_erasing_formats
from narrowcast.models.aware import training_forward
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import PackedModule
from narrowcast.models.weights import weight_dims, weight_names
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor, canonical_parts
from narrowcast.training.adapters import Adapted, adapted_layers, install_weights, values_of
from narrowcast.training.aware import rounded_with_adapter
from narrowcast.training.merge_report import MergeReport, report_on_outputs, report_on_weights, share_lost
from narrowcast.weights.finishing import finish
from narrowcast.weights.packing import pack_weight
from narrowcast.weights.progress import Progress, progress_bar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Weights = dict[str, dict[str, Tensor]]  # by layer, and then by name

_HELD_OUT = 7  # one sample in so many is kept for the report, if there are twice as many; odd, to mix written rows
_REPORT_TOKENS = 512  # a batch; it holds three sets of logits
_WRITTEN_LENGTH = 256
_MOST_DOUBLINGS = 3  # of a scale. Past that, the old weights' values hardly matter, and scales are chosen afresh.
_PROBED_ROWS, _PROBED_LAYERS = 128, 16


def merge_lora(
    model: nn.Module,
    samples: Samples | None = None,
    dense: bool = False,
    *,
    tokenizer: Tokenizer | None = None,
    max_loss: float = 0.5,
    progress: Progress | None = None,
) -> tuple[nn.Module, MergeReport]:
    """Fold a model's active LoRA adapters into its weights, in place. Returns the bare model and a report.

    It is a PeftModel, or has its adapters from `add_adapter` or `load_lora_weights`. Quantized weights keep their
    format, and are rounded so that the outputs on `samples` stay those of the adapted model. `samples` and `tokenizer`
    are as in `calibrate`; the training data is best. Without them, a language model writes its own. If `lost` or
    `distance` in the report would pass `max_loss`, this raises an error and changes nothing.

    With `dense`, adapted weights become plain ones of the model's dtype instead.
    """
    peft = require("peft", "peft")
    given: Any = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    is_wrapped = isinstance(given, peft.PeftModel)
    if not is_wrapped and not (isinstance(given, nn.Module) and vars(given).get("peft_config")):
        raise ArgumentTypeError(
            f"model must be a PeftModel or hold PEFT's adapters, unlike this {type(model).__name__}"
        )
    if is_wrapped and given.active_peft_config.is_prompt_learning:
        raise UnsupportedError("a learned prompt is no change of the weights, so it cannot be merged")
    base = given.get_base_model() if is_wrapped else given
    layers = _checked_layers(base)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(next(base.parameters()).device.type, enabled=False),
    ):
        tokens = enough_tokens([each.layer for each in layers.values()], row_length(base))
        rows = [] if samples is None else read_samples(base, samples, tokenizer, tokens)
        weights, report = _merged_weights(base, layers, rows, dense, progress)
        if not dense and not max(report.lost, report.distance) <= max_loss:
            raise _refusal(report, has_samples=samples is not None)
        erasing = _erasing_formats(layers) if dense and not _is_aware(layers) else None
        for name, own in weights.items():
            _replace_adapters(base, name, own)
    merged = given.merge_and_unload() if is_wrapped else _unloaded(given)
    if erasing:
        note_erasing_formats(merged, erasing)
    return finish(merged), report


def _checked_layers(model: nn.Module) -> dict[str, Adapted]:
    """The adapted layers that are quantized. PEFT merges the others, and must not fail halfway."""
    every = adapted_layers(model)
    for name, adapted in every.items():
        for key, tensor in adapted.wrappers[0].named_parameters():
            if hasattr(tensor, "placements"):
                raise UnsupportedError(f"{name} is sharded; save the adapter, and merge it into an unsharded model")
            if "lora_" in key and not tensor.is_meta and not tensor.isfinite().all():
                raise ArgumentError(f"the adapter of {name} holds inf or NaN")
        biases = getattr(adapted.wrappers[0], "lora_bias", {})
        if any(map(biases.get, adapted.wrappers[0].active_adapters)) and getattr(adapted.layer, "bias", None) is None:
            raise UnsupportedError(f"the adapter of {name} has a bias, but the layer has none to merge it into")
        if adapted.is_packed():
            adapted.check(name)
    layers = {name: each for name, each in every.items() if each.is_packed()}
    if not _is_aware(layers) and any(training_forward(each.wrappers[0]) for each in layers.values()):
        raise UnsupportedError("some adapters were added after quantization_aware; call that again")
    return layers


def _merged_weights(
    model: nn.Module,
    layers: dict[str, Adapted],
    rows: Sequence[Tensor | Batch],
    dense: bool,
    progress: Progress | None,
) -> tuple[Weights, MergeReport]:
    """The model is not touched."""
    if _is_aware(layers):
        stored = {name: _as_trained(each, dense) for name, each in layers.items()}
        return stored, MergeReport(0.0, 0.0, dict.fromkeys(report_on_weights(layers, stored).layers, 0.0))
    weights: Weights = {name: each.dense_weights() if dense else _own_weights(each) for name, each in layers.items()}
    changed = {} if dense else {name: each for name, each in layers.items() if _is_changed(each)}
    if changed and not rows and can_write(model):
        tokens = enough_tokens([each.layer for each in changed.values()], 2 * _WRITTEN_LENGTH)
        rows = written_rows(_copy_of(model), tokens, _WRITTEN_LENGTH)
    is_few = len(rows) < 2 * _HELD_OUT
    held_out = rows if is_few else rows[::_HELD_OUT]
    if changed:
        batches = batches_of(model, [row for at, row in enumerate(rows) if is_few or at % _HELD_OUT])
        weights |= _rounded(model, changed, batches, progress)
    if not rows or not layers:
        return weights, report_on_weights(layers, weights)
    models = (_copy_of(model), _copy_of(model, adapters=False), _copy_of(model, weights))
    return weights, report_on_outputs(*models, layers, batches_of(model, held_out, _REPORT_TOKENS))


def _replace_adapters(model: nn.Module, name: str, weights: dict[str, Tensor]) -> None:
    adapted = Adapted.of(model.get_submodule(name))
    install_weights(adapted.layer, weights, adapted.bias())
    model.set_submodule(name, adapted.layer)


def _is_aware(layers: dict[str, Adapted]) -> bool:
    return bool(layers) and all(training_forward(each.wrappers[0]) for each in layers.values())


def _as_trained(adapted: Adapted, dense: bool) -> dict[str, Tensor]:
    """After quantization-aware training, the model already computes with these."""
    stored = {name: rounded_with_adapter(adapted, name).stored for name in weight_names(adapted.layer)}
    return {name: weight.dequantize() if dense else weight for name, weight in stored.items()}


def _own_weights(adapted: Adapted) -> dict[str, Tensor]:
    return {name: adapted.layer.get_parameter(name) for name in weight_names(adapted.layer)}


def _is_changed(adapted: Adapted) -> bool:
    return any(not torch.equal(adapted.weight(name), values_of(each)) for name, each in _own_weights(adapted).items())


def _copy_of(model: nn.Module, weights: Weights | None = None, adapters: bool = True) -> nn.Module:
    """With `weights` in place of those layers' adapters. Inputs are not rounded: that noise would drown the rest."""
    twin = sharing_copy(model)
    for name, own in (weights or {}).items():
        _replace_adapters(twin, name, own)
    modules: list[Any] = list(twin.modules())
    for module in modules:
        if isinstance(module, _wrapper_classes()) and not getattr(module, "merged", False):
            module.enable_adapters(adapters)
        for name, weight in module.packed_weights().items() if isinstance(module, PackedModule) else ():
            if module.activations_of(name) is not None:
                pack_weight(module, name, weight)
    return twin


def _rounded(model: nn.Module, layers: dict[str, Adapted], batches: list[Batch], progress: Progress | None) -> Weights:
    """Of these layers, and of any that must keep one scale with them."""
    layers, choices = _choices(model, layers)
    bare = _copy_of(model, {name: _own_weights(each) for name, each in layers.items()})
    done, packed = itertools.count(1), {name: bare.get_submodule(name) for name in layers}

    with progress_bar("Merging", progress) as report:
        walk = Walk(
            packed,
            choices,
            {},
            {},
            {},
            None,
            lambda: report(next(done), len(layers)),
            lambda name: layers[name].dense_layer(),
        )
        walk.run(bare, batches, None, None)
    return {name: {key: each.weight for key, each in fit.items()} for name, fit in walk.fits.items()}


def _choices(model: nn.Module, changed: dict[str, Adapted]) -> tuple[dict[str, Adapted], dict[str, Choice]]:
    """Float32 scales stay, or double until the grown weights fit. Either way, the old values can still be stored."""
    modules = {name: Adapted.of(each) for name, each in model.named_modules() if "base_layer" not in name.split(".")}
    doublings = {name: _doublings(each) for name, each in changed.items()}
    sharing = [name for name, each in modules.items() if _shares_a_scale(each)]
    for group in fused_groups(sharing):
        if most := max(doublings.get(name, 0) for name in group):
            doublings |= dict.fromkeys(group, most)
    layers, choices = {name: each for name, each in modules.items() if name in doublings}, {}
    for name, adapted in layers.items():
        weights: dict[str, Any] = _own_weights(adapted)
        formats = {adapted.stored_format(key) for key in weights}
        if len(formats) > 1:
            raise UnsupportedError(f"{name} has weights in two formats; keep the adapter apart, or use dense=True")
        choices[name] = Choice(formats.pop(), None)
        held = {each.format for each in weights.values()}  # joining layers may have repeated their scales
        if doublings[name] <= _MOST_DOUBLINGS and len(held) == 1 and FORMATS[min(held)].scale_type != "e8m0":
            kept = {key: [_scales(each) * 2 ** doublings[name] for each in _matrices(w)] for key, w in weights.items()}
            choices[name] = Choice(held.pop(), None, kept)
    return layers, choices


def _shares_a_scale(adapted: Adapted) -> bool:
    if not (input_dim(adapted.layer) and adapted.is_packed()):
        return False
    format = FORMATS[adapted.stored_format()]
    return format.has_global_scale or format.reach == "tensor"


def _matrices(weight: Any) -> list[Any]:
    return [weight] if weight.ndim == 2 else list(weight.unbind())


def _scales(matrix: QTensor) -> Tensor:
    return canonical_parts(matrix).tensors[-1]


def _doublings(adapted: Adapted) -> int:
    """How often the layer's float32 scales must double, so that no weight is clipped by more than rounding moves it."""
    growth = 1.0
    for name, dim in weight_dims(adapted.layer).items():
        for old, new in zip(_matrices(adapted.layer.get_parameter(name)), _matrices(adapted.weight(name)), strict=True):
            parts = canonical_parts(old)
            format, units = parts.format, parts.row_scales
            if format.scale_type == "e8m0":
                continue
            if units is None:
                units = parts.scales.repeat_interleave(format.block_rows, 0).repeat_interleave(format.block_cols, 1)
            new = new.movedim(dim, -1)
            largest = format.element.max * (torch.finfo(format.scale_dtype).max if format.has_global_scale else 1)
            needed = (new.abs() / units[: len(new), : new.shape[1]]).nan_to_num().amax() / largest
            growth = max(growth, float(needed) / (1 + 2.0 ** -(format.element.mantissa_bits + 3)))
    return math.ceil(math.log2(growth))


def _erasing_formats(layers: dict[str, Adapted]) -> list[str]:
    """Those in which a dense merge would round back to the old weights, tried on a corner of some layers."""
    corners = []
    for adapted in list(layers.values())[:: len(layers) // _PROBED_LAYERS + 1]:
        name = adapted.adapted_names()[0]
        packed, dim = _matrices(adapted.layer.get_parameter(name))[0], weight_dims(adapted.layer)[name]
        new, old = (
            each.movedim(dim, -1)[:_PROBED_ROWS] for each in (_matrices(adapted.weight(name))[0], values_of(packed))
        )
        scales = canonical_parts(packed).row_scales
        corners.append((new, old, adapted.stored_format(name), None if scales is None else scales[:_PROBED_ROWS]))

    def rounded(format: str, values: Tensor, own_format: str, scales: Tensor | None) -> Tensor:
        is_own = format == own_format and scales is not None and bool((scales > 0).all())
        return quantize(values, format, scale=scales if is_own else None).dequantize(torch.float32)

    formats = {own for _, _, own, _ in corners}
    if any(FORMATS[each].scale_type == "e8m0" for each in formats):  # a wider MX format holds a narrower one's values
        formats |= {name for name, each in FORMATS.items() if each.scale_type == "e8m0"}
    return sorted(
        format
        for format in formats
        if share_lost((new, old, rounded(format, new, own, scales)) for new, old, own, scales in corners) > 0.5
    )


def _refusal(report: MergeReport, has_samples: bool) -> UnsupportedError:
    return UnsupportedError(
        f"rounding would lose {max(report.lost, 0):.0%} of the adapter's effect, and leave the output "
        f"{report.distance:.0%} as far off as no adapter does; nothing was changed. Give "
        f"{'more' if has_samples else 'the training data as'} samples, keep the adapter apart, merge with dense=True, "
        "or train after narrowcast.quantization_aware"
    )


def _wrapper_classes() -> Any:
    peft = require("peft", "peft")
    return peft.tuners.tuners_utils.BaseTunerLayer | peft.utils.other.AuxiliaryTrainingWrapper


def _unloaded(model: nn.Module) -> nn.Module:
    """What `merge_and_unload` does for a PeftModel."""
    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, _wrapper_classes()):
            if hasattr(layer, "unload_and_optionally_merge_module"):
                bare = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                layer.merge()
                bare = layer.get_base_layer()
            model.set_submodule(name, bare)
    del model.peft_config
    vars(model).pop("_hf_peft_config_loaded", None)
    return model
