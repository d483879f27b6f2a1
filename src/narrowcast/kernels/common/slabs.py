"""Multiply by a packed weight one slab at a time: some of its rows, recast to the type that the matmul takes.

Every slab of a call lies in the same memory, which is freed with the call.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from narrowcast.formats.catalog import PLAIN_DTYPES, ceil_div
from narrowcast.formats.parts import Parts
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.kernels.contract.specs.recast import RecastCall, recast_call

# On a GPU most layers are one slab, which saves copying their outputs. A CPU's allocator reuses blocks of this size,
# and would map larger ones anew.
GPU_SLAB_BYTES, CPU_SLAB_BYTES = 256 << 20, 16 << 20
_COLUMN_MULTIPLE = 128  # of the output, so that only the last slab has a partial tile


def by_slabs(call: LinearCall, to: str, multiply: Callable[[RecastCall, Tensor | None, Tensor], None]) -> None:
    """`multiply(recast, bias, out)` must run `recast`, and fill `out` as the call would with its result for a weight.

    The call's own `out` is plain. A slab holds the same rows of every expert, and for silu_mul those of gate and up.
    """
    out, (*experts, n, k) = call.out, call.weight.shape
    assert isinstance(out, Tensor)
    cols, sides = out.shape[1], range(0, n, out.shape[1])
    column_bytes = math.prod(experts) * len(sides) * k * PLAIN_DTYPES.get(to, torch.uint8).itemsize
    most = (CPU_SLAB_BYTES if out.is_cpu else GPU_SLAB_BYTES) // column_bytes
    most = max(_COLUMN_MULTIPLE, most - most % _COLUMN_MULTIPLE)
    if cols <= most:
        multiply(recast_call(call.weight, to), call.bias, out)
        return
    step = ceil_div(cols, ceil_div(cols, most) * _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE  # slabs of about one size
    widest, room = recast_call(call.weight, to, (range(step * len(sides)),)), out.new_empty(len(out), step)
    for first in range(0, cols, step):
        count = min(step, cols - first)
        spans = tuple(range(side + first, side + first + count) for side in sides)
        bias = None if call.bias is None else torch.cat([call.bias[..., span.start : span.stop] for span in spans], -1)
        piece = _shrunk(room, (len(out), count))
        multiply(replace(widest, spans=spans, out=_with_rows(widest.out, count * len(sides))), bias, piece)
        out[:, first : first + count] = piece


def _with_rows(slab: Tensor | Parts, rows: int) -> Tensor | Parts:
    shape = (*slab.shape[:-2], rows, slab.shape[-1])
    if isinstance(slab, Tensor):
        return _shrunk(slab, shape)
    return Parts(slab.format, shape, _shrunk(slab.codes, shape), _shrunk(slab.scales, (*shape[:-1], 1)))


def _shrunk(memory: Tensor, shape: tuple[int, ...]) -> Tensor:
    return memory.view(-1)[: math.prod(shape)].view(shape)
