"""Every cast, plain or fused, on any GPU: tile choice and launch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts, spread_over_rows
from narrowcast.kernels.calls import QuantizeCall
from narrowcast.kernels.entry import Entry, Tile
from narrowcast.kernels.launch import Launch
from narrowcast.kernels.portable.encode import rounding_of
from narrowcast.kernels.portable.encoding import encoding_of
from narrowcast.kernels.portable.quantize_kernel import quantize
from narrowcast.kernels.reference.quantize import intermediate
from narrowcast.targets import Target

_BLOCKS_TO_FILL_A_PROCESSOR = 8


def choose_tile(call: QuantizeCall, entry: Entry, target: Target) -> Tile:
    """The largest that still fills the chip; a small input wants latency, and so little work a thread."""
    tiles = entry.tiles_for(call.variant.role)
    share = call.x.numel() // (_BLOCKS_TO_FILL_A_PROCESSOR * target.processors)
    return next((tile for tile in reversed(tiles) if tile.m * tile.k <= share), tiles[0])


def plan(call: QuantizeCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    variant, format = call.variant, call.out.format
    if tile.role == "whole rows":
        tile = _fitted(tile, variant.k)
    elif call.weight is not None:  # no tile holds both a whole row and whole blocks, so the norm goes first
        call = replace(call, x=intermediate(call), other=None, weight=None, summed=None)
    x, by_rows, by_columns = (
        (call.x.mT, None, call.out) if call.is_column_major else (call.x, call.out, call.out_transposed)
    )
    # Matrices need to stay apart only where blocks or padding run down their columns.
    keep_apart = tile.role == "square" or variant.swizzle
    x, other = (None if each is None else _as_matrices(each, keep_apart) for each in (x, call.other))
    assert x is not None
    matrices, m, k = x.shape
    per_row = format.reach == "row" if call.scale is None else call.scale.numel() > 1
    passes = ["static"]
    if call.scale is None and format.has_row_scale:
        passes = ["in tile"] if per_row and tile.role == "whole rows" else ["measuring", "measured"]
    padded = 128 if variant.swizzle else 1  # the padding of swizzled scales is written too
    row_tiles, col_tiles = (ceil_div(size + -size % padded, step) for size, step in ((m, tile.m), (k, tile.k)))
    args = (
        *(*_matrix_args(x), *_matrix_args(other)),
        *(None if call.weight is None else call.weight.contiguous(), call.eps, call.summed),
        *(*_result_args(by_rows, call.scale, passes), *_result_args(by_columns, call.scale, passes)),
        *(m, k, row_tiles, col_tiles, encoding_of(format, target), rounding_of(format, call.rule, entry.method)),
    )
    options = {"num_warps": tile.warps, "enable_fp_fusion": False}
    column_run = max(1, tile.m * tile.k // (32 * tile.warps * target.warp_size))
    settings = (per_row, variant.swizzle, call.rounds_first, tile.m, tile.k, column_run)
    return [Launch(quantize, matrices * row_tiles * col_tiles, (*args, each, *settings), options) for each in passes]


def _fitted(tile: Tile, k: int) -> Tile:
    """Shrink a whole-row tile to the power of two that holds k, with at least one warpgroup's work."""
    cols = max(128, 1 << (k - 1).bit_length())
    return tile._replace(m=max(1, 1024 // cols), k=cols, warps=max(4, tile.warps * cols // tile.k))


def _as_matrices(x: Tensor, keep_apart: bool) -> Tensor:
    """[matrices, rows, columns] with adjacent columns: a view where the strides allow one."""
    x = x.reshape(-1, *x.shape[-2:]) if keep_apart else x.reshape(1, -1, x.shape[-1])
    return x if x.stride(2) == 1 else x.contiguous()


def _matrix_args(x: Tensor | None) -> tuple[Any, ...]:
    if x is None:
        return None, None, None
    # A stride that nothing steps by is arbitrary; pin it, or it would ask for another binary.
    return x, x.stride(0) if len(x) > 1 else 0, x.stride(1) if x.shape[1] > 1 else x.shape[2]


def _result_args(out: Parts | None, scale: Tensor | None, passes: list[str]) -> tuple[Any, ...]:
    if out is None:
        return (None,) * 6
    row_scales = given = out.tensors[-1]  # stands in where the format has none
    if "measured" in passes:
        given = torch.zeros_like(row_scales, dtype=torch.int32)
    elif scale is not None:
        given = scale if scale.numel() == 1 else spread_over_rows(row_scales.copy_(scale), out.shape).contiguous()
    blocks = ceil_div(out.shape[-1], out.format.block_cols)
    return out.codes, out.scales, row_scales, given, out.codes.shape[-1], blocks
