"""A second tree of modules over the same weights, in which attention is ours.

transformers picks the attention function from the model's config. Changing that would also change the model's
`forward`, for every thread, so the fast path runs copies of the attention modules and their parents instead.
"""

import copy
import functools
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from narrowcast.integrations.transformers.decoding.attention import IMPLEMENTATION, current_pass


def shadow_of(module: nn.Module, configs: dict[int, Any] | None = None) -> Any:
    """Modules that have no attention in them are shared, not copied."""
    configs = {} if configs is None else configs
    children = {name: shadow_of(child, configs) for name, child in module._modules.items() if child is not None}
    is_attention = "Attention" in type(module).__name__ or hasattr(module, "is_causal")
    if not is_attention and all(child is module._modules[name] for name, child in children.items()):
        return module
    shadow = shallow_copy(module)
    shadow._modules.update(children)
    for name, config in vars(module).items():
        if isinstance(config, PreTrainedConfig):
            if id(config) not in configs:
                configs[id(config)] = copy.deepcopy(config)
                configs[id(config)]._attn_implementation = IMPLEMENTATION
            vars(shadow)[name] = configs[id(config)]
    if hasattr(module, "expand_kv"):
        shadow.expand_kv = functools.partial(_expanded, module.expand_kv)
    if hasattr(module, "warn_if_padding_and_no_attention_mask"):  # our attention knows the padding without a mask
        shadow.warn_if_padding_and_no_attention_mask = lambda *_: None
    return shadow


def _expanded(expand: Any, *latents: Tensor) -> Any:
    return current_pass.get().expanded(expand, *latents)


def shallow_copy(module: nn.Module) -> Any:
    """copy.copy would go through pickle's hooks, with which fused layers join their weights again."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), _modules=dict(module._modules))
    return copied


def own_class(module: nn.Module) -> Any:
    """Its class without what we have mixed into it. That bears the same name."""
    return [each for each in type(module).__mro__ if each.__name__ == type(module).__name__][-1]
