"""Which layers of a model get which format."""

import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import FORMATS, get_format
from narrowcast.formats.scale_rules import check_rule
from narrowcast.models.adapter_guards import check_keeps_adapter
from narrowcast.models.weights import Rounding, is_from_transformers, weight_dims
from narrowcast.weights.sources import tie_roots

DEFAULT_SKIP = ("lm_head",)
Formats = Mapping[str, str | None]
ROUTERS = ("gate", "router", "shared_expert_gate")


def planned_formats(
    model: nn.Module,
    format: str | None,
    skip: Iterable[str] | None = DEFAULT_SKIP,
    formats: Formats | None = None,
    ties: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """The format of each layer to be quantized, by its name. The arguments are those of `quantize_model`.

    `ties` gives the key that each tied weight is tied to, for a model that has yet to tie them.
    """
    layers = {name: module for name, module in model.named_modules(remove_duplicate=False) if weight_dims(module)}
    planned: dict[nn.Module, str | None] = {}
    if format is not None:
        planned = dict.fromkeys(chosen_layers(model, skip).values(), get_format(format).name)
    routers = _routers(model)
    for pattern, own in checked_formats(formats).items():
        matches = [
            layer
            for name, layer in layers.items()
            if is_named(name, pattern, only_itself=isinstance(layer, nn.Embedding) or layer in routers)
        ]
        if not matches:
            raise ArgumentError(f"formats entry {pattern!r} matches no linear layer, embedding or set of experts")
        planned |= dict.fromkeys(matches, own)
    # An encoder and a decoder each have a module for their one embedding.
    roots = tie_roots(dict(model.named_parameters(remove_duplicate=False)), ties)
    tables = {
        layer: roots.get(f"{name}.weight", name) for name, layer in layers.items() if isinstance(layer, nn.Embedding)
    }
    chosen = {table: planned[layer] for layer, table in tables.items() if layer in planned}
    planned |= {layer: chosen[table] for layer, table in tables.items() if table in chosen and layer not in planned}
    check_keeps_adapter(model, filter(None, planned.values()))
    return {name: own for name, layer in model.named_modules() if (own := planned.get(layer))}


def format_to_apply(present: set[str], format: str | None, subject: object) -> str | None:
    """`format`, unless the weights are in it already."""
    if format is not None and (other := present - {format}):
        raise ArgumentError(f"{subject} is already {min(other)}; going on to {format} would round it twice")
    return None if present else format


def checked_formats(formats: Formats | None) -> dict[str, str | None]:
    if not isinstance(formats, Mapping | None) or not all(isinstance(pattern, str) for pattern in formats or ()):
        raise ArgumentTypeError(f"formats must map layer names to formats, as {{'lm_head': 'mxfp8'}} does: {formats!r}")
    return {pattern: None if own is None else get_format(own).name for pattern, own in (formats or {}).items()}


def checked_patterns(option: str, given: object) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else tuple(given) if isinstance(given, Iterable) else (given,)
    if given is not None and not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentTypeError(f"{option} must be a list of layer names, not {given!r}")
    return () if given is None else patterns


def planned_roundings(model: nn.Module, formats: dict[str, str], rule: str | None) -> dict[str, Rounding]:
    """By each weight's key. The scale rule goes to the formats that have it, which must be at least one."""
    refusals = {format: _refusal(format, rule) for format in formats.values()}
    if refusals and all(refusals.values()):
        raise next(filter(None, refusals.values()))
    by_layer = {model.get_submodule(path): format for path, format in formats.items()}
    return {
        f"{path}.{name}".lstrip("."): Rounding(format, dim, None if refusals[format] else rule)
        for path, layer in model.named_modules(remove_duplicate=False)
        if (format := by_layer.get(layer))
        for name, dim in weight_dims(layer).items()
    }


def _refusal(format: str, rule: str | None) -> ArgumentError | None:
    try:
        check_rule(FORMATS[format], rule)
    except ArgumentError as error:
        return error
    return None


def chosen_layers(model: nn.Module, skip: Iterable[str] | None) -> dict[str, nn.Module]:
    """The linear layers and sets of experts that are neither skipped nor routers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _routers(model)
    for pattern in checked_patterns("skip", skip):
        matches = {module for name, module in modules.items() if is_named(name, pattern)}
        if not matches and pattern not in DEFAULT_SKIP:
            warnings.warn(f"skip entry {pattern!r} matches no module", stacklevel=4)
        skipped |= matches
    kept = {name: module for name, module in model.named_modules() if module not in skipped}
    if odd := [name for name, module in kept.items() if _has_unknown_experts(module)]:
        warnings.warn(
            f"{odd[0]} and its like keep their precision: {type(kept[odd[0]]).__name__} lacks transformers' "
            "experts interface",
            stacklevel=4,
        )
    return {
        name: module for name, module in kept.items() if weight_dims(module) and not isinstance(module, nn.Embedding)
    }


def is_named(name: str, pattern: str, only_itself: bool = False) -> bool:
    """A pattern names a module and all inside it. Embeddings and routers are quantized only if named themselves."""
    return fnmatchcase(f".{name}", f"*.{pattern}") or (not only_itself and fnmatchcase(f".{name}.", f"*.{pattern}.*"))


def _routers(model: nn.Module) -> set[nn.Module]:
    """A few of transformers' are linear layers. They are tiny, and rounding them sends tokens to other experts."""
    routers: set[nn.Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        if children.keys() & {"experts", "input_linear"} and is_from_transformers(module):
            routers.update(each for name in ROUTERS if name in children for each in children[name].modules())
    return routers


def _has_unknown_experts(module: nn.Module) -> bool:
    has_stacks = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    return has_stacks and "Experts" in type(module).__name__ and not weight_dims(module)
