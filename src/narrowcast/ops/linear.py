"""narrowcast.linear and narrowcast.grouped_linear"""

from typing import Any

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import is_watched
from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import get_format
from narrowcast.kernels.contract.specs.linear import MAX_EXPERTS
from narrowcast.kernels.reference.experts import experts_of_rows
from narrowcast.kernels.reference.linear import EPILOGUES
from narrowcast.ops.compute import checked_compute
from narrowcast.ops.linear_autograd import ThroughFrozenWeight, differentiable_product
from narrowcast.ops.linear_op import Arguments, Options, product
from narrowcast.runtime.replay import replayed
from narrowcast.tensor import QTensor, check_plain_dtype


def linear(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None = None,
    activations: str | None = None,
    epilogue: str | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    out_scale: Tensor | float | None = None,
    require: str | None = None,
    *,
    activation_scale: Tensor | float | None = None,
    batch_invariant: bool = False,
    fast_accumulation: bool = False,
    hadamard: int | None = None,
    compute: str | None = None,
) -> Tensor:
    """x @ w.T + bias: the product of the dequantized operands, summed in float32.

    `x` is a plain tensor or a QTensor [..., K]; `w` is a QTensor [N, K]. With `activations`, x is
    first quantized to that format, with `activation_scale` as its static or global scale.
    With `hadamard`, x's blocks of that size are rotated before all else, for a `w` whose blocks were.

    `epilogue` is "relu", "gelu", "silu" or "silu_mul", for which w's first N/2 rows are the gate. It
    works on the float32 sums. With `out_format`, the result is `quantize(y, out_format, scale=out_scale)`.

    `require="native"` raises rather than emulate. With `batch_invariant`, a row's bits do not depend
    on the other rows. `fast_accumulation` lets FP8 tensor cores keep their short running sum.

    With `compute`, a product with many rows is of both operands rounded to "fp8" or "int8"; "8bit" takes
    whichever makes this chip faster. `w` itself is not changed.
    """
    options = (activations, epilogue, out_format, require, batch_invariant, fast_accumulation, hadamard, compute)
    return _linear(x, w, bias, None, activation_scale, out_scale, out_dtype, options)


def grouped_linear(
    x: Tensor,
    w: QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activations: str | None = None,
    epilogue: str | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    out_scale: Tensor | float | None = None,
    require: str | None = None,
    *,
    activation_scale: Tensor | float | None = None,
    batch_invariant: bool = False,
    fast_accumulation: bool = False,
    hadamard: int | None = None,
    compute: str | None = None,
) -> Tensor:
    """`linear` with a weight for each group of rows: x is [M, K], w is [E, N, K] and bias is [E, N].

    `offsets` holds each group's end row, as int32 on x's device. Groups may be empty and of any
    size, and rows past the last offset come out as zeros. Nothing waits for the GPU.
    `activation_scale` and `out_scale` may also hold one value an expert, [E], or one a row, [M, 1].
    """
    if not isinstance(offsets, Tensor) or offsets.dtype != torch.int32:
        found = offsets.dtype if isinstance(offsets, Tensor) else type(offsets).__name__
        raise ArgumentTypeError(f"offsets must be an int32 tensor, not {found}")
    options = (activations, epilogue, out_format, require, batch_invariant, fast_accumulation, hadamard, compute)
    return _linear(x, w, bias, offsets, activation_scale, out_scale, out_dtype, options)


