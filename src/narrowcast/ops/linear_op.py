"""The torch.library ops behind `linear` and `grouped_linear`, and the casts around them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS, get_format
from narrowcast.formats.parts import Parts, empty_parts
from narrowcast.kernels.contract.calls import Call, aligned
from narrowcast.kernels.contract.specs.linear import LinearCall, LinearVariant
from narrowcast.kernels.contract.specs.recast import INT8
from narrowcast.kernels.reference import linear as reference
from narrowcast.ops import compute
from narrowcast.ops.hadamard import hadamard
from narrowcast.ops.library import register, schema_of
from narrowcast.ops.quantize import QUANTIZE, as_qtensor, checked_settings, quantize, quantized_rows
from narrowcast.ops.supports import answer
from narrowcast.runtime import dispatch
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor, canonical_parts


class Options(NamedTuple):
    """As `linear` documents them."""

    activation_scale: Tensor | float | None = None
    out_scale: Tensor | float | None = None
    activations: str | None = None
    epilogue: str | None = None
    out_format: str | None = None
    require: str | None = None
    batch_invariant: bool = False
    fast_accumulation: bool = False
    hadamard: int | None = None
    compute: str | None = None


def product(
    x: Tensor, w: QTensor, bias: Tensor | None, offsets: Tensor | None, dtype: torch.dtype, options: Options
) -> Tensor:
    """Of operands that have been checked; without gradients."""
    x_parts: tuple[Any, ...] = (x, None, None, None)
    cast: tuple[str, Tensor | None] | tuple[()] = ()
    if options.activations is not None:
        if offsets is not None and options.activation_scale is None:
            x = _without_unused_rows(x, offsets, options.activations)
        if options.hadamard is None:  # the op casts x itself, since a compiled graph pays for each op that it calls
            x_parts = (x, None, None, None)
            cast = checked_settings(x, options.activations, options.activation_scale, None, False)[:2]
        else:
            x_parts = quantized_rows(x, options.activations, options.activation_scale, options.hadamard)
    elif options.hadamard is not None:
        x_parts = (hadamard(x, options.hadamard), None, None, None)
    elif isinstance(x, QTensor):
        parts = canonical_parts(x)
        x_parts = (parts.codes, parts.scales, parts.global_scale, x._format)
    w_parts = (w._codes, w._scales, w._global_scale, w._format, w._layout, w.shape)
    passed_on = (getattr(options, name) for name in _PASSED_ON)
    args = (*x_parts, *w_parts, bias, dtype, offsets, *passed_on, *cast)
    if options.out_format is None:
        return LINEAR(*args)  # type: ignore[no-any-return]
    if not _kernel_quantizes(options.out_format, options.out_scale):
        return quantize(LINEAR(*args), options.out_format, scale=options.out_scale)
    like = _stand_in(x_parts[0], w.shape, dtype, options.epilogue)
    settings = checked_settings(like, options.out_format, options.out_scale, None, False)
    return as_qtensor(_linear_quantize(*settings[:2], *args), settings, like)


def _without_unused_rows(x: Tensor, offsets: Tensor, format: str) -> Tensor:
    """Whatever lies past the last group must not reach a scale that other rows share."""
    if not get_format(format).scale_spans_rows:
        return x
    return torch.where(torch.arange(x.shape[0], device=x.device)[:, None] < offsets.amax(), x, 0)


def _kernel_quantizes(name: str, scale: Tensor | float | None) -> bool:
    """Whether every tile of the output can find its own scales. If not, a cast follows the matmul."""
    format = get_format(name)
    if format.has_row_scale:
        return scale is not None and (not isinstance(scale, Tensor) or scale.numel() == 1)
    return format.scale_type == "e8m0" and format.element.bits != 6


def _out_shape(x: Tensor, w_shape: Sequence[int], epilogue: str | None) -> tuple[int, ...]:
    return (*x.shape[:-1], w_shape[-2] // 2 if epilogue == "silu_mul" else w_shape[-2])


def _stand_in(x: Tensor, w_shape: Sequence[int], dtype: torch.dtype, epilogue: str | None) -> Tensor:
    """The shape, type and device of the plain output, without its memory."""
    return x.new_empty((), dtype=dtype).expand(_out_shape(x, w_shape, epilogue))


class Arguments(NamedTuple):
    """Of torch.ops.narrowcast.linear, whose schema is made from this."""

    x: Tensor
    x_scales: Tensor | None
    x_global_scale: Tensor | None
    x_format: str | None
    w_codes: Tensor
    w_scales: Tensor
    w_global_scale: Tensor | None
    w_format: str
    w_layout: str
    w_shape: Sequence[int]
    bias: Tensor | None
    dtype: torch.dtype
    # The dispatcher leaves out trailing arguments that have their defaults.
    offsets: Tensor | None = None
    epilogue: str | None = None
    require: str | None = None
    batch_invariant: bool = False
    fast_accumulation: bool = False
    compute: str | None = None
    cast_to: str | None = None  # a plain x is quantized first
    cast_scale: Tensor | None = None

    def empty_output(self) -> Tensor:
        return self.x.new_empty(_out_shape(self.x, self.w_shape, self.epilogue), dtype=self.dtype)

    def first_cast(self, x: Tensor) -> str | None:
        """The format that the op would first round a plain `x` to, for `activations` or for `compute`."""
        if self.cast_to is not None or self.compute is None or self.x_format is not None or self.offsets is not None:
            return self.cast_to
        target, (n, k) = target_of(x.device), map(int, self.w_shape)
        if 0 in (n, k) or math.prod(x.shape[:-1]) < compute.least_rows(target, self.compute):
            return None
        formats = (PLAIN_FORMATS[x.dtype], self.w_format)
        exact = LinearVariant(
            "linear", formats, k, n, self.dtype, has_bias=self.bias is not None, epilogue=self.epilogue
        )
        return compute.input_format(self.compute, exact, target, self.w_layout)

    def with_quantized_x(
        self, format: str, codes: Tensor, scales: Tensor, global_scale: Tensor | None = None
    ) -> "Arguments":
        """After `first_cast`. If that was `compute`'s, it has chosen the arithmetic."""
        chosen = self.compute if self.cast_to else "int8" if format == INT8.name else "fp8"
        x = {"x": codes, "x_scales": scales, "x_global_scale": global_scale, "x_format": format}
        return self._replace(**x, compute=chosen, cast_to=None, cast_scale=None)  # type: ignore[arg-type]

    def empty_parts(self, format: str, scale: Tensor | None) -> Parts:
        return empty_parts(FORMATS[format], _stand_in(self.x, self.w_shape, self.dtype, self.epilogue), scale)


