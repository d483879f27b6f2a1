"""narrowcast.load_into"""

import os
import warnings
from collections.abc import Hashable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import dialects, stacks
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents
from narrowcast.checkpoints.files import locate
from narrowcast.checkpoints.reading import beside
from narrowcast.errors import ArgumentTypeError, CheckpointError
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS
from narrowcast.models.linear import input_dim, scale_input
from narrowcast.models.packed import attach_kv_scale, set_origin
from narrowcast.models.weights import weight_dims
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.weights.finishing import ModuleT, finish
from narrowcast.weights.packing import pack_weight, warn_of_plain_inputs
from narrowcast.weights.parameters import as_parameter, is_input_scale, owner_of
from narrowcast.weights.recipes import RecipeChooser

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
    for stack, matrices in stacks.separate_experts(contents.tensors).items():
        if stack in state and stack not in contents.tensors and matrices[0] not in state:
            stacks.join(contents, stack, owner_of(model, stack)[0])
    _take_input_scales(contents, state)
    for name in list(contents.kv_scales):
        contents.reclaim(name, state.get(name))
    offered = contents.tensors
    tensors = {
        name: _fitted(name, as_parameter(model, name, tensor), state[name])
        for name, tensor in offered.items()
        if name in state
    }
    spare = {name: tensor for name, tensor in offered.items() if name not in state} | contents.kv_scales
    factors = {name: spare.pop(name) for name in list(spare) if _is_input_factor(name, tensors)}
    modules = dict(model.named_modules(remove_duplicate=False))
    kv_scales = {name: spare.pop(name) for name in list(spare) if _is_kv_scale(name, modules)}
    _check_ties(tensors, state)
    given = {id(state[name]): tensor for name, tensor in tensors.items()}
    tensors = {name: tensors.get(name, given[id(own)]) for name, own in state.items() if id(own) in given}  # tied
    missing = [name for name in state if name not in tensors]
    if strict and (missing or spare):
        raise CheckpointError(f"the checkpoint lacks {missing[0]}" if missing else f"the model has no {min(spare)}")

    made: dict[Hashable, Tensor] = {}
    plain: dict[int, Tensor] = {}
    packed = {key for key in tensors if _stays_packed(owner_of(model, key)[0], key, tensors)}
    if stuck := [key for key in tensors if isinstance(state[key], QTensor) and key not in packed]:
        raise CheckpointError(f"{stuck[0]} is quantized in the model, so the checkpoint must have all of that layer so")
    for key in packed:  # copied before anything changes, in case memory runs out
        if (id(state[key]), id(tensors[key])) not in made:
            made[id(state[key]), id(tensors[key])] = _copied(cast(QTensor, tensors[key]), state[key])
    for key, tensor in tensors.items():
        (module, name), own = owner_of(model, key), state[key]
        if key in packed:
            weight = cast(QTensor, made[id(own), id(tensor)])
            device = weight.device
            recipe = contents.recipes.get(key) if chooser.wants_recipes else None
            running = chooser.running(
                recipe, "linear" if input_dim(module) else "grouped_linear", weight.format, device
            )
            if running[0] is not None:
                warn_of_plain_inputs({key.rpartition(".")[0]: module})
            pack_weight(module, name, weight, *running)
            set_origin(module, name, weight.format, recipe)
            made[id(own), id(tensor)] = getattr(module, name)
            continue
        if isinstance(tensor, QTensor):
            warnings.warn(f"{key} belongs to a {type(module).__name__}, so it is dequantized", stacklevel=2)
            tensor = tensor.dequantize(own.dtype if own.dtype in PLAIN_FORMATS else None)
        if id(own) not in plain:
            plain[id(own)] = _assigned(own, tensor)
        setattr(module, name, plain[id(own)])
    for key, tensor in factors.items():
        attach_input_factors(owner_of(model, key)[0], tensor)
    for key, tensor in kv_scales.items():
        attach_kv_scale(model, key, tensor)
    return finish(model)


def attach_input_factors(layer: nn.Module, factors: Tensor) -> None:
    """Make a linear layer multiply its input by these first."""
    name, weight = INPUT_FACTORS[1:], layer.get_parameter("weight")
    if not hasattr(layer, name):
        layer.register_forward_pre_hook(scale_input)
    device = factors.device if weight.is_meta else weight.device
    layer.register_buffer(name, factors[: weight.shape[input_dim(layer) or -1]].to(device, copy=True))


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


def _copied(weight: QTensor, own: Tensor) -> QTensor:
    device = weight.device if own.is_meta else own.device
    parts = canonical_parts(weight).map(lambda part: part.to(device, copy=True, memory_format=torch.contiguous_format))
    return wrap(parts, weight.block_dim, own.dtype if own.dtype in PLAIN_FORMATS else weight.dtype)


def _stays_packed(module: nn.Module, key: str, tensors: dict[str, Tensor]) -> bool:
    """A set of experts needs both its weights packed."""
    name, names = key.rpartition(".")[2], weight_dims(module)
    dim = names.get(name)
    weights = (tensors.get(key.removesuffix(name) + each) for each in names)
    return name in names and all(isinstance(weight, QTensor) and weight.block_dim == dim for weight in weights)


def _check_ties(tensors: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    """One parameter under two names can take only one tensor. A packed weight gets a parameter of its own."""
    first: dict[int, str] = {}
    for name in [name for name, tensor in tensors.items() if not isinstance(tensor, QTensor)]:
        other = first.setdefault(id(state[name]), name)
        if other != name and not torch.equal(tensors[name], tensors[other].to(tensors[name])):
            raise CheckpointError(f"{other} and {name} differ, but are one tied parameter in the model")


def _is_kv_scale(name: str, modules: dict[str, nn.Module]) -> bool:
    return name.endswith(_KV_SCALES) and name.rpartition(".")[0] in modules


def _is_input_factor(name: str, tensors: dict[str, Tensor]) -> bool:
    return name.endswith(INPUT_FACTORS) and f"{name.removesuffix(INPUT_FACTORS)}.weight" in tensors


def _fitted(name: str, tensor: Tensor, own: Tensor) -> Tensor:
    """ComfyUI pads a weight with zeros to whole blocks, and does not record its shape."""
    if isinstance(own, QTensor) and not isinstance(tensor, QTensor):
        raise CheckpointError(f"{name} is unquantized, but the model's is {own.format}")
    if tensor.shape == own.shape:
        return tensor
    if isinstance(tensor, QTensor) and own.ndim == 2:
        (rows, cols), block = own.shape, FORMATS[tensor.format].block_cols
        if tensor.shape == (rows + -rows % block, cols + -cols % block):
            values = tensor.dequantize()
            if not values[rows:].any() and not values[:, cols:].any():
                return tensor[:rows, :cols].clone()
    raise CheckpointError(f"{name} has shape {tuple(tensor.shape)}, but the model's has {tuple(own.shape)}")


def _assigned(own: Tensor, values: Tensor) -> Tensor:
    """`own` with these values: in place, unless it has no memory."""
    if not own.is_meta:
        own.detach().copy_(values)
        return own
    values = values.detach().to(own.dtype, copy=True)
    return nn.Parameter(values, own.requires_grad) if isinstance(own, nn.Parameter) else values
