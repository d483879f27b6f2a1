"""The op behind QTensor.dequantize."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.ops.library import register
from narrowcast.runtime import dispatch


def _output(codes: Tensor, *args: Any) -> Tensor:
    *_, shape, dtype = args
    return codes.new_empty(shape, dtype=dtype)


def _run(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    layout: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    out = _output(codes, shape, dtype)
    if out.numel():
        dispatch.run(DequantizeCall(Parts(FORMATS[format], tuple(shape), codes, scales, global_scale, layout), out))
    return out


register("dequantize", _run, _output)
