"""narrowcast.load_into"""

import os
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import dialects
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.files import locate
from narrowcast.checkpoints.reading import beside
from narrowcast.errors import ArgumentTypeError, CheckpointError
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS
from narrowcast.models.packed import attach_kv_scale
from narrowcast.models.smoothed import attach_smoothing
from narrowcast.models.weights import is_input_scale, owner_of, weight_dims
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.weights.finishing import ModuleT, finish
from narrowcast.weights.packing import attach_transforms
from narrowcast.weights.recipes import RecipeChooser
from narrowcast.weights.sources import Source, sources_of, tie_roots, unused_names, with_ties
from narrowcast.weights.stream import install, stream

_KV_SCALES = (".k_scale", ".v_scale", ".q_scale", ".prob_scale")


def load_into(
    model: ModuleT,
    source: str | os.PathLike[str] | Mapping[str, Tensor],
    activations: str | None = "auto",
    *,
    strict: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
) -> ModuleT:
    """Load a checkpoint into any module, in place, and return it. Linear layers and stacked experts stay packed.

    `source` is what `load_tensors` takes, or what it returns; only the former has activation recipes.
    Each tensor goes to its parameter's device and dtype, or to the CPU if that is on meta. Unless
    `strict` is False, the names must match both ways. An error leaves the model unchanged, and the model
    never shares memory with `source`.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    chooser = RecipeChooser(activations)
    if isinstance(source, Mapping):
        contents = Contents(_checked_mapping(source))
    else:
        contents = dialects.read(locate(source, may_be_file=True, revision=revision, subfolder=subfolder))
    state = {key: own for key, own in model.state_dict(keep_vars=True).items() if not is_input_scale(model, key)}
    _take_input_scales(contents, state)
    for name in list(contents.kv_scales):
        contents.reclaim(name, state.get(name))
    for name in contents.packed.keys() & state.keys():
        contents.tensors[name] = _unpadded(contents.tensors[name], state[name].shape)
    given = {key: source for key, source in sources_of(model, contents).items() if key in state}
    spare = {name: contents.tensors[name] for name in unused_names(contents, *given.values())} | contents.kv_scales
    sources = _fitted(model, state, given)
    modules = dict(model.named_modules(remove_duplicate=False))
    kv_scales = [name for name in spare if name.endswith(_KV_SCALES) and name.rpartition(".")[0] in modules]
    missing, unknown = [key for key in state if key not in sources], spare.keys() - kv_scales
    if strict and (missing or unknown):
        raise CheckpointError(f"the checkpoint lacks {missing[0]}" if missing else f"the model has no {min(unknown)}")

    # All that can fail, running out of memory too, comes before anything changes.
    transforms = {key: source.transforms() for key, source in sources.items()}
    packed = {key: source for key, source in sources.items() if source.format}
    copies = [
        weight._replace(tensor=_copied(weight.tensor, state[weight.keys[0]]))
        for weight in stream(packed, {}, with_recipes=chooser.wants_recipes)
    ]
    while copies:
        install(model, copies.pop(), chooser)
    for weight in stream({key: source for key, source in sources.items() if key not in packed}, {}):
        install(model, weight._replace(tensor=_assigned(state[weight.keys[0]], weight.tensor)), chooser)
    for key, found in transforms.items():
        module, leaf = owner_of(model, key)
        unheld = {name: each for name, each in found.items() if key.removesuffix(leaf) + name not in sources}
        attach_transforms(module, unheld)
    for name in kv_scales:
        attach_kv_scale(model, name, spare[name])
    attach_smoothing(model, contents.metadata)
    return finish(model)


def _fitted(model: nn.Module, state: dict[str, Tensor], given: dict[str, Source]) -> dict[str, Source]:
    """Checked, with tied keys filled, and dequantized where the model cannot hold them packed."""
    for key, source in given.items():
        if isinstance(own := state[key], QTensor) and not source.format:
            raise CheckpointError(f"{key} is unquantized, but the model's is {own.format}")
        source.check_shape(own.shape, "the model's has")
    roots = tie_roots(state)
    sources, first = with_ties(given, roots), dict[str, Source]()
    for key, source in sources.items():
        # One parameter under two names can take only one tensor. A packed weight gets a parameter of its own.
        if not source.format and (other := first.setdefault(roots[key], source)) is not source:
            raise CheckpointError(f"{other.key} and {key} differ, but are one tied parameter in the model")
    for key in [key for key, source in sources.items() if source.format and not _stays_packed(model, key, sources)]:
        own, kind = state[key], type(owner_of(model, key)[0]).__name__
        if isinstance(own, QTensor):
            raise CheckpointError(f"{key} is quantized in the model, so the checkpoint must have all of that layer so")
        warnings.warn(f"{key} belongs to a {kind}, so it is dequantized", stacklevel=3)
        values = sources[key].packed().dequantize(own.dtype if own.dtype in PLAIN_FORMATS else None)
        sources[key] = Source(model, key, Contents(sources[key].contents.tensors | {key: values}), [key])
    return sources


def _checked_mapping(source: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in source.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_meta:
            raise CheckpointError(f"{name} is on the meta device, so it has no values to load")
    return dict(source)


def _take_input_scales(contents: Contents, state: dict[str, Tensor]) -> None:
    """A quantized model's state dict has them, but not the format that would make them a recipe."""
    scales = {beside(name, "activation_scale") for name in contents.packed}
    for name in scales - state.keys():
        contents.tensors.pop(name, None)


def _copied(weight: Tensor, own: Tensor) -> QTensor:
    assert isinstance(weight, QTensor)
    device = weight.device if own.is_meta else own.device
    parts = canonical_parts(weight).map(lambda part: part.to(device, copy=True, memory_format=torch.contiguous_format))
    return wrap(parts, weight.block_dim, own.dtype if own.dtype in PLAIN_FORMATS else weight.dtype)


def _stays_packed(model: nn.Module, key: str, sources: dict[str, Source]) -> bool:
    """A set of experts needs both its weights packed."""
    module, name = owner_of(model, key)
    dims = weight_dims(module)
    needed = (sources.get(key.removesuffix(name) + each) for each in dims)
    tensors = (source and source.contents.tensors[source.names[0]] for source in needed)
    return name in dims and all(isinstance(each, QTensor) and each.block_dim in (-1, dims[name]) for each in tensors)


def _unpadded(weight: Tensor, shape: torch.Size) -> Tensor:
    """ComfyUI pads a weight with zeros to whole blocks, and does not record its shape."""
    if isinstance(weight, QTensor) and len(shape) == 2 and weight.shape != shape:
        (rows, cols), block = shape, FORMATS[weight.format].block_cols
        if weight.shape == (rows + -rows % block, cols + -cols % block):
            values = weight.dequantize()
            if not values[rows:].any() and not values[:, cols:].any():
                return weight[:rows, :cols].clone()
    return weight


def _assigned(own: Tensor, values: Tensor) -> Tensor:
    """`own` with these values: in place, unless it has no memory."""
    if not own.is_meta:
        own.detach().copy_(values)
        return own
    return values.to(own.dtype, copy=True)
