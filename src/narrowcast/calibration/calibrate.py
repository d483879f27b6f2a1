"""narrowcast.calibrate"""

from __future__ import annotations

import itertools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowcast.calibration import budget, kv_scales, sensitivity
from narrowcast.calibration.copies import shallow_copy
from narrowcast.calibration.distilling import distill
from narrowcast.calibration.fitting import Choice, Fit, install
from narrowcast.calibration.folds import DenseModel, Fold, Rescaling, rescalings_of
from narrowcast.calibration.journal import Journal, description_of
from narrowcast.calibration.samples import (
    TOKENS_A_BATCH,
    Batch,
    batches_of,
    enough_tokens,
    leaves_of,
    read_samples,
    row_length,
)
from narrowcast.calibration.smoothing import smoothing_factors
from narrowcast.calibration.tokenizing import Samples
from narrowcast.calibration.walk import Walk
from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.checkpoints.rotations import sylvester
from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import FORMATS, get_format
from narrowcast.models.adapter_guards import note_erasing_formats
from narrowcast.models.experts import expert_weights
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import attach_kv_scale
from narrowcast.models.smoothed import record_smoothing
from narrowcast.models.weights import weight_names
from narrowcast.targets import usable_device
from narrowcast.tensor import QTensor, check_plain_dtype
from narrowcast.weights.finishing import ModuleT, finish
from narrowcast.weights.packing import can_quantize_inputs, warn_of_plain_inputs
from narrowcast.weights.planning import DEFAULT_SKIP, chosen_layers
from narrowcast.weights.progress import Progress, progress_bar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

RECIPES = ("default", "thorough", "distill")
DEFAULT_WIDER = ("fp8_e4m3:row",)  # the one that vLLM serves beside FP4
_KV_FORMAT = "fp8_e4m3:tensor"  # the one that checkpoints can describe
_ROTATED_BLOCK = 32  # MX's own
_USUAL_STEPS, _LEAST_STEPS = 512, 256
_HELD_OUT_SHARE, _MOST_HELD_OUT = 16, 32
# Before distillation. On SmolLM2 these take a quarter off the KL of the usual 16,384, far more than training does.
_TOKENS_FOR_ROUNDING = 2**17

logger = logging.getLogger("narrowcast")


class _Job(NamedTuple):
    formats: list[str]
    activations: str | None
    bits: float | None
    recipe: str
    smooth: bool
    rotate: bool
    steps: int  # of distillation


