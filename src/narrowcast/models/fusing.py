"""Run q, k and v as one matmul, and gate and up as another.

The layers stay where they are, with their names and hooks. Their weights become views of one joined weight, which
their parent multiplies by. Any change that the joined product would miss only ends the shortcut.
"""

import contextlib
from collections.abc import Callable, Collection
from functools import partial
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor, nn

from narrowcast.compat.torch_internals import assume_constant_result, can_be_sealed, seal, unseal
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.formats.surgery import by_row_format, scaled_by_row
from narrowcast.models.experts import is_silu
from narrowcast.models.linear import KNOWN_OUTPUTS, QuantizedLinear
from narrowcast.models.packed import mix_in, mix_out
from narrowcast.models.patches import is_shipped
from narrowcast.ops.linear import linear
from narrowcast.ops.prepare import prepare
from narrowcast.tensor import QTensor, canonical_parts, stored_parts, wrap

_ATTENTION, _GATED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def fuse_layers(model: nn.Module) -> None:
    """Layers that differ in format or activation recipe are left apart."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return  # cross-attention gives q one input, and k and v another
    for module in list(model.modules()):
        for names in (_ATTENTION, _GATED):
            if all(type(getattr(module, name, None)) is QuantizedLinear for name in names):
                _make_parent(module, names)


def joined(parent: nn.Module, layers: Collection[nn.Module], may_join: bool) -> "FusedParent | None":
    """`parent`, if one product gives what these children of it would. It has one such group at most."""
    names = tuple(name for name, child in parent.named_children() if child in layers)
    is_more = len(names) == len(layers) and set(getattr(parent, "members", ())) < set(layers)
    if may_join and is_more and _are_alike(tuple(getattr(parent, name) for name in names)):
        _make_parent(parent, names)
    is_whole = isinstance(parent, FusedParent) and set(parent.members) == set(layers) and parent.is_joined()
    return parent if is_whole else None  # type: ignore[return-value]


def multiply(
    layer: QuantizedLinear, x: Tensor, epilogue: str | None, joined: tuple[QTensor, Tensor | None] | None = None
) -> Tensor:
    """By the layer's recipe, with its own weight and bias or with joined ones."""
    (weight, bias), scale = joined or (layer.weight, layer.bias), layer.activation_scale
    return linear(x, weight, bias, layer.activations, epilogue, activation_scale=scale, compute=layer.compute)


def unfuse(module: nn.Module) -> None:
    """Make a parent the module that it was. Its layers keep their weights."""
    if isinstance(module, FusedParent):
        hooks = module._load_state_dict_post_hooks
        del hooks[next(key for key, hook in hooks.items() if hook is rejoin)]
        for name in FusedParent.__annotations__:
            vars(module).pop(name, None)
        mix_out(module)


def _make_parent(module: nn.Module, names: tuple[str, ...]) -> None:
    if not isinstance(module, FusedParent):
        mix_in(module, FusedMLP if _is_gated_mlp(type(module).forward) else FusedParent)
        module.register_load_state_dict_post_hook(rejoin)
    assert isinstance(module, FusedParent)
    module.members, module.joined = tuple(getattr(module, name) for name in names), None
    rejoin(module)


class _Formula(str):
    """Stands for a tensor, and spells out what was done to make it."""

    def __mul__(self, other: object) -> "_Formula":
        return _Formula(" * ".join(sorted([self, str(other)])))

    def through(self, name: str) -> "_Formula":
        return _Formula(f"{name}({self})")


def _is_gated_mlp(forward: Callable[..., object]) -> bool:
    """Whether it computes the usual formula and nothing else. It gets a module that has only those four children."""
    children = {name: partial(_Formula.through, name=name) for name in (*_GATED, "act_fn", "down_proj")}
    with contextlib.suppress(Exception):  # it wants something more
        formula = is_shipped(forward) and forward(SimpleNamespace(**children), _Formula("x"))
        return formula == "down_proj(act_fn(gate_proj(x)) * up_proj(x))"
    return False


