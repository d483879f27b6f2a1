"""Recast rows on any GPU, from a plain matrix or a packed one in any order but MXFP4's for FP8.

A block has a few whole rows. For 8 bits it finds their largest values first; if they are longer than its tile, it then
reads them again, from the cache. Nothing is fused into a multiply-add, so the bytes are the twin's.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import ceil_div
from narrowcast.formats.layouts.fragments import FRAGMENTS
from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.decode import NAN_BITS, load_scaled_values, operand_rows
from narrowcast.kernels.common.encode import INF_BITS, Rounding, amax_bits, divide, rounding_of, to_bytes, widen
from narrowcast.kernels.common.encoding import Encoding, convert_method, encoding_of, operand_args
from narrowcast.kernels.contract.entry import Entry, Tile, only_tile
from narrowcast.kernels.contract.launch import Launch, overlap_options
from narrowcast.kernels.contract.specs.recast import INT8, INT8_HADAMARD, LEAST_INT8_AMAX, RecastCall
from narrowcast.kernels.portable.hadamard import butterflies
from narrowcast.kernels.portable.prologue import Input, load_rows, load_through, prologue_args, prologue_steps
from narrowcast.kernels.portable.recast_fragments import Band, load_fragments, measure_fp4, prefetch_share, store_e4m3
from narrowcast.targets import Target

choose_tile = only_tile
_WARP_ROWS = 16  # in a fragment order, a word holds codes of rows r and r + 8 of these
_CODES_AHEAD = 1 << 22  # the best distance on Hopper, where prefetching saves an eighth of the time
_HADAMARD, _LEAST_AMAX = tl.constexpr(INT8_HADAMARD), tl.constexpr(LEAST_INT8_AMAX)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


class Form(NamedTuple):
    """Compile-time constants."""

    in_fragments: bool
    # A fragment's codes are read as they lie in a float32, and their scales can make up for only so much of that.
    shortfall: float
    has_row_scales: bool
    has_spare_bits: bool  # after a row's last code, where anything may stand
    rows: int
    cols: int
    is_one_step: bool
    threads: int  # if it takes the short way from FP4 to e4m3, else 0
    bands_ahead: int  # that it then prefetches


def plan(call: RecastCall, entry: Entry, target: Target, tile: Tile) -> list[Launch]:
    if call.k > tile.k:
        call = call.without_prologue()
    source, out, k, (*experts, n, _) = call.source, call.out, call.k, call.source.shape
    in_fragments, out_cols = call.layout == FRAGMENTS, out.shape[-1]
    encoding = encoding_of(source.format, target)._replace(has_row_scale=False) if isinstance(source, Parts) else None
    form = Form(
        in_fragments,
        2.0**9 if in_fragments and call.formats[0] == "nvfp4" else 1.0,
        has_row_scales=isinstance(source, Parts) and source.row_scales is not None,
        has_spare_bits=encoding is not None and not in_fragments and k * encoding.bits != 8 * operand_args(source)[3],
        rows=tile.m,
        cols=tile.k,
        is_one_step=out_cols <= tile.k,
        threads=tile.warps * target.warp_size if entry.method == "bf16x2" else 0,
        bands_ahead=_CODES_AHEAD // (tile.m * tile.k),
    )
    results = (out, None) if isinstance(out, Tensor) else (out.codes, out.scales)
    constants = (
        form,
        encoding or Encoding(),
        prologue_steps(call.prologue),
        *_out_constants(out, target),
        target.overlaps_launches,
    )
    options = {"num_warps": tile.warps, "enable_fp_fusion": False} | overlap_options(target)
    launches, done, multiple = [], 0, _WARP_ROWS if in_fragments else tile.m
    for span in call.spans:
        first_band, end_band = (
            span.start // multiple * multiple // tile.m,
            ceil_div(span.stop, multiple) * multiple // tile.m,
        )
        place = (span.start, span.stop, first_band, end_band - first_band, done, out.shape[-2])
        args = (*operand_args(source), *prologue_args(call.prologue, n), *results, n, k, out_cols, *place, *constants)
        launches.append(Launch(recast, max(experts, default=1) * (end_band - first_band), args, options))
        done += len(span)
    return launches


def _out_constants(out: Tensor | Parts, target: Target) -> tuple[Encoding, Rounding]:
    if isinstance(out, Tensor):
        return Encoding(), Rounding(0.0, 0, 0, "")
    if out.format is INT8:  # NVIDIA's maximum of floats keeps NaN, from Ampere on
        return Encoding(INT8.name), Rounding(INT8.element.max, 0, 0, "ptx" if target.has("mma.sync") else "")
    rounding = rounding_of(out.format, None, convert_method(out.format, target))
    return encoding_of(out.format, target), rounding._replace(carry=scale_rules.mx_carry("rceil", out.format.element))


@triton.jit
def _rows_of(band: tl.tensor, F: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, F.rows)
    if F.in_fragments:  # the pairs' upper rows, then their lower ones
        pair = band * (F.rows // 2) + at % (F.rows // 2)
        return pair // 8 * 16 + pair % 8 + at // (F.rows // 2) * 8
    else:
        return band * F.rows + at


@triton.jit
def _load(source: Band, step: tl.tensor, F: tl.constexpr, E: tl.constexpr, OUT: tl.constexpr) -> tl.tensor:
    """Float32 values without their row's scale, ready to be rounded. Past the last column they are zeros."""
    rows = _rows_of(source.band, F)
    if F.in_fragments:
        values = load_fragments(source, step, F, E)
    elif E.element == "plain":
        values = load_rows(Input(source.data, source.k, source.n, source.k), rows, step * F.cols, F.cols).to(tl.float32)
    else:
        rows = tl.minimum(rows, source.n - 1)
        operand = operand_rows(
            source.data, source.scales, source.matrix, source.n, rows, source.width, source.blocks, E
        )
        values = load_scaled_values(operand, source.scales, step, F.cols, E)
    if F.has_spare_bits:
        values = tl.where(step * F.cols + tl.arange(0, F.cols)[None, :] < source.k, values, 0.0)
    return butterflies(values, _HADAMARD) if OUT.element == "int8" else values


