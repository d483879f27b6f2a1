"""Check a checkpoint against the model that its config describes, before any memory is spent on that model."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from narrowcast.checkpoints import limits, stacks
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents
from narrowcast.errors import CheckpointError
from narrowcast.integrations.transformers.tensor_names import FromFiles, Group
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, stored_parts, wrap
from narrowcast.weights.parameters import owner_of

# Tables that older versions of transformers saved and now computes, and scales for a cache that we do not quantize.
_SPARE = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|[qkv]_scale|_extra_state)$")


@contextlib.contextmanager
def bounded_build(tensor_count: int) -> Iterator[None]:
    """Stops this thread's building of a model that has far more modules than its files have tensors."""
    thread, left = threading.get_ident(), limits.SPARE_MODULES + limits.MODULES_A_TENSOR * tensor_count

    def count(*_: Any) -> None:
        nonlocal left
        if threading.get_ident() == thread and (left := left - 1) < 0:
            raise CheckpointError(f"config.json describes a far larger model than the {tensor_count} tensors beside it")

    hooks = nn.modules.module
    with (
        hooks.register_module_module_registration_hook(count),
        hooks.register_module_parameter_registration_hook(count),
    ):
        yield


def fit(model: nn.Module, contents: Contents, names: FromFiles | None = None) -> Contents:
    """Leave in `contents` what the model takes, with experts stacked where only we can do that, and return the rest.

    A missing, misshapen or misplaced tensor is an error. The rest is what the model has no part for, such as
    a head for speculative decoding.
    """
    names = names or FromFiles(model)
    _stack_experts(names, contents)
    for name in list(contents.kv_scales):
        contents.reclaim(name, names.state.get(names.rename(name)[0]))
    groups = names.groups(name for name in contents.tensors if not name.endswith(INPUT_FACTORS))
    given = {made for key in groups if key in names.state for made in _checked(names, key, groups[key], contents)}
    _check_lacks_nothing(model, names.state, given)
    spare = {name: key for key, group in groups.items() if key not in names.state for name in group.patterns}
    _check_are_spare(model, spare)
    for name, weight in contents.packed.items():
        if name not in spare and not weight.codes.is_contiguous():  # a transposed stack, which kernels read slowly
            contents.tensors[name] = wrap(stored_parts(weight).map(Tensor.contiguous), -1, weight.dtype)
    return _taken_out(contents, set(spare))


def _stack_experts(names: FromFiles, contents: Contents) -> None:
    for stack, matrices in stacks.separate_experts(contents.tensors).items():
        key = names.rename(stack)[0]
        if key not in names.state or names.rename(matrices[0])[0] in names.state:
            continue
        if stack in contents.tensors:
            raise CheckpointError(f"{stack} and {matrices[0]} are both {key}")
        stacks.join(contents, stack, owner_of(names.model, key)[0])
        if extra := [name for name in matrices if name in contents.tensors]:
            raise CheckpointError(f"{extra[0]} is one too many: config.json implies {len(names.state[key])} experts")


def _checked(names: FromFiles, key: str, group: Group, contents: Contents) -> list[str]:
    """The parameters that the group fills."""
    tensors, expected = {name: contents.tensors[name] for name in group.patterns}, names.state[key].shape
    first, *others = tensors
    if len(set(map(bool, group.patterns.values()))) > 1 or (others and group.converter is None):
        raise CheckpointError(f"{first} and {others[-1]} are both {key}")
    if group.merges_experts:
        _check_experts(key, group, tensors, tuple(expected))
        return [key]
    if isinstance(tensors[first], QTensor) and group.only_transposes:
        shape, module = tensors[first].shape, owner_of(names.model, key)[0]
        if len(shape) < 2 or isinstance(module, nn.Linear | nn.Embedding) or expected != (*shape[:-2], *shape[:-3:-1]):
            _check_shape(first, shape, expected)
        return [key]
    try:
        made = names.converted_shapes(key, group, tensors)
    except (RuntimeError, ValueError, IndexError, KeyError) as error:
        raise CheckpointError(f"{first} does not make {key}: {error}") from error
    for name in made.keys() & names.state.keys():
        _check_shape(name if group.converter else first, made[name], names.state[name].shape)
    return list(made)