class FusedParent(nn.Module):
    """Computes its members' outputs at once, for them to hand back if they are then called on the same input."""

    members: tuple[QuantizedLinear, ...]
    joined: QTensor | None
    member_codes: tuple[Tensor, ...]  # tells whether a member's weight is still a view of `joined`
    member_scales: tuple[tuple[Tensor | None, int], ...]  # their activation scales when last found equal, and versions
    joined_bias: Tensor | None = None
    bias_addresses: tuple[int, ...] = ()

    def forward(self, *args: object, **kwargs: object) -> object:
        x = args[0] if args else kwargs.get("hidden_states")
        if (
            not isinstance(x, Tensor)
            or _trains(x)
            or not self.is_joined()
            or x.shape[-1] != self.members[0].in_features
        ):
            return super().forward(*args, **kwargs)
        widths = [layer.out_features for layer in self.members]
        outputs = [y.contiguous() for y in self.multiply(x).split(widths, -1)]  # some models call .view on them
        x = x.view_as(x)  # this call's own, which no other thread sees
        setattr(x, KNOWN_OUTPUTS, tuple(zip(self.members, outputs, strict=True)))
        args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})
        if is_guarded := can_be_sealed(x):
            seal(x)
        try:
            return super().forward(*args, **kwargs)
        finally:
            setattr(x, KNOWN_OUTPUTS, ())  # a hook or an adapter's gradient may keep x
            if is_guarded:
                unseal(x)

    def is_joined(self) -> bool:
        """Whether one product still gives what the members would."""
        if self.joined is None or not self.holds_views():
            return False
        first = self.members[0]
        return all(
            type(layer) is QuantizedLinear
            and (layer.activations, layer.compute) == (first.activations, first.compute)
            and (layer.bias is None) == (first.bias is None)
            and layer.activation_scale is scale
            and (scale is None or torch.compiler.is_compiling() or scale._version == version)
            for layer, (scale, version) in zip(self.members, self.member_scales, strict=True)
        )

    def holds_views(self) -> bool:
        pairs = zip(self.members, self.member_codes, strict=True)
        return all(isinstance(layer.weight, QTensor) and layer.weight._codes is codes for layer, codes in pairs)

    def multiply(self, x: Tensor, epilogue: str | None = None) -> Tensor:
        return multiply(self.members[0], x, epilogue, self.operands())

    def operands(self) -> tuple[QTensor, Tensor | None]:
        """The joined weight and bias, while `is_joined()`."""
        assert self.joined is not None
        return self.joined, None if self.members[0].bias is None else self._bias()

    def _bias(self) -> Tensor:
        """Joining the biases at each call costs a launch, so they are views of one, for as long as they stay so."""
        biases = _biases(self.members)
        is_plain_call = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if is_plain_call and self.joined_bias is not None and _addresses(biases) == self.bias_addresses:
            return self.joined_bias
        return torch.cat(biases)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        rejoin(self)
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy of the views shares nothing with a copy of the whole."""
        return super().__getstate__() | {"joined": None, "member_codes": (), "joined_bias": None}  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        rejoin(self)


class FusedMLP(FusedParent):
    """Applies SiLU-mul inside the matmul, unless an adapter or a hook needs to see gate and up."""

    def forward(self, *args: object, **kwargs: object) -> object:
        gate, up, activation, down = (getattr(self, name) for name in (*_GATED, "act_fn", "down_proj"))
        is_watched = any(map(_is_watched, (*self.members, activation)))
        is_wrapped = gate is not self.members[0] or up is not self.members[1]
        is_changed = is_watched or is_wrapped or _is_patched(type(self), type(activation))
        x = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(x, Tensor) or _trains(x) or is_changed or not is_silu(activation) or not self.is_joined():
            return super().forward(*args, **kwargs)
        return down(self.multiply(x, "silu_mul"))


def _trains(x: Tensor) -> bool:
    """At training's sizes, parting the outputs and joining their gradients costs more than one product saves."""
    return torch.is_grad_enabled() and x.requires_grad


@assume_constant_result  # torch 2.11's compiler cannot follow is_shipped
def _is_patched(mlp: type, activation: type) -> bool:
    kinds = (mlp.__bases__[-1], activation, QuantizedLinear)
    return not all(is_shipped(kind.forward) for kind in kinds)  # type: ignore[attr-defined]


