"""narrowcast.quantize and narrowcast.quantize_both, and what the fused casts share with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import Op
from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import FORMATS, get_format
from narrowcast.formats.hadamard import check_size
from narrowcast.formats.parts import CANONICAL, SWIZZLED, Parts
from narrowcast.formats.scale_rules import check_rule
from narrowcast.formats.validation import checked_row_scale
from narrowcast.kernels.contract.calls import aligned
from narrowcast.kernels.contract.specs.cast import MAX_FUSED_HADAMARD, QuantizeCall, quantize_call
from narrowcast.kernels.contract.specs.prologue import Gather, Gelu, Prologue, result_like
from narrowcast.kernels.contract.specs.recast import INT8, INT8_ROW_MULTIPLE, RecastCall
from narrowcast.ops.hadamard import hadamard as rotate
from narrowcast.ops.library import register
from narrowcast.runtime import dispatch
from narrowcast.tensor import QTensor, block_dim_of, check_plain_dtype

# A cast op's last arguments: format, static scale, scale rule, and whether scales are swizzled.
Settings = tuple[str, Tensor | None, str | None, bool]


def quantize(
    x: Tensor,
    format: str,
    dim: int = -1,
    scale: Tensor | float | None = None,
    scale_rule: str | None = None,
    *,
    swizzle: bool = False,
    hadamard: int | None = None,
) -> QTensor:
    """Round `x` to a narrow format, with blocks along `dim`.

    `scale` is the static scale of an FP8 tensor or row format, or NVFP4's global scale: a number,
    or a tensor with one value a tensor, an expert or a row. `scale_rule` is "floor", "ceil", "even"
    or "rceil" for MX, or "mse" for MX and NVFP4. With `swizzle`, scales are written in the 128x4 order.
    With `hadamard`, each block of that many values along `dim` is rotated first, and stays so.
    """
    check_plain("x", x)
    block_dim = block_dim_of(dim, x.ndim)
    rows = x.detach() if block_dim == -1 else x.detach().movedim(block_dim, -1)
    settings = checked_settings(rows, format, scale, scale_rule, swizzle)
    return as_qtensor(_cast(rows, hadamard, settings), settings, x, block_dim)


def quantized_rows(
    x: Tensor, format: str, scale: Tensor | float | None, hadamard: int | None = None
) -> tuple[Tensor, Tensor, Tensor | None, str]:
    """`quantize`'s codes, scales, global scale and format. torch.export cannot trace the making of a QTensor."""
    settings = checked_settings(x, format, scale, None, False)
    codes, scales, *rest = _cast(x.detach(), hadamard, settings)
    return codes, scales, rest[0] if rest else None, settings[0]


def _cast(x: Tensor, size: int | None, settings: Settings) -> list[Tensor]:
    if size is not None:
        check_size(size, x.shape[-1])
    if size is not None and size > MAX_FUSED_HADAMARD:
        x, size = rotate(x, size), None
    tensors: list[Tensor] = QUANTIZE(x, *settings) if size is None else _hadamard_quantize(x, size, *settings)
    return tensors


def quantize_both(
    x: Tensor, format: str, scale: Tensor | float | None = None, scale_rule: str | None = None, *, swizzle: bool = False
) -> tuple[QTensor, QTensor]:
    """`quantize` along dim -1 and along dim -2, from one read of `x`; two if a dynamic scale must be found first."""
    check_plain("x", x)
    if x.ndim < 2:
        raise ArgumentError(f"x must have rows and columns, but its shape is {tuple(x.shape)}")
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ArgumentError(
            f"scale must be one value, to serve rows and columns, but its shape is {tuple(scale.shape)}"
        )
    settings = checked_settings(x, format, scale, scale_rule, swizzle)
    tensors = _quantize_both(x.detach(), *settings)
    half = len(tensors) // 2
    return as_qtensor(tensors[:half], settings, x), as_qtensor(tensors[half:], settings, x, -2)


