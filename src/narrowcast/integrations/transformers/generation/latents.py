"""Tell from its values whether a layer's way to make keys and values of its latents can be absorbed."""

import torch
from torch import Tensor, nn

from narrowcast.engine.fusing.program import made_up
from narrowcast.integrations.transformers.generation.leaves import has_hooks
from narrowcast.models.linear import QuantizedLinear
from narrowcast.models.patches import is_shipped
from narrowcast.ops.latent import Expand, Expansion
from narrowcast.tensor import QTensor

_PROBES = 7


@torch.no_grad()
def expansion_of(expand: Expand, *latents: Tensor) -> Expansion:
    """`latents` are like those that the layer caches."""
    sizes = torch.logspace(-2, 2, _PROBES)[:, None]  # to meet any clamp
    vectors, rotary_keys = (
        made_up(each.new_empty((1, 1, _PROBES, each.shape[3]))) * sizes.to(each) for each in latents
    )
    keys, values = expand(vectors, rotary_keys)
    heads, key_rows = keys.shape[1], keys.shape[3] - rotary_keys.shape[3]
    shape = (heads * (key_rows + values.shape[3]), vectors.shape[3])
    owner = getattr(expand, "__self__", None)
    for layer in owner.children() if isinstance(owner, nn.Module) and key_rows > 0 else ():
        if isinstance(layer, nn.Linear) and _only_multiplies(layer) and layer.weight.shape == shape:
            plain, wanted = layer(vectors).view(1, _PROBES, heads, -1).transpose(1, 2).tensor_split([key_rows], -1)
            joined = torch.cat([plain, rotary_keys.repeat(1, heads, 1, 1)], -1)
            if torch.equal(values, wanted) and torch.equal(keys, joined):
                return Expansion(expand, heads, keys.shape[3], values.shape[3], layer)
    return Expansion(expand, heads, keys.shape[3], values.shape[3], None)


def _only_multiplies(layer: nn.Linear) -> bool:
    weight: Tensor = layer.weight
    if type(layer) not in (nn.Linear, QuantizedLinear) or not is_shipped(layer.forward) or has_hooks(layer):
        return False
    is_stored_by_row = isinstance(weight, QTensor) or (type(weight) is nn.Parameter and weight.is_contiguous())
    return is_stored_by_row and layer.bias is None
