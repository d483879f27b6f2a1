"""A second tree of modules over the same weights, in which attention is ours.

transformers picks the attention function from the model's config. Changing that would also change the model's
`forward`, for every thread, so the fast path runs copies of the attention modules and their parents instead.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from narrowcast.compat.torch_internals import tree_map
from narrowcast.integrations.transformers.generation.attention import IMPLEMENTATION, current_pass
from narrowcast.models.fusing import FusedParent
from narrowcast.models.packed import mix_out
from narrowcast.models.patches import is_shipped
from narrowcast.ops.latent import Expand
from narrowcast.ops.plain_linear import is_faster_on_cpu, plain_linear

Module = TypeVar("Module", bound=nn.Module)
# Of a module and its parent: a forward to run in its place, or None.
StandIn = Callable[[nn.Module, nn.Module | None], Callable[..., object] | None]


def replica_of(
    module: Module,
    stand_in: StandIn,
    configs: dict[int, PreTrainedConfig],
    parent: nn.Module | None = None,
    is_apart: bool = False,
) -> Module:
    """Modules that have nothing of ours in them are shared, not copied. `configs` gets the copies of configs.

    With `is_apart`, layers that are joined are called one by one.
    """
    if (forward := stand_in(module, parent)) is not None:
        replica = shallow_copy(module)
        replica.forward, replica._forward_hooks, replica._forward_pre_hooks = (
            forward,
            OrderedDict(),
            OrderedDict(),
        )  # the module runs those
        return replica
    owner = parent if hasattr(module, "base_layer") else module  # an adapter stands in its layer's place
    children = {
        name: replica_of(child, stand_in, configs, owner, is_apart)
        for name, child in module._modules.items()
        if child is not None
    }
    is_attention = "Attention" in type(module).__name__ or hasattr(module, "is_causal")
    if not is_attention and all(child is module._modules[name] for name, child in children.items()):
        return module
    replica = shallow_copy(module)
    replica._modules.update(children)
    if is_apart and isinstance(replica, FusedParent):
        mix_out(replica)
    for name, config in vars(module).items():
        if isinstance(config, PreTrainedConfig):
            if id(config) not in configs:
                configs[id(config)] = copy.deepcopy(config)
                configs[id(config)]._attn_implementation = IMPLEMENTATION
            vars(replica)[name] = configs[id(config)]
    if expand := getattr(module, "expand_kv", None):
        vars(replica)["expand_kv"] = functools.partial(_expanded, expand)
    if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # our attention knows the padding without a mask
        vars(replica)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
    return replica


def stand_in_of(head: nn.Module | None, module: nn.Module, parent: nn.Module | None) -> Callable[..., object] | None:
    """For the modules that must know more of a pass than transformers tells them."""
    if module is head or rotary_limits(module):
        return functools.partial(_wanted_logits if module is head else _rotary_tables, module)
    return None


def _wanted_logits(head: nn.Module, x: Tensor) -> Tensor:
    this_pass = current_pass.get()
    if this_pass.wanted is not None:
        x, this_pass.wanted = x.flatten(0, 1).index_select(0, this_pass.wanted)[None], None
    # In a small FP4 model on a CPU, an unquantized head is half of the bytes that a token reads.
    is_plain = x.is_cpu and type(getattr(head, "weight", None)) is nn.Parameter and is_shipped(nn.Linear.forward)
    if type(head) is nn.Linear and is_plain and is_faster_on_cpu(x, head.weight):
        return plain_linear(x, head.weight, head.bias)
    logits: Tensor = head(x)
    return logits


def rotary_limits(module: Any) -> dict[int, str]:
    """The lengths of text past which a rotary module has other frequencies, with the kind of each change."""
    limits, kinds = {}, getattr(module, "rope_type", {})
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if "dynamic" in kind:
            limits[module.original_max_seq_len] = "dynamic"
        elif kind == "longrope":
            settings = module.config.rope_parameters
            limits[settings.get(layer_type, settings)["original_max_position_embeddings"]] = kind
    return limits


def _rotary_tables(rotary: nn.Module, x: Tensor, position_ids: Tensor, *args: object, **kwargs: object) -> object:
    """It goes by the largest position that it is given, which in a prompt's chunk is not the text's last."""
    positions = F.pad(position_ids, (0, 1), value=current_pass.get().horizon)
    return tree_map(lambda table: table[..., :-1, :], rotary(x, positions, *args, **kwargs))


def _expanded(expand: Expand, *latents: Tensor) -> tuple[Tensor, Tensor]:
    return current_pass.get().expanded(expand, *latents)


def shallow_copy(module: Module) -> Module:
    """copy.copy would go through pickle's hooks, with which fused layers join their weights again."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), _modules=dict(module._modules))
    return copied


def own_class(module: Module) -> type[Module]:
    """Its class without what we have mixed into it. That bears the same name."""
    return [each for each in type(module).__mro__ if each.__name__ == type(module).__name__][-1]
