"""How a block's largest magnitude becomes its scale. If it is NaN or infinite, a one-byte scale is NaN."""

import math

import torch
from torch import Tensor

from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import Format
from narrowcast.formats.elements import E2M1, E4M3, E8M0_NAN, FLOAT32_MANTISSA_BITS, Element, encode

MX_RULES = ("floor", "ceil", "even", "rceil", "mse")

# "mse" tries these steps from the default scale code, and keeps the default on a tie. In NVFP4, six
# steps up puts the largest value near 4 in place of 6, where e2m1's values lie closer together.
SEARCH_STEPS = {"e8m0": (-1, 1), "e4m3": (-2, 6)}
SEARCH_CODES = {"e8m0": (0, 254), "e4m3": (0x08, 0x7E)}
# Errors are summed as integers, so that no device's order of addition can change the winner.
ERROR_UNIT_BITS = 12  # an error of 2^-12 of the element's top binade counts 1 once squared
MAX_SQUARED_ERROR = 2.0**25  # 32 of them fit int32

# The floors keep all-zero and tiny input away from 0/0.
MIN_FP8_SCALE = 2.0**-126
MIN_NVFP4_BLOCK_SCALE = 2.0**-6
MIN_NVFP4_GLOBAL_SCALE = 2.0**-121  # the least for which (1 / global) / block stays finite


def check_rule(format: Format, rule: str | None) -> str | None:
    """The rule, which may be named in any letter case."""
    allowed = {"e8m0": MX_RULES, "e4m3": ("mse",)}.get(format.scale_type, ())
    if rule is not None and str(rule).lower() not in allowed:
        raise ArgumentError(
            f"scale_rule {rule!r} is not a rule for {format.name}, which has {', '.join(allowed) or 'none'}"
        )
    return rule and rule.lower()


def mx_carry(rule: str | None, element: Element) -> int:
    """What a rule adds to amax's float32 bits, so that they carry into the exponent where it rounds up."""
    one = 1 << FLOAT32_MANTISSA_BITS
    if rule in (None, "mse"):
        rule = "rceil" if element.bits == 8 else "even"
    if rule == "rceil":
        return one - 1 - int((element.max / 2**element.max_exponent - 1) * one)
    return {"floor": 0, "ceil": one - 1, "even": one >> (element.mantissa_bits + 1)}[str(rule)]


def mx_scale(amax: Tensor, element: Element, rule: str | None) -> Tensor:
    """The e8m0 byte of each block."""
    exponent = (amax.view(torch.int32) + mx_carry(rule, element)) >> FLOAT32_MANTISSA_BITS
    codes = (exponent - element.max_exponent).clamp_(min=0)
    return codes.masked_fill_(~amax.isfinite(), E8M0_NAN).to(torch.uint8)


def fp8_scale(amax: Tensor, element: Element) -> Tensor:
    scale = _divide(amax, element.max).clamp_(min=MIN_FP8_SCALE)
    return scale.masked_fill_(scale.isnan(), math.nan)  # CPUs and GPUs produce different NaN bits


def nvfp4_global_scale(amax: Tensor) -> Tensor:
    return _divide(amax, E2M1.max * E4M3.max).clamp_(min=MIN_NVFP4_GLOBAL_SCALE)


def nvfp4_block_scale(amax: Tensor, global_scale: Tensor) -> Tensor:
    """The e4m3 byte of each block."""
    wanted = (_divide(amax, E2M1.max) / global_scale).clamp_(min=MIN_NVFP4_BLOCK_SCALE)
    return encode(wanted.masked_fill_(amax.isinf(), math.nan), E4M3)


def _divide(x: Tensor, divisor: float) -> Tensor:
    # On CUDA, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    return x / x.new_full((), divisor)
