"""The narrow float types, and exact conversion between their codes and float32.

The conversions use integer and float32 arithmetic only. torch's own casts cover four of
the seven types, and whether they saturate depends on the torch version.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

FLOAT32_MANTISSA_BITS = 23
FLOAT32_BIAS = 127
E8M0_NAN = 0xFF


@dataclass(frozen=True)
class Element:
    """A sign, exponent and mantissa type of at most eight bits.

    `specials` says how it spends codes on non-numbers: "none"; "fn" (the top magnitude is
    NaN); "ieee" (the top exponent is inf and NaN); "fnuz" (the code of -0 is NaN).
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    max: float
    specials: Literal["none", "fn", "ieee", "fnuz"]
    dtype: torch.dtype | None = None

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.max))

    @property
    def nan_code(self) -> int:
        """Types without a NaN write 0, and their block's scale carries the NaN."""
        return {"none": 0, "fnuz": 0x80}.get(self.specials, 0x7F)


E4M3 = Element("e4m3", 4, 3, 7, 448.0, "fn", torch.float8_e4m3fn)
E5M2 = Element("e5m2", 5, 2, 15, 57344.0, "ieee", torch.float8_e5m2)
E4M3FNUZ = Element("e4m3fnuz", 4, 3, 8, 240.0, "fnuz", torch.float8_e4m3fnuz)
E5M2FNUZ = Element("e5m2fnuz", 5, 2, 16, 57344.0, "fnuz", torch.float8_e5m2fnuz)
E2M3 = Element("e2m3", 2, 3, 1, 7.5, "none")
E3M2 = Element("e3m2", 3, 2, 3, 28.0, "none")
E2M1 = Element("e2m1", 2, 1, 1, 6.0, "none", torch.float4_e2m1fn_x2)


def encode(x: Tensor, element: Element) -> Tensor:
    """Round float32 to the nearest code, ties to even, saturating. One uint8 a value."""
    dropped_bits = FLOAT32_MANTISSA_BITS - element.mantissa_bits
    lowest_exponent = FLOAT32_BIAS + 1 - element.bias
    magnitude = x.abs().clamp_(max=element.max)
    exponent = (magnitude.view(torch.int32) >> FLOAT32_MANTISSA_BITS).clamp_(min=lowest_exponent)
    # Adding a number whose last place is one step of the narrow type makes the FPU do the rounding.
    magic = (exponent + dropped_bits) << FLOAT32_MANTISSA_BITS
    steps = magnitude.add_(magic.view(torch.float32)).view(torch.int32).sub_(magic)
    codes = steps.add_(exponent.sub_(lowest_exponent) << element.mantissa_bits).to(torch.uint8)
    negative = x.signbit()
    if element.specials == "fnuz":
        negative &= codes != 0
    codes |= negative.to(torch.uint8) * element.sign_bit
    return codes.masked_fill_(x.isnan(), element.nan_code)


def decode(codes: Tensor, element: Element) -> Tensor:
    """The float32 value of each uint8 code."""
    codes = codes.int()
    magnitude = codes & (element.sign_bit - 1)
    exponent = (magnitude >> element.mantissa_bits).clamp_(min=1)
    steps = magnitude - ((exponent - 1) << element.mantissa_bits)
    step = (exponent + (FLOAT32_BIAS - element.bias - element.mantissa_bits)) << FLOAT32_MANTISSA_BITS
    values = steps * step.view(torch.float32)
    if element.specials == "fn":
        values.masked_fill_(magnitude == 0x7F, math.nan)
    elif element.specials == "ieee":
        values.masked_fill_(magnitude == 0x7C, math.inf).masked_fill_(magnitude > 0x7C, math.nan)
    elif element.specials == "fnuz":
        values.masked_fill_(codes == 0x80, math.nan)
    return torch.where(codes >= element.sign_bit, -values, values)


def decode_e8m0(codes: Tensor) -> Tensor:
    """2^(code - 127) in float32; 255 is NaN."""
    # Both ends need the top mantissa bit: it makes 0 the subnormal 2^-127, and turns 255's inf into NaN.
    at_an_end = (codes == 0) | (codes == E8M0_NAN)
    bits = codes.int() << FLOAT32_MANTISSA_BITS | at_an_end.int() << (FLOAT32_MANTISSA_BITS - 1)
    return bits.view(torch.float32)
