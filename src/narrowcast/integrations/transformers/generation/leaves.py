"""The modules that a trace lists whole, so that it need not run or understand them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from narrowcast.compat.torch_internals import tree_map
from narrowcast.engine.fusing.capture import Experts, Module, Projection, Tables, leaf
from narrowcast.integrations.transformers.generation.attention import Pass, current_pass
from narrowcast.integrations.transformers.generation.replica import replica_of, stand_in_of
from narrowcast.models.experts import QuantizedExperts
from narrowcast.models.linear import QuantizedLinear
from narrowcast.models.packed import PackedModule

Forward = Callable[..., Any]


def has_hooks(module: nn.Module) -> bool:
    return any(
        not hook.__module__.startswith("transformers.")  # its own only note outputs that we never ask for
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def leaf_of(
    head: nn.Module | None, mixers: Mapping[nn.Module, Forward], module: nn.Module, parent: nn.Module | None
) -> Forward | None:
    """A forward for a replica that is only traced, or None to trace the module's own.

    `mixers` are those that run on our ops, with forwards that take their replicas first.
    """
    if stand_in := stand_in_of(head, module, parent):
        op = Module(stand_in) if module is head else Tables(stand_in, None)
        if module is head and isinstance(module, nn.Linear):
            return functools.partial(_linear, op, module)
        return functools.partial(leaf, op)
    if isinstance(module, nn.Linear) and type(module) in (QuantizedLinear, nn.Linear) and parent is not None:
        return functools.partial(_linear, Module(module) if has_hooks(module) else Projection(module, parent), module)
    if isinstance(module, QuantizedExperts):
        return functools.partial(_experts, Module(module) if has_hooks(module) else Experts(module))
    if any(name.endswith("inv_freq") for name in module._buffers) and not module._modules:
        return functools.partial(leaf, Tables(module, module))
    if module in mixers:
        inner = replica_of(module, lambda each, its: None if each is module else leaf_of(head, {}, each, its), {})
        return functools.partial(mixers[module], inner)
    if is_mixer(module):
        return functools.partial(_mixer, module)
    swaps_weights = type(module).__module__.startswith("peft.") and hasattr(module, "parameter_name")
    if swaps_weights or isinstance(module, PackedModule | nn.Embedding):
        return functools.partial(leaf, Module(module))
    return None


def is_mixer(module: nn.Module) -> bool:
    """A layer that carries a state, as Mamba's and linear attention's do."""
    return hasattr(module, "layer_idx") and any(isinstance(each, nn.Conv1d) for each in module.children())


def _linear(op: Forward, layer: nn.Linear, x: Tensor) -> Tensor:
    """The fake keeps a NaN, as the layer would."""
    return leaf(op, x, fake=lambda: (x.sum(-1, keepdim=True) * 0).repeat_interleave(layer.out_features, -1))


def _experts(op: Forward, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return leaf(op, x, *args, fake=lambda: x * 0, **kwargs)


class _ThisPass:
    """As an argument of a mixer, it stands for the pass that is running."""


def _mixer(module: nn.Module, *args: object, **kwargs: object) -> object:
    args, kwargs = tree_map(lambda each: _ThisPass if isinstance(each, Pass) else each, (args, kwargs))
    return leaf(mix, module, *args, **kwargs)


def mix(module: nn.Module, *args: object, **kwargs: object) -> object:
    """A mixer takes a row for each text, where all else takes one row of all tokens."""
    this_pass = current_pass.get()

    def by_row(each: object) -> object:
        is_flat = isinstance(each, Tensor) and each.ndim > 1
        return each.unflatten(1, (this_pass.rows, -1))[0] if is_flat else this_pass if each is _ThisPass else each  # type: ignore[attr-defined]

    result = module(*tree_map(by_row, args), **tree_map(by_row, kwargs))
    return tree_map(lambda each: each.flatten(0, 1)[None] if isinstance(each, Tensor) else each, result)
