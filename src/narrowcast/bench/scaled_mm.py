"""torch._scaled_mm as a peer: what it takes, and the operands in the order it wants."""

from functools import partial

import torch
from torch import Tensor

from narrowcast.compat.torch_internals import scaled_mm
from narrowcast.formats.catalog import get_format
from narrowcast.targets import target_of
from narrowcast.tensor import QTensor

SCALED_MM = "_scaled_mm"
_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def takes(format: str, dense: Tensor) -> bool:
    """Whether it multiplies by a weight like `dense` in that FP8 format, on that device."""
    target, (n, k) = target_of(dense.device), dense.shape
    if not target.has("cuda") or target.fp8 is None or dense.dtype == torch.float32:
        return False
    if get_format(format).reach != "block":
        return n % 16 == 0 and k % 16 == 0
    # cuBLAS has block scales from 12.9, on Hopper only, and reads their rows in whole groups of four.
    cuda = tuple(map(int, str(torch.version.cuda).split(".")))
    return target.has("wgmma") and cuda >= (12, 9) and n % 128 == 0 and k % 512 == 0


def takes_rows(format: str, m: int) -> bool:
    return get_format(format).reach != "block" or m % 4 == 0


def product(x: QTensor, w: QTensor) -> partial[Tensor]:
    """x @ w.T with the default accumulation. Whatever needs reordering is done now, not in the call."""
    x_scales, w_scales = x.scales, w.scales
    reach = get_format(w.format).reach
    if reach != "tensor":
        w_scales = w_scales.T
    if reach == "block":
        x_scales = x_scales.T.contiguous().T
    return partial(scaled_mm, as_float8(x), as_float8(w).T, x_scales, w_scales, out_dtype=x.dtype)


def as_float8(q: QTensor) -> Tensor:
    return q.codes.view(_DTYPES[get_format(q.format).element.name])