_SCHEMA = schema_of(Arguments)
_PASSED_ON = tuple(name for name in Arguments._fields if name in Options._fields)


def _run(*args: Any) -> Tensor:
    given = Arguments(*args)
    out = given.empty_output()
    _fill(given, out.view(math.prod(out.shape[:-1]), out.shape[-1]), None)
    return out


def _run_quantized(format: str, scale: Tensor | None, *args: Any) -> list[Tensor]:
    if scale is not None and scale.is_cpu and not 0 < scale.item() < math.inf:
        raise ArgumentError("out_scale must be positive and finite")
    given = Arguments(*args)
    out = given.empty_parts(format, scale)
    _fill(given, out.as_matrix(), None if scale is None else scale.view(()))
    return out.tensors


def _fill(given: Arguments, out: Tensor | Parts, out_scale: Tensor | None) -> None:
    if given.cast_to is not None:
        given = given.with_quantized_x(given.cast_to, *QUANTIZE(given.x, given.cast_to, given.cast_scale, None, False))
    batch, k = given.x.shape[:-1], given.w_shape[-1]
    x: Tensor | Parts
    if given.x_format is None or given.x_scales is None:
        x = aligned(given.x.reshape(out.shape[0], k))
    else:
        format, cols = (INT8, given.x.shape[-1]) if given.x_format == INT8.name else (FORMATS[given.x_format], k)
        x = Parts(format, (*batch, cols), given.x, given.x_scales, given.x_global_scale).as_matrix().map(aligned)
    weight = weight_parts(
        given.w_codes, given.w_scales, given.w_global_scale, given.w_format, given.w_layout, given.w_shape
    )
    bias, offsets = (None if each is None else each.contiguous() for each in (given.bias, given.offsets))
    options = (given.epilogue, given.batch_invariant, given.fast_accumulation)
    call = LinearCall(x, weight, bias, out, offsets, *options, out_scale, given.dtype)
    if 0 not in (*out.shape, k):
        check = _require_native if given.require else None
        if given.compute and (rounded := compute.rounded_product(call, given.compute)):
            compute.run(call, rounded, check)
        else:
            dispatch.run(call, check)
        return
    if given.require:
        _require_native(call)
    if 0 not in out.shape:  # only the bias is left
        reference.linear(call)
    elif isinstance(out, Parts) and out_scale is not None:
        out.tensors[-1].copy_(out_scale)


def _require_native(call: Call) -> None:
    found = answer(call.op, call.formats, target_of(call.device), rows=call.rows)
    if found.level != "native":
        raise UnsupportedError(f"{' x '.join(call.formats)} is required to be native, but {found.reason}")


def weight_parts(
    codes: Tensor, scales: Tensor, global_scale: Tensor | None, format: str, layout: str, shape: Sequence[int]
) -> Parts:
    """As kernels take a weight. A slice of rows may leave its scales on any four-byte boundary."""
    global_scale = None if global_scale is None else global_scale.contiguous()
    return Parts(FORMATS[format], tuple(shape), aligned(codes), aligned(scales, 4), global_scale, layout)


LINEAR = register("linear", _run, lambda *args: Arguments(*args).empty_output(), f"({_SCHEMA}) -> Tensor")
_linear_quantize = register(
    "linear_quantize",
    _run_quantized,
    lambda format, scale, *args: Arguments(*args).empty_parts(format, scale).tensors,
    f"(str format, Tensor? scale, {_SCHEMA}) -> Tensor[]",
)