def check_plain(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or isinstance(x, QTensor):
        raise ArgumentTypeError(f"{name} must be a plain tensor, not {type(x).__name__}")
    check_plain_dtype(name, x.dtype)
    if x.ndim == 0:
        raise ArgumentError(f"{name} must have at least one dimension")


def checked_settings(x: Tensor, format: str, scale: Tensor | float | None, rule: str | None, swizzle: bool) -> Settings:
    described = get_format(format)
    rule = check_rule(described, rule)
    if swizzle and described.scale_type == "float32":
        raise ArgumentError(f"only MX and NVFP4 scales are swizzled, not those of {described.name}")
    if x.ndim < 2 and (swizzle or described.min_rank == 2):
        raise ArgumentError(f"{'swizzling' if swizzle else described.name} needs at least 2 dimensions, but x has one")
    if scale is None:
        return described.name, None, rule, swizzle
    if not described.has_row_scale:
        raise ArgumentError(f"{described.name} computes a scale for each block, and takes no `scale`")
    return described.name, checked_row_scale("scale", scale, tuple(x.shape), x.device), rule, swizzle


def as_qtensor(
    tensors: list[Tensor], settings: Settings, like: Tensor, block_dim: int = -1, dtype: torch.dtype | None = None
) -> QTensor:
    format, _, _, swizzle = settings
    global_scale = tensors[2] if FORMATS[format].has_global_scale else None
    layout = SWIZZLED if swizzle else CANONICAL
    return QTensor(
        tensors[0], tensors[1], global_scale, format, layout, block_dim, tuple(like.shape), dtype or like.dtype
    )


def register_cast(name: str, inputs: str, make_call: Callable[..., QuantizeCall]) -> Any:
    """An op that takes `inputs` and the Settings, and returns the results of the call made from them."""
    schema = _cast_schema(inputs)
    return register(name, lambda *args: _run(make_call(*args)), lambda *args: make_call(*args).results, schema)


def register_cast_after(name: str, inputs: str, operands: Callable[..., tuple[Tensor, Prologue | None]]) -> Op:
    """Likewise for an x and its prologue, which `operands` makes of `inputs`. The format may be `compute=`'s INT8."""

    def results(is_real: bool, *args: Any) -> list[Tensor]:
        (x, prologue), settings = operands(*args[:-4]), args[-4:]
        if settings[0] == INT8.name:
            return _int8_rows(x, prologue, is_real)
        call = quantize_call("quantize", x, *settings, prologue=prologue)
        return _run(call) if is_real else call.results

    op: Op = register(name, partial(results, True), partial(results, False), _cast_schema(inputs))
    return op


def _cast_schema(inputs: str) -> str:
    return f"({inputs}, str format, Tensor? scale, str? rule, bool swizzle) -> Tensor[]"


def _int8_rows(x: Tensor, prologue: Prologue | None, is_real: bool) -> list[Tensor]:
    *batch, k = result_like(x, prologue).shape
    codes = x.new_empty((*batch, k + -k % INT8_ROW_MULTIPLE), dtype=torch.int8)
    scales = x.new_empty((*batch, 1), dtype=torch.float32)
    if is_real:
        rows = aligned(x.reshape(-1, x.shape[-1]))
        if isinstance(prologue, Gelu) and prologue.head is not None:
            prologue = prologue._replace(head=prologue.head.reshape(len(rows), -1))
        out = Parts(INT8, tuple(codes.shape), codes, scales).as_matrix()
        dispatch.run(RecastCall(rows, (range(len(rows)),), out, prologue))
    return [codes, scales]


def _run(call: QuantizeCall) -> list[Tensor]:
    scale = call.scale
    if scale is not None and scale.is_cpu and not ((scale > 0) & torch.isfinite(scale)).all():
        raise ArgumentError("scale must be positive and finite")
    if call.out.codes.numel():
        dispatch.run(call)
    else:
        for result in call.results:
            if scale is not None and result.dtype == torch.float32:  # only a scale can have an element
                result.copy_(scale)
            else:
                result.fill_(1)
    return call.results


QUANTIZE = register_cast_after("quantize", "Tensor x", lambda x: (x, None))
_hadamard_quantize = register_cast(
    "hadamard_quantize",
    "Tensor x, int size",
    lambda x, size, *settings: quantize_call("quantize", x, *settings, hadamard=size),
)
_quantize_both = register_cast("quantize_both", "Tensor x", partial(quantize_call, "quantize_both"))
GATHER_QUANTIZE_BOTH = register_cast(
    "gather_quantize_both",
    "Tensor x, Tensor index",
    lambda x, index, *settings: quantize_call("quantize_both", x, *settings, prologue=Gather(index.contiguous())),
)
