"""The values that a format can hold, and the scales that are worth trying.

A stored value is element x block factor x unit. The unit is fixed before rounding starts: NVFP4's global scale, an
FP8 format's float32 scale, or 1 for MX. The block factor is MX's and NVFP4's one-byte scale, chosen while rounding.
"""

import torch
from torch import Tensor

from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import Format, ceil_div
from narrowcast.formats.elements import E4M3, FLOAT32_BIAS, FLOAT32_MANTISSA_BITS, Element, decode, decode_e8m0
from narrowcast.formats.packing import split_blocks
from narrowcast.formats.parts import spread_over_rows

_FP8_BLOCK = 16  # any divisor of 128 gives the same result
# Steps from the scale code that plain rounding takes. On SmolLM2, -4 to 11 gained under 0.1% for NVFP4.
_STEPS = {"e4m3": (-2, 7), "e8m0": (-1, 1)}
_NVFP4_HEADROOM = 1.75  # so that the largest block can take those steps too
_FP8_STRETCHES = (1.0, 1.05, 1.19, 1.41, 1.68)  # each puts the values at other places between the elements
_EXPONENT_MASK = 0x7F800000


def block_size(format: Format) -> int:
    return _FP8_BLOCK if format.scale_type == "float32" else format.block_cols


def round_(x: Tensor, element: Element) -> Tensor:
    """`decode(encode(x))` for finite float32, in place and in five steps."""
    x.clamp_(-element.max, element.max)
    lowest = (FLOAT32_BIAS + 1 - element.bias) << FLOAT32_MANTISSA_BITS
    binade = (x.view(torch.int32) & _EXPONENT_MASK).clamp_(min=lowest).view(torch.float32)
    magic = 1.5 * 2.0 ** (FLOAT32_MANTISSA_BITS - element.mantissa_bits)  # its last place is one step
    return x.add_(binade, alpha=magic).sub_(binade, alpha=magic)


def candidates(format: Format, amax: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Scale bytes and their whole scales, [..., candidates, rows], for `amax` and `units` of [..., 1, rows]."""
    if format.scale_type == "float32":
        return torch.zeros_like(units, dtype=torch.uint8), units
    if format.has_global_scale:
        usual = scale_rules.nvfp4_block_scale(amax, units)
    else:
        usual = scale_rules.mx_scale(amax, format.element, None)
    first, last = _STEPS[format.scale_type]
    steps = torch.arange(first, last + 1, device=amax.device).unsqueeze(1)
    lowest, highest = scale_rules.SEARCH_CODES[format.scale_type]
    codes = (usual + steps).clamp_(max(lowest, 1), highest).to(torch.uint8)
    return codes, decode(codes, E4M3) * units if format.has_global_scale else decode_e8m0(codes)


def fixed_scales(
    format: Format, weight: Tensor, energy: Tensor, shared_amax: Tensor | None, kept: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The float32 scales as the format stores them, and as a unit for each block of each row.

    `energy` is each column's mean squared input. `shared_amax` is the largest weight of the layers fused with this one.
    `kept` is the scales, if they are not to be chosen.
    """
    blocks = split_blocks(weight, block_size(format))
    if kept is not None and format.has_row_scale:
        return kept, spread_over_rows(kept, tuple(weight.shape)).expand(blocks.shape[:2])
    if format.reach == "tensor" or format.scale_type != "float32":
        amax = weight.abs().amax() if shared_amax is None else shared_amax.to(weight)
        if format.has_global_scale:
            scale = scale_rules.nvfp4_global_scale(amax) * _NVFP4_HEADROOM
        else:
            scale = scale_rules.fp8_scale(amax, format.element) if format.reach == "tensor" else torch.ones_like(amax)
        return scale, scale.expand(blocks.shape[:2])

    shape = format.scales_shape(tuple(weight.shape))
    rows, columns = (torch.arange(size, device=weight.device) for size in blocks.shape[:2])
    across = len(columns) if format.reach == "row" else ceil_div(format.block_cols, _FP8_BLOCK)

    def tiles(by_block: Tensor) -> Tensor:
        return split_blocks(split_blocks(by_block, across).movedim(0, -1), format.block_rows).permute(2, 0, 1, 3)

    def spread(scales: Tensor) -> Tensor:
        return scales[rows // format.block_rows][:, columns // across]

    def error_of(scales: Tensor) -> Tensor:
        units = spread(scales).unsqueeze(-1)
        errors = round_(blocks / units, format.element).mul_(units).sub_(blocks).square_()
        return tiles(errors.mul_(split_blocks(energy, _FP8_BLOCK)).sum(-1)).sum((2, 3))

    if kept is not None:
        return kept, spread(kept)
    usual = scale_rules.fp8_scale(tiles(blocks.abs().amax(-1)).amax((2, 3)), format.element).view(shape)
    best = torch.stack([error_of(usual * stretch) for stretch in _FP8_STRETCHES]).argmin(0)
    scales = usual * usual.new_tensor(_FP8_STRETCHES)[best]
    return scales, spread(scales)
