"""The 128x4 order in which Blackwell's block-scaled instructions read their scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.errors import ArgumentError, ArgumentTypeError
from narrowcast.formats.catalog import ceil_div


def swizzled_size(rows: int, cols: int) -> int:
    return 512 * ceil_div(rows, 128) * ceil_div(cols, 4)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Row-major [..., rows, cols] one-byte scales to flat 128x4 tiles, padded with zero bytes."""
    data = _as_bytes(scales)
    if data.ndim < 2:
        raise ArgumentError(f"scales must have rows and columns, but their shape is {tuple(data.shape)}")
    *batch, rows, cols = data.shape
    padded = F.pad(data, (0, -cols % 4, 0, -rows % 128))
    tiles = padded.reshape(*batch, ceil_div(rows, 128), 4, 32, ceil_div(cols, 4), 4)
    return tiles.transpose(-4, -2).flatten(-5).view(scales.dtype)


def unswizzle_scales(flat: Tensor, rows: int, cols: int) -> Tensor:
    """The inverse of `swizzle_scales`. One matrix's bytes may come in any shape; a batch is [..., bytes]."""
    data = _as_bytes(flat)
    row_tiles, col_tiles = ceil_div(rows, 128), ceil_div(cols, 4)
    size = swizzled_size(rows, cols)
    if min(rows, cols) < 0 or size not in (data.numel(), *data.shape[-1:]):
        raise ArgumentError(f"{rows}x{cols} swizzled scales take {size} bytes, but the shape is {tuple(data.shape)}")
    batch = data.shape[:-1] if data.shape[-1] == size else ()
    tiles = data.reshape(*batch, row_tiles, col_tiles, 32, 4, 4).transpose(-4, -2)
    padded = tiles.reshape(*batch, 128 * row_tiles, 4 * col_tiles)
    return padded[..., :rows, :cols].contiguous().view(flat.dtype)


def _as_bytes(scales: Tensor) -> Tensor:
    if scales.element_size() != 1:
        raise ArgumentTypeError(f"only one-byte scales are swizzled, not {scales.dtype}")
    return scales.view(torch.uint8)
