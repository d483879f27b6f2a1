"""Gradients for x and the bias through a frozen, packed weight. Rounding passes them straight through."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import is_watched
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.kernels.contract.calls import aligned
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.contract.specs.recast import recast_call
from narrowcast.kernels.reference.experts import experts_of_rows
from narrowcast.kernels.reference.linear import EPILOGUES
from narrowcast.ops.hadamard import hadamard
from narrowcast.ops.library import register
from narrowcast.ops.linear_op import Options, product, weight_parts
from narrowcast.ops.quantize import quantize
from narrowcast.runtime import dispatch
from narrowcast.runtime.replay import replayed
from narrowcast.tensor import QTensor


def differentiable_product(
    x: Tensor, w: QTensor, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype, options: Options
) -> Tensor:
    """The epilogue runs after the kernel, on the same float32 sums, since its gradient needs them."""
    bare = options._replace(epilogue=None, out_format=None, out_scale=None, hadamard=None)
    x = x if options.hadamard is None else hadamard(x, options.hadamard)
    sums = ThroughFrozenWeight.apply(x, w, bias, offsets, _product, torch.float32 if options.epilogue else dtype, *bare)
    y = EPILOGUES[options.epilogue](sums).to(dtype)
    return y if options.out_format is None else _StraightThrough.apply(y, options.out_format, options.out_scale)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, format: str, scale: Tensor | float | None) -> Tensor:
        return quantize(y, format, scale=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


class _Packed(NamedTuple):
    """A weight as the op takes it. Plain tensors cost the host far less than a QTensor does, most of all to save."""

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None
    format: str
    layout: str
    shape: Sequence[int]

    @staticmethod
    def of(w: QTensor) -> "_Packed":
        return _Packed(w._codes, w._scales, w._global_scale, w._format, w._layout, tuple(w.shape))


class ThroughFrozenWeight(torch.autograd.Function):
    """`multiply(x, w, bias, offsets, *options)`, which must be the bare product, with its gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: QTensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        multiply: Callable[..., Tensor],
        *options: object,
    ) -> Tensor:
        _save(ctx, _Packed.of(w), offsets)
        ctx.x_dtype = x.dtype
        if _is_eager():
            return replayed(multiply, x, w, bias, offsets, *options)
        return multiply(x, w, bias, offsets, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        w, offsets = _saved(ctx)
        for_x = _input_gradient(gradient.to(ctx.x_dtype), w, offsets) if ctx.needs_input_grad[0] else None
        for_bias = _bias_gradient(gradient, offsets) if ctx.needs_input_grad[2] else None
        return for_x, None, for_bias, *(None for _ in ctx.needs_input_grad[3:])


class _ThroughInputGradient(torch.autograd.Function):
    """The input gradient is linear too, and its own gradient is the forward product."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, w: _Packed, offsets: Tensor | None) -> Tensor:
        _save(ctx, w, offsets)
        return _input_gradient(gradient, w, offsets)

    @staticmethod
    def backward(ctx: Any, second: Tensor) -> tuple[Tensor | None, ...]:
        (*parts, shape), offsets = _saved(ctx)
        w = QTensor(*parts, -1, shape, second.dtype)
        return differentiable_product(second, w, None, offsets, second.dtype, Options()), None, None


def _save(ctx: Any, w: _Packed, offsets: Tensor | None) -> None:
    """Activation checkpointing runs Python thrice for each saved tensor, and the codes alone show a write."""
    ctx.save_for_backward(w.codes, offsets)
    ctx.scales, ctx.global_scale, ctx.format, ctx.layout, ctx.shape = w[1:]


def _saved(ctx: Any) -> tuple[_Packed, Tensor | None]:
    codes, offsets = ctx.saved_tensors
    return _Packed(codes, ctx.scales, ctx.global_scale, ctx.format, ctx.layout, ctx.shape), offsets


def _is_eager() -> bool:
    """Whether nothing needs to see the op, so that a call may skip torch's dispatcher."""
    return not (torch.compiler.is_compiling() or is_watched())


def _product(
    x: Tensor, w: QTensor, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype, *options: Any
) -> Tensor:
    return product(x, w, bias, offsets, dtype, Options(*options))


def input_gradient(gradient: Tensor, w: QTensor, offsets: Tensor | None) -> Tensor:
    """gradient @ w, summed across its blocks."""
    return _input_gradient(gradient, _Packed.of(w), offsets)


def _input_gradient(gradient: Tensor, w: _Packed, offsets: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and gradient.requires_grad:  # create_graph=True
        return _ThroughInputGradient.apply(gradient, w, offsets)  # type: ignore[no-any-return]
    if _is_eager() and offsets is None and gradient.is_cuda and type(gradient) is Tensor:
        return gradient @ replayed(_widened, *w, gradient.dtype)
    return _input_gradient_op(gradient, offsets, *w)  # type: ignore[no-any-return]


def _widened(*args: Any) -> Tensor:
    """At training's sizes, expanding one layer for cuBLAS costs a few percent."""
    *parts, dtype = args
    call = recast_call(weight_parts(*parts), PLAIN_FORMATS[dtype])
    if call.results[0].numel():
        dispatch.run(call)
    return call.results[0]


def _bias_gradient(gradient: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return gradient.unsqueeze(0).flatten(0, -2).sum(0)
    # A matmul and not index_add, which is not deterministic on a GPU.
    experts, count = experts_of_rows(offsets, gradient.shape[0]), offsets.shape[0]
    is_member = experts == torch.arange(count, device=gradient.device)[:, None]
    return is_member.to(gradient.dtype) @ torch.where(experts[:, None] < count, gradient, 0)


def _output(gradient: Tensor, *args: Any) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], args[-1][-1]))


def _run(
    gradient: Tensor,
    offsets: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    layout: str,
    shape: Sequence[int],
) -> Tensor:
    """An op of its own, so that a compiler cannot move the dense weight into the forward pass and keep it."""
    parts, out = (codes, scales, global_scale, format, layout, shape), _output(gradient, shape)
    if offsets is None and not gradient.is_cpu:
        dense = replayed(_widened, *parts[:-1], tuple(shape), gradient.dtype)
        torch.mm(gradient.unsqueeze(0).flatten(0, -2), dense, out=out.unsqueeze(0).flatten(0, -2))
    elif gradient.numel() and out.numel():
        rows, ends = aligned(gradient.reshape(-1, shape[-2])), None if offsets is None else offsets.contiguous()
        dispatch.run(InputGradientCall(rows, weight_parts(*parts), ends, out.view(-1, shape[-1])))
    else:
        out.zero_()
    return out


_input_gradient_op = register("input_gradient", _run, _output)
