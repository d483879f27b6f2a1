"""narrowcast.quantize_model"""

from collections.abc import Iterable

import torch
from torch import nn

from narrowcast.checkpoints.contents import Contents
from narrowcast.compat.accelerate_internals import is_hooked
from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import get_format
from narrowcast.formats.scale_rules import check_rule
from narrowcast.formats.surgery import by_row_format
from narrowcast.models.weights import Rounding, owner_of
from narrowcast.ops.compute import checked_compute
from narrowcast.targets import usable_device
from narrowcast.tensor import QTensor, check_plain_dtype
from narrowcast.weights.finishing import ModuleT, finish
from narrowcast.weights.packing import warn_of_plain_inputs
from narrowcast.weights.planning import DEFAULT_SKIP, Formats, planned_formats, planned_roundings
from narrowcast.weights.progress import Progress, progress_bar
from narrowcast.weights.recipes import RecipeChooser
from narrowcast.weights.sources import own_sources, tie_roots, with_ties
from narrowcast.weights.stream import Place, Weight, install, stream


def quantize_model(
    model: ModuleT,
    format: str | None,
    activations: str | None = None,
    skip: Iterable[str] | None = DEFAULT_SKIP,
    *,
    formats: Formats | None = None,
    scale_rule: str | None = None,
    device: torch.device | str | None = None,
    fuse: bool = False,
    compute: str | None = None,
    progress: Progress | None = None,
) -> ModuleT:
    """Quantize every linear layer and every set of transformers' experts, in place, and return the model.

    `skip` names modules to leave alone, with all inside them: by whole dotted components
    ("lm_head", "layers.0", "mlp.gate"), with shell wildcards allowed. `formats` gives modules named
    in the same way another format, or None; it wins over `skip`, and a later entry over an earlier
    one. An embedding is quantized only if `formats` names it.

    With `device`, each weight is quantized there and the model follows, so the device never holds the
    dense model. `scale_rule` is for the weights. `fuse` runs q, k and v as one matmul, and gate and up
    as another. `progress` is called with the number of layers done and their total, in place of the
    progress bar. An error leaves the model as it was.

    `compute` is as in `linear`, for all the model's quantized layers; with no format, it is all that changes.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    compute = checked_compute(compute)
    if not formats and (format or not compute):
        check_rule(get_format(format), scale_rule)  # type: ignore[arg-type]
    chooser = RecipeChooser(None if activations is None else get_format(activations).name, may_be_format=True)
    planned = planned_formats(model, format, skip, formats)
    roundings = planned_roundings(model, planned, scale_rule)
    for key, rounding in roundings.items():
        _check_weight(model, key, rounding.format)
    if device is not None:
        _check_can_move(model, torch.device(device))
    if activations is not None:
        warn_of_plain_inputs({name: model.get_submodule(name) for name in planned})

    with progress_bar("Quantizing", progress) as report:
        staged = _staged(model, roundings, None if device is None else torch.device(device), report)
    while staged:
        weight, home = staged.pop()
        install(model, weight._replace(tensor=weight.tensor.to(home)), chooser)
    return finish(model, compute, device, fuse)


def _staged(
    model: nn.Module, roundings: dict[str, Rounding], device: torch.device | None, report: Progress
) -> list[tuple[Weight, torch.device]]:
    """Every quantized weight and the device that it is for, made before the model changes."""
    own = Contents({key: model.get_parameter(key) for key in roundings})
    sources = with_ties(own_sources(own, model), tie_roots(own.tensors))
    last_keys = set({key.rpartition(".")[0]: key for key in roundings}.values())  # of each layer
    staged, done = [], 0
    for weight in stream(sources, roundings, lambda key: Place(device)):
        old, new = own.tensors[weight.keys[0]], weight.tensor
        # A GPU that holds the dense model may have no room for the packed one beside it.
        shares_a_gpu = new is not old and new.device == old.device and not new.is_meta
        staged.append((weight._replace(tensor=new.cpu()) if shares_a_gpu else weight, new.device))
        if count := len(last_keys.intersection(weight.keys)):
            report(done := done + count, len(last_keys))
    return staged


def _check_weight(model: nn.Module, key: str, format: str) -> None:
    (layer, weight_name), name = owner_of(model, key), key.rpartition(".")[0] or "the model"
    weight = dict(layer.named_parameters(recurse=False, remove_duplicate=False)).get(weight_name)
    if weight is None or isinstance(weight, nn.UninitializedParameter):
        raise ArgumentError(f"{name} has a computed or uninitialized weight; make it a plain parameter, or skip it")
    if isinstance(weight, QTensor) and weight.format not in (format, by_row_format(get_format(format)).name):
        raise ArgumentError(f"{name} is already {weight.format}; going on to {format} would round it twice")
    if weight.is_meta and is_hooked(layer):
        raise ArgumentError(f"{name} is offloaded; quantize the model as it loads, with narrowcast.load")
    if getattr(layer, "max_norm", None) is not None:
        raise ArgumentError(f"{name} rescales its weight as it runs (max_norm), so it cannot be quantized")
    check_plain_dtype(f"the weight of {name}", weight.dtype)


def _check_can_move(model: nn.Module, device: torch.device) -> None:
    if device.type == "meta":
        return
    usable_device(device)
    if empty := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]:
        raise ArgumentError(f"{empty[0]} is on the meta device, so it has no values to move to {device}")