def _linear(x: Tensor, w: QTensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """Checks and torch's dispatcher cost more than a small matmul, so a plain eager call that repeats skips them."""
    if is_plain_call(x, bias):
        return replayed(_checked_linear, x, w, bias, *rest)
    if _only_adds_gradients(x, w, Options(None, None, *rest[-1])):
        return ThroughFrozenWeight.apply(x, w, bias, rest[0], _checked_linear, *rest[1:])  # type: ignore[no-any-return]
    return _checked_linear(x, w, bias, *rest)


def is_plain_call(x: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing but the kernels has a part in it: no compiler, subclass, gradient, autocast or mode."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or (torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)))
        or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
        or is_watched()
    )


def _only_adds_gradients(x: Tensor, w: QTensor, options: Options) -> bool:
    """Whether the same replay can serve in training: nothing has a gradient but the product, and x needs no cast."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or type(w) is not QTensor or is_watched():
        return False
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.get_autocast_dtype(device)
    is_bare = options.epilogue is None and options.out_format is None and options.hadamard is None
    return x.requires_grad and is_bare and not is_cast


def _checked_linear(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    activation_scale: Tensor | float | None,
    out_scale: Tensor | float | None,
    dtype: torch.dtype | None,
    others: tuple[Any, ...],
) -> Tensor:
    options = Options(activation_scale, out_scale, *others)
    options = options._replace(compute=checked_compute(options.compute))
    check_operands(x, w, bias, offsets)
    _check_options(x, w, options)
    if offsets is not None:
        options = options._replace(
            activation_scale=_by_row("activation_scale", options.activation_scale, offsets, x.shape[0]),
            out_scale=_by_row("out_scale", options.out_scale, offsets, x.shape[0]),
        )
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
    dtype = dtype or x.dtype
    check_plain_dtype("out_dtype", dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return differentiable_product(x, w, bias, offsets, dtype, options)
    return product(x, w, bias, offsets, dtype, options)


def arguments_of(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None,
    activations: str | None,
    compute: str | None,
    epilogue: str | None = None,
) -> Arguments:
    """Of the op, for a caller that makes its first cast."""
    check_operands(x, w, bias, None)
    weight = (w._codes, w._scales, w._global_scale, w._format, w._layout, w.shape)
    cast_to, compute = activations and get_format(activations).name, checked_compute(compute)
    return Arguments(x, None, None, None, *weight, bias, x.dtype, epilogue=epilogue, compute=compute, cast_to=cast_to)


def _by_row(name: str, scale: Tensor | float | None, offsets: Tensor, rows: int) -> Tensor | float | None:
    """A vector always holds one scale an expert, so that its meaning cannot change when M equals E."""
    if not isinstance(scale, Tensor) or scale.ndim != 1 or scale.shape[0] == 1:
        return scale
    if scale.shape != offsets.shape or scale.device != offsets.device:
        raise ArgumentError(
            f"{name} must hold one value, one an expert ({offsets.shape[0]},) or one a row ({rows}, 1), on "
            f"{offsets.device}; it is {tuple(scale.shape)} on {scale.device}"
        )
    return scale[experts_of_rows(offsets, rows).clamp(max=scale.shape[0] - 1)].unsqueeze(1)


def check_operands(x: Tensor, w: QTensor, bias: Tensor | None, offsets: Tensor | None) -> None:
    if not isinstance(w, QTensor):
        raise ArgumentTypeError(f"w must be a QTensor, not {type(w).__name__}; see narrowcast.quantize")
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"x must be a tensor, not {type(x).__name__}")
    check_plain_dtype("x", x.dtype)
    x_shape, w_shape, device = tuple(x.shape), tuple(w.shape), w.device
    has_ranks = len(w_shape) == 2 and len(x_shape) > 0 if offsets is None else (len(x_shape), len(w_shape)) == (2, 3)
    if not has_ranks or x_shape[-1] != w_shape[-1]:
        wanted = "x must be [..., K] and w [N, K]" if offsets is None else "x must be [M, K] and w [E, N, K]"
        raise ArgumentError(f"{wanted}, but x is {x_shape} and w is {w_shape}")
    x_dim = x._block_dim if isinstance(x, QTensor) else -1
    if x_dim != -1 or w._block_dim != -1:
        raise ArgumentError(f"blocks must run along K (dim -1), but x has dim {x_dim} and w has dim {w._block_dim}")
    for name, operand in (("x", x), ("bias", bias), ("offsets", offsets)):
        if operand is not None and operand.device != device:
            raise ArgumentError(f"{name} is on {operand.device}, but w is on {device}")
    if bias is not None:
        check_plain_dtype("bias", bias.dtype)
        if bias.shape != w_shape[:-1]:
            raise ArgumentError(f"bias must have shape {w_shape[:-1]} like w's rows, not {tuple(bias.shape)}")
    if offsets is not None:
        if offsets.shape != w_shape[:1]:
            raise ArgumentError(f"offsets must hold one end row an expert: it is {tuple(offsets.shape)}, w {w_shape}")
        if not 0 < w_shape[0] <= MAX_EXPERTS:
            raise ArgumentError(f"w must hold 1 to {MAX_EXPERTS} experts, not {w_shape[0]}")


def _check_options(x: Tensor, w: QTensor, options: Options) -> None:
    if options.activations is not None and isinstance(x, QTensor):
        raise ArgumentError(f"x is already {x.format}, so `activations` does not apply")
    if options.hadamard is not None and isinstance(x, QTensor):
        raise ArgumentError(f"x is already {x.format}, so `hadamard` does not apply; give it to `quantize`")
    if not isinstance(options.epilogue, str | None) or options.epilogue not in EPILOGUES:
        raise ArgumentError(f"epilogue must be one of {', '.join(filter(None, EPILOGUES))}, not {options.epilogue!r}")
    if options.epilogue == "silu_mul" and w.shape[-2] % 2:
        raise ArgumentError(f"silu_mul needs as many gate rows as up rows, but w is {tuple(w.shape)}")
    if options.compute is not None and options.batch_invariant:
        raise ArgumentError("`compute` rounds only where there are many rows, which batch_invariant forbids")
    if options.require not in (None, "native"):
        raise ArgumentError(f"require must be 'native' or None, not {options.require!r}")
    _check_cast("activations", options.activations, "activation_scale", options.activation_scale, options)
    _check_cast("out_format", options.out_format, "out_scale", options.out_scale, options)


def _check_cast(name: str, format: str | None, scale_name: str, scale: Any, options: Options) -> None:
    if format is None:
        if scale is not None:
            raise ArgumentError(f"{scale_name} needs `{name}`, the format it belongs to")
    elif options.batch_invariant and scale is None and get_format(format).scale_spans_rows:
        raise ArgumentError(
            f"{name}={format!r} takes a scale from many rows, which batch_invariant forbids: "
            f"give a static {scale_name}, or use a format with scales by row or by block of one row"
        )
