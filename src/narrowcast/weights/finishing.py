"""The last step of whatever gives a model quantized weights, or takes them away."""

import pkgutil
from typing import TypeVar

from torch import nn

from narrowcast.compat.accelerate_internals import update_hooked_forward
from narrowcast.models.experts import QuantizedExperts
from narrowcast.models.linear import QuantizedLinear
from narrowcast.models.packed import holds_packed
from narrowcast.models.safeguards import safeguard

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# A model of transformers or diffusers saves through its `hf_quantizer`. Ours are named, since each imports its library.
_HF_QUANTIZERS = {
    "PreTrainedModel": "narrowcast.integrations.transformers.hf_quantizer:NarrowcastHfQuantizer",
    "ModelMixin": "narrowcast.integrations.diffusers.hf_quantizer:NarrowcastDiffusersQuantizer",
}


def finish(model: ModuleT) -> ModuleT:
    for module in model.modules():
        safeguard(module)
        _update_hf_quantizer(module)
        update_hooked_forward(module, (QuantizedLinear, QuantizedExperts))
    return model


def is_packed(model: nn.Module) -> bool:
    return any(map(holds_packed, model.parameters()))


def needs_hf_quantizer(model: nn.Module) -> bool:
    """Also for a dense model that carries tensors of its checkpoint which it does not use."""
    return is_packed(model) or bool(getattr(vars(model).get("carried_tensors"), "tensors", None))


def _update_hf_quantizer(model: nn.Module) -> None:
    """Give it ours, or let ours withdraw if the model is dense again. Another library's is left alone."""
    for kind in [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in _HF_QUANTIZERS][:1]:
        if getattr(model, "hf_quantizer", None) is None and needs_hf_quantizer(model):
            model.hf_quantizer = pkgutil.resolve_name(_HF_QUANTIZERS[kind])()
        if follow := getattr(getattr(model, "hf_quantizer", None), "follow_weights", None):
            follow(model)
