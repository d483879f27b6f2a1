"""A model of transformers or diffusers saves through its quantizer, so one with packed weights gets ours."""

from typing import Any

from narrowcast.integrations.transformers.tensor_names import is_a, is_transformers
from narrowcast.tensor import QTensor


def attach_quantizer(model: Any) -> None:
    """Or take it away, if the model is dense again. Another library's quantizer is left alone."""
    if not is_transformers(model) and not is_a(model, "ModelMixin"):
        return
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None and needs_quantizer(model):
        if is_transformers(model):
            from narrowcast.integrations.transformers.quantizer import Quantizer
        else:
            from narrowcast.integrations.diffusers.quantizer import Quantizer
        quantizer = model.hf_quantizer = Quantizer()
    if type(quantizer).__module__.startswith("narrowcast."):
        quantizer.follow(model)  # type: ignore[union-attr]


def needs_quantizer(model: Any) -> bool:
    """Also for a dense model that carries tensors of its checkpoint which it does not use."""
    return is_packed(model) or bool(getattr(vars(model).get("carried_tensors"), "tensors", None))


def is_packed(model: Any) -> bool:
    return any(isinstance(getattr(weight, "_local_tensor", weight), QTensor) for weight in model.parameters())
