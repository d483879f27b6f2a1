"""What a module with quantized layers inside it does when it is cast, moved or given dense weights."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from narrowcast.errors import ArgumentTypeError, UnsupportedError
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.models.adapter_guards import guard_adapters
from narrowcast.models.aware import end_training
from narrowcast.models.packed import Origin, PackedModule
from narrowcast.models.weights import Rounding, quantized_weights
from narrowcast.tensor import QTensor


def safeguard(module: nn.Module) -> None:
    """Give a module the safeguards if it has a quantized weight at any depth, and take them away if not."""
    end_training(module)
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", None) is quantize_dense_weights]:
        del hooks[key]
    if isinstance(vars(module).get("_apply"), WholeApply):
        del module._apply
    if _packed_nearby(module):
        module.register_load_state_dict_pre_hook(quantize_dense_weights)
    if any(_packed_anywhere(child) for child in module.children()):
        vars(module)["_apply"] = WholeApply(module)
    guard_adapters(module, _packed_anywhere(module))


def _packed_anywhere(module: nn.Module) -> bool:
    return any(isinstance(weight, QTensor) for weight in module.parameters())


def _packed_nearby(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The owner and name of its own and its children's quantized weights, by their keys."""
    owners = {"": module} | {f"{name}.": child for name, child in module.named_children()}
    return {
        path + name: (owner, name)
        for path, owner in owners.items()
        for name, weight in owner._parameters.items()
        if isinstance(weight, QTensor)
    }


class WholeApply:
    """Stands in for a container's `_apply`, which is behind `.to()`, `.double()` and the like.

    torch converts one parameter after another. Alone, it would leave half a model when a quantized
    weight refuses a dtype, and two copies of a weight that two layers share.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # with a cycle, `del model` would not free its memory

    def __reduce__(self) -> tuple[object, ...]:
        return WholeApply, (self._module(),)

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module = self._module()
        assert module is not None
        dtype = fn(torch.empty(0, dtype=torch.float32, device="cpu")).dtype
        if dtype not in PLAIN_FORMATS and _packed_anywhere(module):
            raise UnsupportedError(
                f"a quantized model runs in bfloat16, float16 or float32; for {dtype}, call dequantize_model first"
            )
        shared = _shared_weights(module)
        type(module)._apply(module, fn, recurse)
        for (first, first_name), *others in shared:
            for other, name in others:
                other.hold(name, first.get_parameter(first_name))
        return module


def _shared_weights(module: nn.Module) -> list[list[tuple[PackedModule, str]]]:
    holders: dict[int, list[tuple[PackedModule, str]]] = {}
    for layer in module.modules():
        if isinstance(layer, PackedModule):
            for name, weight in layer.packed_weights().items():
                holders.setdefault(id(weight), []).append((layer, name))
    return [each for each in holders.values() if len(each) > 1]


@torch.no_grad()
def quantize_dense_weights(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Before `load_state_dict` copies a dense weight into a quantized one, round it as that one was.

    A parent does this for its children, since q, k and v share a scale.
    """
    roundings, targets = {}, {}
    for key, (owner, name) in _packed_nearby(module).items():
        weight, values = owner.get_parameter(name), state.get(prefix + key)
        assert isinstance(weight, QTensor)
        if type(values) not in (Tensor, nn.Parameter) or values is None or values.shape != weight.shape:
            continue
        if values.element_size() == 1:
            raise ArgumentTypeError(
                f"{prefix + key} holds {values.dtype} codes with no scales; use narrowcast.load_into"
            )
        origin = getattr(owner, "origins", {}).get(name, Origin(weight.format))
        roundings[prefix + key], targets[prefix + key] = Rounding(origin.format, weight.block_dim, origin.rule), weight
        for buffer, scale in owner.named_buffers(recurse=False):
            if buffer.endswith("activation_scale"):  # which a dense model does not have to give
                state.setdefault(prefix + key.removesuffix(name) + buffer, scale)
    dense = {key: state[key] for key in roundings}

    def read(key: str) -> Tensor:
        values: Tensor = dense[key].detach().to(None if targets[key].is_meta else targets[key].device)
        return values if values.dtype in PLAIN_FORMATS else values.float()

    state.update({key: weight.to(targets[key].dtype) for key, weight in quantized_weights(roundings, read)})