def _is_watched(module: nn.Module) -> bool:
    """Whether calling it does more than its class's forward."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(has_hooks or module._backward_pre_hooks) or "forward" in module.__dict__


def rejoin(parent: FusedParent, _loading_report: object = None) -> None:
    if not _are_alike(parent.members):
        parent.joined, parent.member_codes, parent.member_scales = None, (), ()
        return
    if parent.joined is None or not parent.holds_views():
        parent.joined = _join(parent.members)
        parent.member_codes = tuple(layer.weight._codes for layer in parent.members)
    parent.member_scales = tuple(map(_versioned_scale, parent.members))
    _join_biases(parent, _biases(parent.members))


def _biases(layers: tuple[QuantizedLinear, ...]) -> list[Tensor]:
    return [layer.bias for layer in layers if layer.bias is not None]


def _join_biases(parent: FusedParent, biases: list[Tensor]) -> None:
    if len({bias.dtype for bias in biases}) != 1:
        parent.joined_bias = None
    elif parent.joined_bias is None or _addresses(biases) != parent.bias_addresses:
        with torch.inference_mode(False):
            parent.joined_bias = torch.cat([bias.detach() for bias in biases])
            for bias, view in zip(biases, parent.joined_bias.split(list(map(len, biases))), strict=True):
                bias.data = view
        parent.bias_addresses = _addresses(biases)


def _addresses(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.data_ptr() for tensor in tensors)


def _versioned_scale(layer: QuantizedLinear) -> tuple[Tensor | None, int]:
    """A tensor's version counts the writes to it, so no call has to wait for the GPU to compare scales."""
    if layer.activation_scale is None:
        return None, 0
    if layer.activation_scale.is_inference():  # which has no version
        with torch.inference_mode(False):
            layer.activation_scale = layer.activation_scale.clone()
    return layer.activation_scale, layer.activation_scale._version


def _are_alike(layers: tuple[QuantizedLinear, ...]) -> bool:
    if not all(isinstance(layer.weight, QTensor) and not layer.weight.is_meta for layer in layers):
        return False

    def traits(layer: QuantizedLinear) -> tuple[object, ...]:
        weight, scale = layer.weight, layer.activation_scale
        inputs = (layer.in_features, layer.activations, None if scale is None else scale.tolist())
        return by_row_format(FORMATS[weight.format]), weight.dtype, weight.device, layer.bias is None, inputs

    return all(traits(layer) == traits(layers[0]) for layer in layers)


def _join(layers: tuple[QuantizedLinear, ...]) -> QTensor | None:
    """None if the kernel's order does not keep each layer's rows apart, so that views would not do."""
    dtype, activations = layers[0].weight.dtype, layers[0].activations
    pieces = [wrap(_with_own_row_scales(canonical_parts(layer.weight)), -1, dtype) for layer in layers]
    joined = prepare(torch.cat(list(pieces)), activations)  # type: ignore[arg-type]
    whole, apart = stored_parts(joined), [stored_parts(prepare(piece, activations)) for piece in pieces]
    if any((parts.format, parts.layout) != (whole.format, whole.layout) for parts in apart):
        return None
    by_tensor = list(zip(*(parts.tensors for parts in apart), strict=True))
    if not all(torch.equal(torch.cat(each), tensor) for each, tensor in zip(by_tensor, whole.tensors, strict=True)):
        return None
    views = [tensor.split([len(part) for part in each]) for each, tensor in zip(by_tensor, whole.tensors, strict=True)]
    for layer, parts, (codes, scales, *rest) in zip(layers, apart, zip(*views, strict=True), strict=True):
        shared = parts._replace(codes=codes, scales=scales, global_scale=rest[0] if rest else None)
        layer.weight = nn.Parameter(wrap(shared, -1, dtype), requires_grad=False)  # type: ignore[assignment]
    return joined


def _with_own_row_scales(parts: Parts) -> Parts:
    """Even where the layers' scales are equal now: loading other weights into one must not change its neighbours."""
    return scaled_by_row(parts) if parts.format.has_row_scale else parts
