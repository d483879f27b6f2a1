"""The last step of whatever gives a model quantized weights, or takes them away."""

import pkgutil
from typing import TypeVar

import torch
from torch import nn

from narrowcast.compat.accelerate_internals import update_hooked_forward
from narrowcast.models.experts import QuantizedExperts
from narrowcast.models.fusing import fuse_layers
from narrowcast.models.linear import QuantizedLinear
from narrowcast.models.packed import holds_packed
from narrowcast.models.safeguards import safeguard
from narrowcast.weights.packing import set_compute

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# A model of transformers or diffusers saves through its `hf_quantizer`. Ours are named, since each imports its library.
_HF_QUANTIZERS = {
    "PreTrainedModel": "narrowcast.integrations.transformers.hf_quantizer:NarrowcastHfQuantizer",
    "ModelMixin": "narrowcast.integrations.diffusers.hf_quantizer:NarrowcastDiffusersQuantizer",
}


def finish(
    model: ModuleT, compute: str | None = None, device: torch.device | str | None = None, fuse: bool = False
) -> ModuleT:
    """The options are those of `quantize_model`."""
    for module in model.modules():
        safeguard(module)
        _update_hf_quantizer(module)
        update_hooked_forward(module, (QuantizedLinear, QuantizedExperts))
    set_compute(model, compute)
    if device is not None:
        model.to(device)
    if fuse:
        fuse_layers(model)
    return model


def is_packed(model: nn.Module) -> bool:
    return any(map(holds_packed, model.parameters()))


def drop_quantized_marks(model: nn.Module) -> None:
    """With these, transformers and diffusers refuse .half() and .float(), which our layers take."""
    for mark in ("is_quantized", "quantization_method"):
        vars(model).pop(mark, None)


def _update_hf_quantizer(model: nn.Module) -> None:
    """Give it ours, or withdraw ours if the model is dense again. Another library's is left alone."""
    for kind in [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in _HF_QUANTIZERS][:1]:
        is_dense = not is_packed(model)
        is_needed = not is_dense or bool(getattr(vars(model).get("carried_tensors"), "tensors", None))
        if is_needed and getattr(model, "hf_quantizer", None) is None:
            model.hf_quantizer = pkgutil.resolve_name(_HF_QUANTIZERS[kind])()
        if follow := getattr(getattr(model, "hf_quantizer", None), "follow_weights", None):
            if is_dense:
                drop_quantized_marks(model)
            if not is_needed:
                del model.hf_quantizer
            follow(model)
