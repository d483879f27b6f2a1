"""Quantize and dequantize along the last dimension, a window at a time."""

import torch
from torch import Tensor

from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import Format
from narrowcast.formats.elements import E4M3, decode, decode_e8m0, encode
from narrowcast.formats.packing import pack, split_blocks, unpack_values
from narrowcast.formats.parts import Parts, spread_over_rows
from narrowcast.formats.windows import Window, codes_window, scales_window, windows


def quantize_into(out: Parts, x: Tensor, scale: Tensor | None, rule: str | None) -> None:
    """`scale` is a static FP8 scale or NVFP4 global scale. `out` must be canonical."""
    format = out.format
    if format.has_row_scale:
        out.tensors[-1].copy_(dynamic_scale(x, format) if scale is None else scale)
    for window in windows(out.shape, x.device, format.block_rows):
        scaled = _scale_down(x[window].float(), out, window, rule)
        out.codes[codes_window(window, format)] = pack(encode(scaled, format.element), format.element.bits)


def dynamic_scale(x: Tensor, format: Format) -> Tensor:
    """The scale that needs a pass over whole rows before any element can be rounded."""
    amax = x.new_zeros((*x.shape[:-1], 1) if format.reach == "row" else (), dtype=torch.float32)
    for window in windows(x.shape, x.device):
        magnitudes = x[window].abs()
        if format.has_global_scale:
            magnitudes.nan_to_num_(nan=0.0, posinf=0.0)  # these spoil their own block only
        if format.reach == "row":
            amax[window[:-1]] = torch.maximum(amax[window[:-1]], magnitudes.amax(-1, keepdim=True))
        else:
            amax = torch.maximum(amax, magnitudes.amax())
    if format.has_global_scale:
        return scale_rules.nvfp4_global_scale(amax)
    return scale_rules.fp8_scale(amax, format.element)


def _scale_down(x: Tensor, parts: Parts, window: Window, rule: str | None) -> Tensor:
    """Bring a window's values into the element's range, and store its block scales in `parts`."""
    format = parts.format
    if format.reach != "block":
        # Under a static scale, an infinity would saturate to an ordinary number.
        return x.masked_fill(x.isinf(), torch.nan) / spread_over_rows(parts.scales, parts.shape)[window[:-1]]
    blocks = split_blocks(x, format.block_cols)
    amax = blocks.abs().amax(-1)
    if format.block_rows > 1:
        amax = split_blocks(amax.mT, format.block_rows).amax(-1).mT
    global_scale = None if parts.row_scales is None else parts.row_scales[window[:-1]]
    if global_scale is not None:
        scales = scale_rules.nvfp4_block_scale(amax, global_scale)
    elif format.scale_type == "e8m0":
        scales = scale_rules.mx_scale(amax, format.element, rule)
    else:
        scales = scale_rules.fp8_scale(amax, format.element)
    if rule == "mse":
        scales = _least_error_scales(blocks, scales, global_scale, format)
    parts.scales[scales_window(window, format)] = scales
    return _divide_blocks(blocks, _block_factors(scales, format, x), global_scale).flatten(-2)[..., : x.shape[-1]]


def _divide_blocks(blocks: Tensor, factors: Tensor, global_scale: Tensor | None) -> Tensor:
    if global_scale is None:
        return blocks / factors.unsqueeze(-1)
    return blocks * (global_scale.reciprocal() / factors).unsqueeze(-1)  # torchao's order of rounding


def _least_error_scales(blocks: Tensor, default: Tensor, global_scale: Tensor | None, format: Format) -> Tensor:
    element, default_factors = format.element, _block_factors(default, format, blocks)

    def error_of(scales: Tensor) -> Tensor:
        factors = _block_factors(scales, format, blocks)
        scaled = _divide_blocks(blocks, factors, global_scale)
        unit = factors / default_factors * 2.0 ** (scale_rules.ERROR_UNIT_BITS - element.max_exponent)
        errors = ((decode(encode(scaled, element), element) - scaled) * unit.unsqueeze(-1)).square_()
        most = scale_rules.MAX_SQUARED_ERROR
        return errors.nan_to_num_(nan=most).clamp_(max=most).int().sum(-1)

    best, least = default, error_of(default)
    first, last = scale_rules.SEARCH_STEPS[format.scale_type]
    for step in filter(None, range(first, last + 1)):
        scales = (default.int() + step).clamp_(*scale_rules.SEARCH_CODES[format.scale_type]).to(torch.uint8)
        error = error_of(scales)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best


def dequantize(parts: Parts, dtype: torch.dtype) -> Tensor:
    out = parts.codes.new_empty(parts.shape, dtype=dtype)
    dequantize_into(out, parts)
    return out


def dequantize_into(out: Tensor, parts: Parts) -> None:
    """The values, computed in float32 and rounded once to the type of `out`."""
    for window in windows(parts.shape, out.device, parts.format.block_rows):
        out[window] = dequantize_window(parts, window)


def dequantize_window(parts: Parts, window: Window) -> Tensor:
    format, cols = parts.format, window[-1].stop - window[-1].start
    values = unpack_values(parts.codes[codes_window(window, format)], format.element, cols)
    if format.reach != "block":
        return values.mul_(spread_over_rows(parts.scales, parts.shape)[window[:-1]])
    factors = _block_factors(parts.scales[scales_window(window, format)], format, values)
    if parts.global_scale is not None:
        factors = factors * spread_over_rows(parts.global_scale, parts.shape)[window[:-1]]
    return split_blocks(values, format.block_cols).mul_(factors.unsqueeze(-1)).flatten(-2)[..., :cols]


def _block_factors(scales: Tensor, format: Format, values: Tensor) -> Tensor:
    """Stored block scales as float32, with one row for each row of `values`."""
    if format.scale_type == "e8m0":
        return decode_e8m0(scales)
    if format.scale_type == "e4m3":
        return unpack_values(scales, E4M3, scales.shape[-1])
    if format.block_rows > 1:
        return scales.repeat_interleave(format.block_rows, -2)[..., : values.shape[-2], :]
    return scales
