"""How `compute=` rounds an operand. Kernels give these bytes.

A row's values are its elements times their block scales, in float32. The factor that a whole row shares (NVFP4's global
scale, or FP8's) goes into the new scale unrounded. A row that holds a NaN or an infinity gets the scale NaN.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.formats import codec, scale_rules
from narrowcast.formats.elements import Element, decode_e8m0, encode
from narrowcast.formats.hadamard import butterflies
from narrowcast.formats.parts import Parts
from narrowcast.formats.surgery import cut
from narrowcast.formats.windows import window_elements
from narrowcast.kernels.contract.specs.recast import INT8, INT8_HADAMARD, INT8_ROW_MULTIPLE, LEAST_INT8_AMAX, RecastCall


def to_fp8(values: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """The scale is the least power of two that avoids saturation, so MX and FP8 values keep all their bits."""
    amax = values.abs().amax(-1, keepdim=True)
    scales = decode_e8m0(scale_rules.mx_scale(amax, element, "rceil").clamp_(min=1))
    return encode(values / scales, element), scales.masked_fill_(amax == 0, 0)


def to_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks are rotated first, on both sides of the product. The largest value then becomes 127."""
    values = butterflies(F.pad(values, (0, -values.shape[-1] % INT8_ROW_MULTIPLE)), INT8_HADAMARD)
    amax = values.abs().amax(-1, keepdim=True)
    codes = (values * (amax.new_full((), INT8.element.max) / amax.clamp(min=LEAST_INT8_AMAX))).round_().to(torch.int8)
    return codes, amax.masked_fill_(amax.isinf(), torch.nan) * (INT8_HADAMARD**-0.5 / INT8.element.max)


def recast(call: RecastCall) -> None:
    call = call.without_prologue()
    source, out, done = call.source, call.out, 0
    *experts, _, k = source.shape
    step = max(1, window_elements(call.device) // (k * max(experts, default=1)))
    for span in call.spans:
        for start in span[::step]:
            values, factors = _values(source, start, min(start + step, span.stop))
            place = (..., slice(done, done + values.shape[-2]), slice(None))
            if isinstance(out, Parts):
                codes, scales = to_int8(values) if out.format is INT8 else to_fp8(values, out.format.element)
                out.codes[place], out.scales[place] = codes, scales * factors
            else:
                out[place] = values * factors
            done += values.shape[-2]


def _values(source: Tensor | Parts, start: int, stop: int) -> tuple[Tensor, Tensor | float]:
    """Of some rows, and the factors that they lack."""
    if not isinstance(source, Parts):
        return source[start:stop].float(), 1.0
    rows = cut(source, len(source.shape) - 2, start, stop)
    if (factors := rows.row_scales) is None:
        return codec.dequantize(rows, torch.float32), 1.0
    return codec.dequantize(rows.with_row_scales(factors.new_ones(())), torch.float32), factors