@triton.jit
def _scales(largest: tl.tensor, F: tl.constexpr, OUT: tl.constexpr, R: tl.constexpr) -> tl.tuple:
    """Each row's scale, and the factor that brings what was loaded into the element's range."""
    amax = largest.to(tl.float32, bitcast=True) * F.shortfall
    if OUT.element == "int8":
        scales, factors = amax * (_HADAMARD**-0.5 / R.max), divide(R.max, tl.maximum(amax, _LEAST_AMAX))
    else:
        exponent = tl.maximum(((amax.to(tl.int32, bitcast=True) + R.carry) >> 23) - R.max_exponent, 1)
        scales = tl.where(largest == 0, 0, exponent << 23).to(tl.float32, bitcast=True)
        factors = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    scales = tl.where(largest < INF_BITS, scales.to(tl.int32, bitcast=True), NAN_BITS).to(tl.float32, bitcast=True)
    return scales, tl.where(largest == 0, 1.0, factors * F.shortfall)


@triton.jit
def _store(
    values: tl.tensor,
    starts: tl.tensor,
    ours: tl.tensor,
    step: tl.tensor,
    out_cols: tl.tensor,
    OUT: tl.constexpr,
    R: tl.constexpr,
) -> None:
    if OUT.element == "int8":
        values = (values + _ROUNDER).to(tl.int32, bitcast=True)
    elif OUT.element != "plain":
        values = to_bytes(values, OUT, R)
    cols = step * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + cols, values.to(starts.dtype.element_ty), ours[:, None] & (cols < out_cols))


@triton.jit(
    do_not_specialize=[
        *("row_scale_stride", "expert_scale_stride", "group_rows", "n", "start", "stop"),
        *("first_band", "bands", "out_first", "out_rows"),
    ],
    do_not_specialize_on_alignment=["row_scales"],
)
def recast(
    data: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    row_scale_stride: tl.tensor,
    expert_scale_stride: tl.tensor,
    first: tl.tensor,  # a prologue's, to `eps`
    first_stride: tl.tensor,
    second: tl.tensor,
    second_stride: tl.tensor,
    head_cols: tl.tensor,
    group_rows: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,  # None for a plain result
    n: tl.tensor,
    k: tl.tensor,
    out_cols: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    first_band: tl.tensor,
    bands: tl.tensor,
    out_first: tl.tensor,  # the row that `start` goes to
    out_rows: tl.tensor,
    F: tl.constexpr,
    E: tl.constexpr,
    P: tl.constexpr,
    OUT: tl.constexpr,
    R: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    matrix, band = (tl.program_id(0) // bands).to(tl.int64), first_band + tl.program_id(0) % bands
    source, rows = Band(data, scales, width, blocks, matrix, band, n, k), _rows_of(band, F)
    ours, places = (rows >= start) & (rows < stop), matrix * out_rows + (rows - start + out_first)
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        if F.threads > 0:
            if tl.program_id(0) < F.bands_ahead:
                prefetch_share(source, band, E)
            prefetch_share(source, band + F.bands_ahead, E)
        tl.extra.cuda.gdc_wait()
    shared = tl.full([F.rows], 1.0, tl.float32)
    if F.has_row_scales:
        shared = tl.load(row_scales + matrix * expert_scale_stride + rows * row_scale_stride, ours, 1.0)
    steps = tl.cdiv(out_cols, F.cols)
    if F.threads > 0:
        runs, largest = measure_fp4(source, F, E)
        own, factors = _scales(largest, F, OUT, R)
        tl.store(out_scales + places, own * shared, ours)
        store_e4m3(runs, factors, out + places * out_cols, ours, out_cols)
        return
    if out_scales is None:
        factors = shared * F.shortfall
    else:
        if P.name == "":
            values = _load(source, 0, F, E, OUT)
        else:  # to INT8, in one step
            x = Input(data, k if head_cols is None else k - head_cols, n, k)
            values = load_through(
                x, rows, 0, first, first_stride, second, second_stride, head_cols, group_rows, eps, F.cols, P, R
            )
            values = butterflies(widen(values, R), _HADAMARD)
        largest = amax_bits(values, R, 1)
        if not F.is_one_step:
            for step in range(1, steps):
                largest = tl.maximum(largest, amax_bits(_load(source, step, F, E, OUT), R, 1))
        own, factors = _scales(largest, F, OUT, R)
        tl.store(out_scales + places, own * shared, ours)
    if F.is_one_step and out_scales is not None:
        _store(values * factors[:, None], out + places * out_cols, ours, 0, out_cols, OUT, R)
    else:
        for done in range(steps):
            step = steps - 1 - done  # the last is the likeliest to be in the cache
            _store(
                _load(source, step, F, E, OUT) * factors[:, None], out + places * out_cols, ours, step, out_cols, OUT, R
            )
