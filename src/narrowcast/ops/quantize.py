"""narrowcast.quantize"""

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import FORMATS, get_format
from narrowcast.formats.parts import Parts, empty_parts
from narrowcast.formats.scale_rules import resolve_rule
from narrowcast.formats.validation import checked_row_scale
from narrowcast.kernels import dispatch
from narrowcast.kernels.calls import QuantizeCall
from narrowcast.ops.library import register
from narrowcast.tensor import QTensor, block_dim_of, check_plain_dtype, wrap


def quantize(
    x: Tensor, format: str, dim: int = -1, scale: Tensor | float | None = None, scale_rule: str | None = None
) -> QTensor:
    """Round `x` to a narrow format, with blocks along `dim`.

    `scale` is the static scale of an FP8 tensor or row format, or NVFP4's global scale: a number,
    or a tensor with one value a tensor, an expert or a row. `scale_rule` applies to MX formats.
    """
    described = get_format(format)
    if not isinstance(x, Tensor) or isinstance(x, QTensor):
        raise ArgumentTypeError(f"x must be a plain tensor, not {type(x).__name__}")
    check_plain_dtype("x", x.dtype)
    if x.ndim < described.min_rank:
        raise ArgumentError(f"{described.name} needs at least {described.min_rank} dimensions, but x has {x.ndim}")
    block_dim = block_dim_of(dim, x.ndim)
    rows = x.detach() if block_dim == -1 else x.detach().movedim(block_dim, -1)
    if scale is not None:
        if not described.has_row_scale:
            raise ArgumentError(f"{described.name} computes a scale for each block, and takes no `scale`")
        scale = checked_row_scale("scale", scale, tuple(rows.shape), x.device)
    tensors = _op(rows, described.name, scale, resolve_rule(described, scale_rule))
    return wrap(Parts(described, tuple(rows.shape), *tensors), block_dim, x.dtype)


def _outputs(x: Tensor, format: str, scale: Tensor | None, rule: str | None) -> list[Tensor]:
    return empty_parts(FORMATS[format], x, scale).tensors


def _run(x: Tensor, format: str, scale: Tensor | None, rule: str | None) -> list[Tensor]:
    if scale is not None and scale.is_cpu and not ((scale > 0) & torch.isfinite(scale)).all():
        raise ArgumentError("scale must be positive and finite")
    out = empty_parts(FORMATS[format], x, scale)
    if x.numel():
        dispatch.run(QuantizeCall(x, out, scale is not None, rule))
    elif scale is None:
        out.tensors[-1].fill_(1)
    return out.tensors


_op = register("quantize", _run, _outputs)
