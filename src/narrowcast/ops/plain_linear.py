"""Products with unquantized weights. Internal, without gradients, and meant for eager code and graphs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.kernels.contract.specs.plain_linear import PlainCall
from narrowcast.runtime import dispatch
from narrowcast.runtime.replay import replayed
from narrowcast.runtime.selection import serving_entries
from narrowcast.targets import target_of


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`F.linear`. On a GPU it is for a router, whose launch then overlaps its neighbours if the tokens are few.

    A `dtype` is that of the result, as if the operands had been cast to it.
    """
    if dtype is not None and x.is_cpu:
        return F.linear(x.to(dtype), weight.to(dtype), bias)
    is_alike = x.dtype == weight.dtype and (bias is None or (bias.dtype, bias.shape) == (x.dtype, weight.shape[:1]))
    if not is_alike or x.shape[-1:] != weight.shape[1:] or not (x.numel() and weight.numel()):
        return F.linear(x, weight, bias)
    return replayed(_product, x, weight, bias, dtype)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    (n, k), out = weight.shape, x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    bias = None if bias is None else bias.contiguous()
    dispatch.run(PlainCall(x.contiguous().view(-1, k), weight.contiguous(), bias, out.view(-1, n)))
    return out


def is_faster_on_cpu(x: Tensor, weight: Tensor) -> bool:
    """Whether we have a kernel for this product. For a few rows, torch's is far under the speed of memory."""
    if not (x.is_cpu and x.dtype in PLAIN_FORMATS and weight.is_contiguous()):
        return False
    best = serving_entries(PlainCall.op, (PLAIN_FORMATS[x.dtype],), target_of(x.device))[0]
    return not best.is_reference and x.shape[:-1].numel() <= best.max_rows