def _check_experts(key: str, group: Group, tensors: dict[str, Tensor], shape: tuple[int, ...]) -> None:
    count, parts, experts = shape[0], len(group.converter.source_patterns), group.by_expert()
    for index in range(min(count, len(experts) + 1)):
        if len(experts.get(index, ())) != parts:
            raise CheckpointError(f"expert {index} of {key} lacks a weight: config.json implies {count} experts")
    if len(experts) > count:
        raise CheckpointError(f"expert {max(experts)} of {key} is one too many: config.json implies {count} experts")
    for name, tensor in tensors.items():
        _check_shape(name, tensor.shape, (*(size // parts for size in shape[1:2]), *shape[2:]))


def _check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != tuple(expected):
        raise CheckpointError(f"{name} has shape {tuple(found)}, but config.json implies {tuple(expected)}")


def _check_lacks_nothing(model: nn.Module, state: dict[str, Tensor], given: set[str]) -> None:
    ties = getattr(model, "all_tied_weights_keys", {})
    filled = {id(state[key]) for key in given & state.keys()}
    sources = {ties.get(key, key) for key in given}
    absent = [key for key in state if ties.get(key, key) not in sources and id(state[key]) not in filled]
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    if missing := [key for key in absent if not any(re.search(pattern, key) for pattern in optional)]:
        raise CheckpointError(f"the checkpoint lacks {min(missing)}")
    computed = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    computed |= {key: state[key] for key in absent}
    if sum(tensor.nbytes for tensor in computed.values()) > limits.COMPUTED_BYTES:
        largest = max(computed, key=lambda name: computed[name].nbytes)
        raise CheckpointError(
            f"config.json asks for tables that no file holds, such as {largest} of shape "
            f"{tuple(computed[largest].shape)}; the limit is {limits.COMPUTED_BYTES:,} bytes"
        )


def _check_are_spare(model: nn.Module, spare: dict[str, str]) -> None:
    """A tensor of a layer that runs would change its result. One of a part that the model lacks would not."""
    declared = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    modules, unknown = dict(model.named_modules(remove_duplicate=False)), []
    for name, key in spare.items():
        if _SPARE.search(key) or key in buffers or any(re.search(each, key) for each in declared):
            continue
        if not _is_speculative(model, key) and _is_in_a_layer(modules, key, getattr(model, "base_model_prefix", "")):
            raise CheckpointError(f"{name} is in the checkpoint, but config.json's model has no such layer or weight")
        unknown.append(name)
    if unknown:
        warn(f"the model does not use {min(unknown)} and its like ({len(unknown)} in all); saving keeps them")


def _is_in_a_layer(modules: dict[str, nn.Module], key: str, prefix: str) -> bool:
    for path in (key.split("."), [prefix, *key.split(".")], key.removeprefix(f"{prefix}.").split(".")):
        for owner in (modules.get(".".join(path[:count])) for count in range(1, len(path))):
            if isinstance(owner, nn.ModuleList) or (owner is not None and owner._parameters and not owner._modules):
                return True
    return False


def _is_speculative(model: Any, key: str) -> bool:
    """Whether it is of a layer for multi-token prediction; those are numbered on from the model's own."""
    found = re.search(r"layers\.(\d{1,9})\.", key)
    if found is None or not hasattr(getattr(model, "config", None), "get_text_config"):
        return False
    config = model.config.get_text_config()
    counts = (getattr(config, name, 0) for name in ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"))
    count = max((each for each in counts if isinstance(each, int)), default=0)
    return count > 0 and bool(0 <= int(found[1]) - config.num_hidden_layers < count)


def _taken_out(contents: Contents, spare: set[str]) -> Contents:
    layers = {name.removesuffix(".weight") for name in spare}
    attentions = {layer.rpartition(".")[0] for layer in layers if layer.endswith(".o_proj")}
    factors = {layer + INPUT_FACTORS for layer in layers}
    names = [name for name in contents.tensors if name in spare or name in factors]
    kv_names = [name for name in contents.kv_scales if name.rpartition(".")[0] in attentions]
    return Contents(
        {name: contents.tensors.pop(name) for name in names},
        {name: contents.recipes.pop(name) for name in names if name in contents.recipes},
        {name: contents.kv_scales.pop(name) for name in kv_names},
    )