def calibrate(
    model: ModuleT,
    format: str,
    samples: Samples,
    activations: str | None = None,
    bits: float | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    recipe: str = "default",
    steps: int | None = None,
    smooth: bool | None = None,
    rotate: bool = False,
    kv_cache: str | None = None,
    skip: Iterable[str] | None = DEFAULT_SKIP,
    wider: Sequence[str] = DEFAULT_WIDER,
    device: torch.device | str | None = None,
    resume: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ModuleT:
    """Quantize a dense model in place, as `quantize_model` does, but so that its outputs on `samples` change least.

    `samples` is token ids, or keyword dictionaries for the model's forward. With a `tokenizer` it may be texts,
    conversations, a `datasets` object or a file's Path. `activations` is a format for the layers' inputs, and
    `kv_cache` one for attention's keys and values; each gets its static scales. `bits` is a mean size a weight: the
    layers that gain most take one of the `wider` formats. The "thorough" `recipe` also weighs each layer's outputs by
    their effect on the model's, and "distill" does so on more text and then trains against the dense model, for so
    many `steps`. `smooth` evens out the channels of the layers' inputs, which also rescales norms; by default it is on
    for 4-bit activations. `rotate` has each nn.Linear mix blocks of its input by a Hadamard matrix as it runs.

    With `device`, the work is done there a layer at a time, and the model stays where it is. Finished layers are kept
    in the folder `resume`, and the same call takes them from there. `progress` gets the steps done and their total, in
    place of the progress bar. On an error, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    formats, activations, kv_cache = checked_settings(format, activations, bits, recipe, kv_cache, wider)
    device = None if device is None else usable_device(device)
    inner: nn.Module = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if steps is not None and (recipe != "distill" or type(steps) is not int or steps < 1):
        raise ArgumentError(f"steps is a positive number of steps for recipe='distill', not {steps!r} for {recipe!r}")
    layers = dense_layers(inner, skip)
    rows = read_samples(inner, samples, tokenizer, tokens_wanted(inner, layers, recipe, steps))
    batches, training, held_out = (
        _split(inner, layers, rows) if recipe == "distill" else (batches_of(inner, rows), [], [])
    )
    steps = steps or (max(_LEAST_STEPS, len(training)) if training else 0)
    if bits is not None:
        budget.check_budget(layers, formats[0], bits)
    if kv_cache is not None:
        kv_scales.attention_names(inner)
    if activations is not None:
        warn_of_plain_inputs(layers)
    if others := [name for name, layer in layers.items() if not input_dim(layer) and not expert_weights(layer)]:
        warnings.warn(
            f"{others[0]} and its like are rounded by their weights alone: {type(layers[others[0]]).__name__} lacks "
            "transformers' experts interface",
            stacklevel=2,
        )

    if any(hasattr(module, "base_layer") for module in inner.modules()):  # which would be taken for a fold's part
        if smooth:
            raise ArgumentError("a model with adapters cannot be smoothed; merge them first, or add them afterwards")
        smooth = False
    if smooth is None:
        is_narrow = activations is not None and FORMATS[activations].element.bits == 4
        smooth = is_narrow and any(map(can_quantize_inputs, layers.values()))
    job = _Job(formats, activations, bits, recipe, bool(smooth), rotate, steps)
    work = device or next(inner.parameters()).device
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(work.type, enabled=False):
        journal = None
        if resume is not None:
            decisive = (job, list(layers), [*map(list, batches)], batches, training, held_out, description_of(inner))
            dense = DenseModel(inner, layers, device)
            journal = Journal(Path(resume).expanduser(), leaves_of(decisive), dense.run(dense.hollow({}), batches[0]))
        with progress_bar("Calibrating", progress) as report:
            walk = _planned_walk(inner, layers, batches, job, device, journal, report)
            cache_scales = walk.run(inner, batches, device, kv_cache)
            _share_activation_scales(layers, walk.fits)
            trained = distill(inner, walk, training, held_out, steps, work, walk.advance) if steps else {}
        _commit(inner, walk)
        for key, tensor in trained.items():
            inner.get_parameter(key).data = tensor.to(inner.get_parameter(key).device)
    for key, scale in cache_scales.items():
        attach_kv_scale(inner, key, scale)
    note_erasing_formats(inner, [])
    return finish(model)


def tokens_wanted(
    model: nn.Module, layers: dict[str, nn.Module], recipe: str, steps: int | None, length: int | None = None
) -> int:
    """Of a file or a dataset."""
    for_rounding = enough_tokens(layers.values(), row_length(model, length))
    return (
        max(for_rounding, _TOKENS_FOR_ROUNDING, (steps or _USUAL_STEPS) * TOKENS_A_BATCH)
        if recipe == "distill"
        else for_rounding
    )


def _split(
    model: nn.Module, layers: dict[str, nn.Module], samples: Sequence[Tensor | Batch]
) -> tuple[list[Batch], list[Batch], list[Batch]]:
    """Batches for rounding, for distillation, and to judge that. The first are some of the second."""
    if len(samples) < 2:
        raise ArgumentError("distillation holds some samples out, so it needs at least two")
    # The last ones, and not one in so many: neighbours are parts of one text, so learning one by heart helps the next.
    end = len(samples) - min(math.ceil(len(samples) / _HELD_OUT_SHARE), _MOST_HELD_OUT)
    training, held_out = samples[:end], samples[end:]
    counts = itertools.accumulate(len(each) if isinstance(each, Tensor) else TOKENS_A_BATCH for each in training)
    wanted = max(_TOKENS_FOR_ROUNDING, tokens_wanted(model, layers, "thorough", None))
    first = training[: 1 + sum(count < wanted for count in counts)]
    return batches_of(model, first), batches_of(model, training), batches_of(model, held_out)


def _planned_walk(
    model: nn.Module,
    layers: dict[str, nn.Module],
    batches: list[dict[str, Any]],
    job: _Job,
    device: torch.device | None,
    journal: Journal | None,
    report: Progress,
) -> Walk:
    """With each layer's formats, what the backward pass found, and the layers that an earlier run finished."""
    fits = {name: fit for name in layers if journal is not None and (fit := journal.read_fit(name))}
    if fits:
        logger.info("resuming: %d of %d layers are done", len(fits), len(layers))
    stored = None if journal is None else journal.read("formats")
    is_thorough = job.recipe != "default" and len(fits) < len(layers)
    needs_gradients = is_thorough or (job.bits is not None and stored is None)
    done, total = itertools.count(len(fits) + 1), len(layers) + needs_gradients * len(batches) + job.steps

    def advance() -> None:
        report(next(done), total)

    found = sensitivity.measure(model, layers, batches, device, is_thorough, advance) if needs_gradients else {}
    chosen: dict[str, str] = dict.fromkeys(layers, job.formats[0]) if stored is None else stored[1]
    if job.bits is not None and stored is None:
        offers = {name: _offers(layer, job) for name, layer in layers.items()}
        chosen = budget.spend(layers, {name: each.loss() for name, each in found.items()}, offers, job.bits)
        if journal is not None:
            journal.write("formats", {}, chosen)
    choices = {name: _choice(layer, chosen[name], job) for name, layer in layers.items()}
    factors = _factors(DenseModel(model, layers, device), batches, journal) if job.smooth else {}
    rescalings = rescalings_of(factors)
    for name in layers if job.rotate else ():
        if _can_rotate(layers[name]):
            rescalings[name] = rescalings.get(name, Rescaling())._replace(rotation=sylvester(_ROTATED_BLOCK))
    return Walk(layers, choices, rescalings, fits, found, journal, advance)


def _can_rotate(layer: nn.Module) -> bool:
    """Its own hooks might expect the input as it was."""
    is_plain = isinstance(layer, nn.Linear) and can_quantize_inputs(layer) and not layer._forward_pre_hooks
    return is_plain and layer.get_parameter("weight").shape[1] % _ROTATED_BLOCK == 0


def _factors(dense: DenseModel, batches: list[dict[str, Any]], journal: Journal | None) -> dict[Fold, Tensor]:
    """Smoothing's. A resumed run must use those that its finished layers were rounded with."""
    if journal is not None and (stored := journal.read("smoothing")):
        tensors, readers = stored
        return {Fold(source, tuple(readers[source]), len(each)): each for source, each in tensors.items()}
    factors = smoothing_factors(dense, batches)
    logger.info(
        "smoothing the inputs of %d of %d layers", sum(len(fold.readers) for fold in factors), len(dense.layers)
    )
    if journal is not None:
        readers = {fold.source: fold.readers for fold in factors}
        journal.write("smoothing", {fold.source: each for fold, each in factors.items()}, readers)
    return factors


def checked_settings(
    format: str, activations: str | None, bits: float | None, recipe: str, kv_cache: str | None, wider: Sequence[str]
) -> tuple[list[str], str | None, str | None]:
    """The full names of the weights' formats, narrowest first, and of the activations' and the cache's."""
    formats = [get_format(each).name for each in (format, *([wider] if isinstance(wider, str) else wider))]
    if recipe not in RECIPES:
        raise ArgumentError(f"recipe must be one of {', '.join(RECIPES)}, not {recipe!r}")
    if bits is not None and (isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf):
        raise ArgumentError(f"bits must be a positive number such as 5.5, not {bits!r}")
    activations, kv_cache = (None if each is None else get_format(each).name for each in (activations, kv_cache))
    if kv_cache not in (None, _KV_FORMAT):
        raise ArgumentError(
            f"kv_cache must be fp8_e4m3, the only one with static scales in checkpoints, not {kv_cache}"
        )
    return formats if bits is not None else formats[:1], activations, kv_cache


def dense_layers(model: nn.Module, skip: Iterable[str] | None) -> dict[str, nn.Module]:
    layers = chosen_layers(model, skip)
    if not layers:
        raise ArgumentError(f"{type(model).__name__} has no linear layer to quantize")
    if offloaded := [name for name, each in model.named_parameters() if each.is_meta or hasattr(each, "placements")]:
        raise ArgumentError(
            f"{offloaded[0]} is offloaded, sharded or on the meta device; load the model on the CPU, and give `device`"
        )
    for name, layer in layers.items():
        for weight in (layer._parameters.get(each) for each in weight_names(layer)):
            if weight is None or isinstance(weight, nn.UninitializedParameter):
                raise ArgumentError(f"{name} has a computed or uninitialized weight; make it a parameter, or skip it")
            if isinstance(weight, QTensor):
                raise ArgumentError(f"{name} is already {weight.format}; this starts from the dense model")
            check_plain_dtype(f"the weight of {name}", weight.dtype)
            if not weight.numel() or not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
                raise ArgumentError(f"the weight of {name} is empty, or holds a NaN or an infinity")
    return layers


def _offers(layer: nn.Module, job: _Job) -> Sequence[str]:
    """vLLM runs FP8 experts only with quantized inputs, but MXFP8 experts either way."""
    if job.activations is None and not input_dim(layer) and tuple(job.formats[1:]) == DEFAULT_WIDER:
        return job.formats[0], "mxfp8"
    return job.formats


def _choice(layer: nn.Module, format: str, job: _Job) -> Choice:
    """A layer with wider weights gets the 8-bit inputs that chips multiply them with."""
    if job.activations is None or not can_quantize_inputs(layer):
        return Choice(format, None)
    if format == job.formats[0]:
        return Choice(format, job.activations)
    return Choice(format, "mxfp8" if FORMATS[format].scale_type == "e8m0" else "fp8_e4m3:row")


def _share_activation_scales(layers: dict[str, nn.Module], fits: dict[str, Fit]) -> None:
    """Fused layers need one. They differ only where the inputs do, as in cross-attention."""
    for group in fused_groups(name for name, layer in layers.items() if input_dim(layer)):
        scales = [scale.cpu() for name in group if (scale := fits[name]["weight"].activation_scale) is not None]
        for name in group if scales else ():
            fits[name]["weight"] = fits[name]["weight"]._replace(activation_scale=torch.stack(scales).amax())


def _commit(model: nn.Module, walk: Walk) -> None:
    modules = {name: model.get_submodule(name) for name in [*walk.layers, *walk.rescalings]}
    before = {name: shallow_copy(module) for name, module in modules.items()}
    try:
        for name, module in modules.items():
            if name in walk.rescalings:
                inputs, outputs, _ = rescaling = walk.rescalings[name]
                record_smoothing(rescaling.apply(module), inputs, outputs)
            if name in walk.layers:
                install(module, walk.fits.pop(name), walk.choices[name], next(module.parameters()).device)
    except BaseException:  # such as running out of memory
        for name, module in modules.items():
            module.__class__, module.__dict__ = type(before[name]), vars(before[name])
        raise
    for name, rescaling in walk.rescalings.items():  # last, as `before` shares the modules' hooks
        rescaling.attach(modules[name])
