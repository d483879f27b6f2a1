"""Every cast, plain or fused, on any GPU: tile choice and launch."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.parts import Parts, spread_over_rows
from narrowcast.kernels.common.encode import rounding_of
from narrowcast.kernels.common.encoding import encoding_of
from narrowcast.kernels.common.indices import needs_wide_indices
from narrowcast.kernels.contract.entry import Entry, Tile, least_padded
from narrowcast.kernels.contract.launch import Launch
from narrowcast.kernels.contract.specs.cast import QuantizeCall
from narrowcast.kernels.contract.specs.prologue import Gather, LayerNorm
from narrowcast.kernels.portable.prologue import prologue_args, prologue_steps
from narrowcast.kernels.portable.quantize_kernel import quantize
from narrowcast.kernels.reference.casts import intermediate
from narrowcast.targets import Target

_PREFETCH_BYTES_AHEAD = 1 << 20  # gains up to a tenth; at 8 MiB, lines leave L2 again before their turn


def choose_tile(call: QuantizeCall, entry: Entry, target: Target) -> Tile:
    variant = call.variant
    tiles = entry.tiles_for(variant, target)
    if variant.role == "columns":  # a small input wants latency, and so little work a thread
        small, large = tiles
        return large if call.x.numel() >= large.m * large.k * target.processors else small
    return least_padded(tiles, math.prod(call.out.shape) // variant.k, variant.k)


def plan(call: QuantizeCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    variant, format = call.variant, call.out.format
    if tile.role == "whole rows":
        tile = _fitted(tile, variant.k)
    elif tile.role == "columns":  # a thread takes at least 32 values of a column
        tile = tile._replace(warps=min(tile.warps, tile.m * tile.k // (32 * target.warp_size)))
    # Matrices need to stay apart only where blocks or padding run down their columns.
    keeps_apart = tile.role in ("square", "columns") or variant.swizzle
    # No tile holds both a whole row and whole blocks, and a prologue's operands are one matrix each.
    gathers = isinstance(call.prologue, Gather)
    if (variant.has_norm and tile.role != "whole rows") or (call.prologue is not None and keeps_apart and not gathers):
        call = replace(call, x=intermediate(call), other=None, weight=None, summed=None, prologue=None)
    by_rows, by_columns = (None, call.out) if call.is_column_major else (call.out, call.out_transposed)
    x = _as_matrices(call.x.mT if call.is_column_major else call.x, keeps_apart)
    other = None if call.other is None else _as_matrices(call.other, keeps_apart)
    weight = None if call.weight is None else call.weight.contiguous()
    (matrices, x_rows, _), k = x.shape, variant.k
    m, rows_ahead = (call.rows, None) if gathers else (x_rows, _rows_ahead(x, tile, target))
    padded = 128 if variant.swizzle else 1  # the padding of swizzled scales is written too
    row_tiles, col_tiles = ceil_div(m + -m % padded, tile.m), ceil_div(k + -k % padded, tile.k)

    per_row = format.reach == "row" if call.scale is None else call.scale.numel() > 1
    passes = ["static"]
    if call.scale is None and format.has_row_scale:
        passes = ["in tile"] if per_row and tile.role == "whole rows" else ["measuring", "measured"]
    inputs = (*_matrix_args(x), *_matrix_args(other), weight, call.eps, call.summed)
    results = (*_result_args(by_rows, call.scale, passes), *_result_args(by_columns, call.scale, passes))
    args = (*inputs, *prologue_args(call.prologue, x_rows), *results, m, k, rows_ahead, row_tiles, col_tiles)
    options: dict[str, Any] = {
        "E": encoding_of(format, target),
        "R": rounding_of(format, call.rule, entry.method),
        "PER_ROW": per_row,
        "SWIZZLE": variant.swizzle,
        "ROUNDS_FIRST": call.rounds_first,
        "HADAMARD": call.hadamard,
        "P": prologue_steps(call.prologue),
        "BM": tile.m,
        "BK": tile.k,
        "COLUMN_RUN": max(1, tile.m * tile.k // (32 * tile.warps * target.warp_size)),
        "KEEPS_APART": keeps_apart,
        "WIDE": needs_wide_indices(m, k),
        "OVERLAPS": target.overlaps_launches,
        "num_warps": tile.warps,
        "enable_fp_fusion": not isinstance(call.prologue, LayerNorm),  # which rounds between a product and a sum
    }
    if target.has("cuda"):
        options |= {"launch_pdl": target.overlaps_launches, "maxnreg": tile.registers}
    return [Launch(quantize, matrices * row_tiles * col_tiles, args, options | {"SCALE": each}) for each in passes]


def _fitted(tile: Tile, k: int) -> Tile:
    """Shrink a whole-row tile to the power of two that holds k."""
    cols = max(128, 1 << (k - 1).bit_length())
    warps = tile.warps if cols == tile.k else min(tile.warps // 2, max(2, cols // 1024))
    return tile._replace(m=max(1, 1024 // cols), k=cols, warps=warps)


def _rows_ahead(x: Tensor, tile: Tile, target: Target) -> int | None:
    """How far ahead a block prefetches, for tiles so large that a processor holds few."""
    if not target.has("cuda") or tile.role == "rows":
        return None
    return tile.m * ceil_div(_PREFETCH_BYTES_AHEAD, tile.m * x.shape[2] * x.element_size())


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
