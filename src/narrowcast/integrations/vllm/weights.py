"""A weight as a running vLLM holds it: in memory that never moves, and as plain tensors to its compiler."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.checkpoints.contents import Recipe
from narrowcast.errors import UnsupportedError
from narrowcast.formats.layouts import in_layout
from narrowcast.formats.parts import Parts
from narrowcast.ops.linear import grouped_linear, linear
from narrowcast.ops.prepare import prepare
from narrowcast.runtime.replay import replayed
from narrowcast.tensor import QTensor, stored_parts, wrap
from narrowcast.weights.recipes import RecipeChooser


class Options(NamedTuple):
    """Of every product in an engine, as `narrowcast.linear` takes them."""

    batch_invariant: bool = False
    compute: str | None = None


class PackedWeight:
    """A matrix or a stack of experts. With a recipe, its input is quantized."""

    layout: str
    activations: str | None
    bound: float | None

    def __init__(self, parts: Parts, dtype: torch.dtype, recipe: Recipe | None, like: object = None) -> None:
        """With `like`, the weight that this is to replace, it takes that one's order in memory."""
        self.activations, scale, self.bound = recipe or (None, None, None)
        if isinstance(like, PackedWeight):
            parts = in_layout(parts, like.layout)
        else:
            parts = stored_parts(prepare(wrap(parts, -1, dtype), self.activations))
        self.weight = wrap(parts, -1, dtype)
        self.codes, self.scales, self.global_scale = parts.codes, parts.scales, parts.global_scale
        self.format, self.layout, self.shape = parts.format.name, parts.layout, parts.shape
        self.scale = None if scale is None else scale.to(parts.codes.device, copy=True)

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.codes, self.scales, self.global_scale, self.scale]

    def __repr__(self) -> str:
        bound = "" if self.bound is None else f" within {self.bound}"
        return f"{self.format} {self.shape} in {self.layout} order, activations {self.activations}{bound}"

    def multiply(
        self,
        x: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        options: Options,
        offsets: Tensor | None = None,
        epilogue: str | None = None,
    ) -> Tensor:
        if self.bound is not None and self.bound < torch.finfo(x.dtype).max:
            x = torch.where(x.isinf(), x, x.clamp(-self.bound, self.bound))
        settings = (bias, offsets, self.activations, scale, epilogue, options.batch_invariant, options.compute)
        if not torch.compiler.is_compiling():
            return _product(x, self.weight, *settings)
        # vLLM splits, stores and reloads its graphs. An op on plain tensors needs no care at any of those steps.
        weight = (self.codes, self.scales, self.global_scale, self.format, self.layout, self.shape)
        return _opaque_product(x, *weight, *settings)  # type: ignore[no-any-return]


def running_recipe(
    chooser: RecipeChooser, recipe: Recipe | None, op: str, format: str, device: torch.device
) -> Recipe | None:
    """What a layer does to its input, given what the checkpoint says."""
    activations, scale = chooser.running(recipe, op, format, device)
    return None if activations is None else Recipe(activations, scale, recipe.bound if recipe else None)


class PlainWeight:
    """Rows that the checkpoint leaves unquantized, or that vLLM needs decoded."""

    format, scale = "unquantized", None

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.shape = weight, tuple(weight.shape)

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.weight]

    def __repr__(self) -> str:
        return f"{self.format} {self.shape}"

    def multiply(self, x: Tensor, bias: Tensor | None, scale: Tensor | None, options: Options) -> Tensor:
        return F.linear(x, self.weight, bias)


class _Stored(Protocol):
    @property
    def tensors(self) -> list[Tensor | None]: ...


def overwrite(name: str, old: Sequence[_Stored], new: Sequence[_Stored]) -> None:
    """Copy into the running weights, whose addresses CUDA graphs hold. All of them change, or none."""
    targets, sources = ([tensor for each in weights for tensor in each.tensors] for weights in (old, new))
    shapes = [[None if tensor is None else tensor.shape for tensor in tensors] for tensors in (targets, sources)]
    if repr(old) != repr(new) or shapes[0] != shapes[1]:
        raise UnsupportedError(
            f"cannot reload {name} in place, since its new weights or their scales need other memory: it holds "
            f"{old}, and was given {new}. Start vLLM again"
        )
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            if target is not None and source is not None:
                target.copy_(source)


def _product(
    x: Tensor,
    weight: QTensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    activations: str | None,
    scale: Tensor | None,
    epilogue: str | None,
    batch_invariant: bool,
    compute: str | None,
) -> Tensor:
    multiply = linear if offsets is None else partial(grouped_linear, offsets=offsets)
    return multiply(
        x,
        weight,
        bias=bias,
        activations=activations,
        epilogue=epilogue,
        activation_scale=scale,
        batch_invariant=batch_invariant,
        compute=compute,
    )


def _from_tensors(x: Tensor, *args: Any) -> Tensor:
    *stored, shape = args[:6]
    return _product(x, QTensor(*stored, -1, shape, x.dtype), *args[6:])


def _empty_product(x: Tensor, *args: Any) -> Tensor:
    rows, epilogue = args[5][-2], args[10]
    return x.new_empty((*x.shape[:-1], rows // 2 if epilogue == "silu_mul" else rows))


_LIBRARY = torch.library.Library("narrowcast_vllm", "DEF")
_LIBRARY.define(
    "product(Tensor x, Tensor codes, Tensor scales, Tensor? global_scale, str format, str layout, int[] shape, "
    "Tensor? bias, Tensor? offsets, str? activations, Tensor? scale, str? epilogue, bool batch_invariant, "
    "str? compute) -> Tensor"
)
_LIBRARY.impl("product", _from_tensors, "CompositeExplicitAutograd")
for _device in ("CPU", "CUDA"):  # putting the QTensor together again would double the host's time for each call
    _LIBRARY.impl("product", partial(replayed, _from_tensors), _device)
_LIBRARY.impl("product", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("narrowcast_vllm::product", _empty_product, lib=_LIBRARY)
_opaque_product = torch.ops.narrowcast_vllm.product.default
