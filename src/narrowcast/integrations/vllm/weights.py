"""A weight as a running vLLM holds it: in memory that never moves, and as plain tensors to its compiler."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.checkpoints.contents import Recipe
from narrowcast.formats.layouts import in_layout
from narrowcast.formats.parts import Parts
from narrowcast.models.experts import with_dynamic_scales
from narrowcast.ops.linear import grouped_linear, linear
from narrowcast.ops.prepare import prepare
from narrowcast.runtime.replay import replayed
from narrowcast.tensor import QTensor, stored_parts, wrap
from narrowcast.weights.recipes import RecipeChooser


class Options(NamedTuple):
    """Of every product in an engine, as `narrowcast.linear` takes them."""

    batch_invariant: bool = False
    compute: str | None = None


class RunningWeight:
    """As it is, a plain matrix: rows that the checkpoint leaves unquantized, or that vLLM needs decoded."""

    format = "unquantized"

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.rows, self.tensors = weight, weight.shape[-2], [weight]

    def __repr__(self) -> str:
        """All that a compiled graph depends on."""
        return f"{self.format} {tuple(self.weight.shape)}"

    def decoded(self) -> Tensor:
        """The matrix that an input meets, if it is not quantized."""
        return self.weight

    def multiply(self, x: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        return F.linear(x, self.weight, bias)


class PackedWeight(RunningWeight):
    """A matrix or a stack of experts, with what the checkpoint says of its input. It may be to replace `old`."""

    weight: QTensor

    def __init__(
        self,
        parts: Parts,
        dtype: torch.dtype,
        chooser: RecipeChooser,
        recipe: Recipe | None,
        factors: Tensor | None,
        old: RunningWeight | None,
    ) -> None:
        op, device = "linear" if len(parts.shape) == 2 else "grouped_linear", parts.codes.device
        self.activations, scale = chooser.running(recipe, op, parts.format.name, device)
        self.bound = recipe.bound if recipe and self.activations else None
        self.is_uncalibrated: bool = scale is not None and not (scale > 0).all()  # in all, or in some experts
        if isinstance(old, PackedWeight):
            parts = in_layout(parts, old.layout)
            self.is_uncalibrated |= old.is_uncalibrated and op != "linear"
        else:
            parts = stored_parts(prepare(wrap(parts, -1, dtype), self.activations))
        super().__init__(wrap(parts, -1, dtype))
        self.codes, self.scales, self.global_scale = parts.codes, parts.scales, parts.global_scale
        self.format, self.shape, self.factors = parts.format.name, parts.shape, factors
        self.layout: str = parts.layout
        self.scale = None if scale is None or (op == "linear" and self.is_uncalibrated) else scale.to(device, copy=True)
        self.tensors = [each for each in (*parts.tensors, self.scale, factors) if each is not None]

    def __repr__(self) -> str:
        notes = {f" within {self.bound}": self.bound, ", uncalibrated": self.is_uncalibrated}
        notes[", scaled input"] = self.factors is not None
        inputs = f"{self.activations}{''.join(note for note, holds in notes.items() if holds)}"
        return f"{super().__repr__()} in {self.layout} order, activations {inputs}"

    def decoded(self) -> Tensor:
        values = self.weight.dequantize(torch.float32)
        return (values if self.factors is None else values * self.factors).to(self.weight.dtype)

    def multiply(
        self,
        x: Tensor,
        bias: Tensor | None,
        options: Options,
        experts: Tensor | None = None,
        offsets: Tensor | None = None,
        epilogue: str | None = None,
    ) -> Tensor:
        x, scale = x if self.factors is None else x * self.factors, self.scale
        if self.bound is not None and self.bound < torch.finfo(x.dtype).max:
            x = torch.where(x.isinf(), x, x.clamp(-self.bound, self.bound))
        if experts is not None and scale is not None and self.activations is not None:
            scale = F.pad(scale, (0, 1), value=1.0)  # for the rows of no expert
            scale = with_dynamic_scales(scale, x, experts, self.activations) if self.is_uncalibrated else scale
            scale = scale[experts, None]
        settings = (bias, offsets, self.activations, scale, epilogue, options.batch_invariant, options.compute)
        if not torch.compiler.is_compiling():
            return _product(x, self.weight, *settings)
        # vLLM splits, stores and reloads its graphs. An op on plain tensors needs no care at any of those steps.
        weight = (self.codes, self.scales, self.global_scale, self.format, self.layout, self.shape)
        return _opaque_product(x, *weight, *settings)  # type: ignore[no-any-return]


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
