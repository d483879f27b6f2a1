"""A forward that multiplies by the weights that will be stored, and trains the values that they are rounded from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.elements import encode
from narrowcast.formats.packing import pack
from narrowcast.kernels.reference.linear import EPILOGUES
from narrowcast.models.experts import has_silu_gate, run_experts, scale_buffer
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import PackedModule
from narrowcast.models.weights import weight_dims
from narrowcast.ops.linear import grouped_linear, linear
from narrowcast.ops.quantize import quantize
from narrowcast.ops.weight_gradient import with_weight_gradient
from narrowcast.tensor import QTensor, canonical_parts, wrap


class Rounded(NamedTuple):
    """One weight in one forward pass, in its parameter's shape."""

    values: Tensor  # which get the gradient
    stored: QTensor
    activations: str | None
    scale_of: Callable[[Tensor], Tensor | None]  # the static scale for this input; for experts, one each


def rounded_forward(
    layer: Any, rounded: Callable[[str], Rounded], bias: Tensor | None, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    """What a linear layer or a set of experts would give with those weights."""
    if dim := input_dim(layer):
        (x,) = (*args, *kwargs.values())
        values, stored, activations, scale_of = rounded("weight")
        scale = scale_of(x)
        y = linear(x, stored if dim == -1 else cast(QTensor, stored.T), bias, activations, activation_scale=scale)
        return with_weight_gradient(y, x, values.movedim(dim, -1), None, activations, scale)

    def project(name: str, rows: Tensor, experts: Tensor, offsets: Tensor, epilogue: str | None = None) -> Tensor:
        values, stored, activations, scale_of = rounded(name)
        if layer.is_transposed:
            values, stored = values.mT, cast(QTensor, stored.transpose(1, 2))
        scale = None if (scales := scale_of(rows)) is None else scales.expand(len(stored))[experts, None]
        own_bias, dtype = (
            getattr(layer, f"{name}_bias") if layer.has_bias else None,
            torch.float32 if epilogue else None,
        )
        sums = grouped_linear(rows, stored, offsets, own_bias, activations, out_dtype=dtype, activation_scale=scale)
        return EPILOGUES[epilogue](with_weight_gradient(sums, rows, values, offsets, activations, scale)).to(rows.dtype)

    return run_experts(layer, project, has_silu_gate(layer), *args, **kwargs)


def round_like(values: Tensor, packed: QTensor) -> QTensor:
    """The nearest values that `packed`'s own scales can store."""
    scales = scales_of(packed)
    return with_elements(packed, torch.where(scales == 0, 0, values.detach() / scales))


def scales_of(packed: QTensor) -> Tensor:
    """What each of its elements is multiplied by, in float32."""
    parts = canonical_parts(packed)
    element = parts.format.element
    ones = pack(encode(parts.codes.new_ones(parts.shape[-1], dtype=torch.float32), element), element.bits)
    codes = ones.expand_as(parts.codes).contiguous()
    return wrap(parts._replace(codes=codes), packed.block_dim, torch.float32).dequantize()


def with_elements(packed: QTensor, elements: Tensor) -> QTensor:
    """Its scales, with the codes nearest to these float32 values."""
    parts = canonical_parts(packed)
    element = parts.format.element
    codes = pack(encode(elements.movedim(packed.block_dim, -1), element), element.bits).contiguous()
    return wrap(parts._replace(codes=codes), packed.block_dim, packed.dtype)


def static_scale(format: str | None, amax: Tensor) -> Tensor | None:
    """For the formats with one float32 scale a tensor. The others find all their scales as they run."""
    amax = torch.where(amax == 0, 1.0, amax)  # a scale from zeros would saturate every later input
    if format is not None and FORMATS[format].has_global_scale:
        return scale_rules.nvfp4_global_scale(amax)
    if format is not None and FORMATS[format].reach == "tensor":
        return scale_rules.fp8_scale(amax, FORMATS[format].element)
    return None


@dataclass
class DenseRounding:
    """A dense layer's weights, rounded as `quantize_model` would round them now."""

    layer: nn.Module
    format: str
    activations: str | None
    fused: tuple[nn.Module, ...]  # the layers that share its global scale, with itself
    peaks: dict[str, Tensor] = field(default_factory=dict)  # each weight's largest input so far

    def __call__(self, name: str) -> Rounded:
        values, format, scale = getattr(self.layer, name), FORMATS[self.format], None
        if values.ndim == 3 and (format.has_global_scale or format.reach == "tensor"):
            scale = _weight_scale(self.format, values.detach().abs().amax((1, 2)))
        elif format.has_global_scale and self.fused:
            peaks = [each.get_parameter("weight").detach().abs().amax().to(values.device) for each in self.fused]
            scale = _weight_scale(self.format, torch.stack(peaks).amax())
        stored = quantize(values, self.format, weight_dims(self.layer)[name], scale)
        return Rounded(values, stored, self.activations, functools.partial(self._scale_of, name))

    def _scale_of(self, name: str, x: Tensor) -> Tensor | None:
        """It grows before it is used, so the one that is saved is the one of training's last forward."""
        if self.activations is not None and x.numel() and (self.layer.training or name not in self.peaks):
            peak = x.detach().abs().amax().float().nan_to_num(0, 0)  # a step that overflows is skipped
            self.peaks[name] = torch.maximum(self.peaks.get(name, peak).to(x.device), peak)
        return self.scale(name, x.device)

    def scale(self, name: str, device: torch.device) -> Tensor | None:
        return static_scale(self.activations, self.peaks[name].to(device)) if name in self.peaks else None


def _weight_scale(format: str, amax: Tensor) -> Tensor:
    amax = amax.float().nan_to_num(0, 0)  # a NaN or an infinity shows in its own block
    if FORMATS[format].has_global_scale:
        return scale_rules.nvfp4_global_scale(amax)
    return scale_rules.fp8_scale(amax, FORMATS[format].element)


def dense_forward(rounding: DenseRounding, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return rounded_forward(rounding.layer, rounding, getattr(rounding.layer, "bias", None), *args, **kwargs)


class TrainingForward(functools.partial[Tensor]):
    """Put on a module in place of its class's forward. The class stays, so packing the module works as for any."""


def set_forward(module: nn.Module, forward: TrainingForward | None) -> None:
    """None puts its class's back."""
    if "_old_forward" in vars(module):  # accelerate has hooked it, and calls this
        vars(module)["_old_forward"] = forward or MethodType(type(module).forward, module)
    elif forward is None:
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = forward


def training_forward(module: nn.Module) -> TrainingForward | None:
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward if isinstance(forward, TrainingForward) else None


def dense_rounding(module: nn.Module) -> DenseRounding | None:
    forward = training_forward(module)
    return forward.args[0] if forward is not None and forward.func is dense_forward else None


def end_training(module: Any) -> None:
    """Once it is packed. If its inputs are rounded as in training, they keep training's static scales."""
    if training_forward(module) is None or not any(isinstance(each, QTensor) for each in module._parameters.values()):
        return
    rounding = dense_rounding(module)
    set_forward(module, None)
    for name, weight in module.packed_weights().items() if rounding and isinstance(module, PackedModule) else ():
        assert rounding is not None
        buffer = "activation_scale" if weight.ndim == 2 else scale_buffer(name)
        scale = rounding.scale(name, weight.device) if module.activations_of(name) == rounding.activations else None
        if scale is not None and getattr(module, buffer) is None:
            module.register_buffer(buffer, scale.expand(weight.shape[:-2]).clone())
