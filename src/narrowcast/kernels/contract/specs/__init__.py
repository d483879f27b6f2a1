"""One spec for each family of ops: its variant, its call, a sample of it, and how results are compared."""

import torch

from narrowcast.formats.layouts import LAYOUTS
from narrowcast.formats.parts import CANONICAL
from narrowcast.kernels.contract.calls import Call, Variant
from narrowcast.kernels.contract.specs import (
    add_rms_norm,
    attention,
    cast,
    deal,
    dequantize,
    gate_gradient,
    gated,
    hadamard,
    head_linear,
    input_gradient,
    int8_linear,
    linear,
    lora,
    plain_linear,
    recast,
    recurrent,
    routing,
    sample,
    unpack,
    weight_gradient,
    write_cache,
)

SPECS = (
    linear.SPEC,
    input_gradient.SPEC,
    weight_gradient.SPEC,
    cast.SPEC,
    dequantize.SPEC,
    hadamard.SPEC,
    recast.SPEC,
    int8_linear.SPEC,
    unpack.SPEC,
    attention.SPEC,
    write_cache.SPEC,
    head_linear.SPEC,
    add_rms_norm.SPEC,
    plain_linear.SPEC,
    routing.SPEC,
    deal.SPEC,
    gated.SPEC,
    gate_gradient.SPEC,
    lora.SPEC,
    sample.SPEC,
    *recurrent.SPECS,
)
SPEC_OF = {op: spec for spec in SPECS for op in spec.ops}
COVERING = tuple(variant for spec in SPECS for variant in spec.covering)


def shrunk(variant: Variant) -> Variant:
    return SPEC_OF[variant.op].shrunk(variant)


def sample_call(variant: Variant, rows: int, device: torch.device, layout: str = CANONICAL) -> Call:
    """A made-up call that needs the same binaries as real ones: seeded for checking values, on meta for compiling."""
    return SPEC_OF[variant.op].sample(variant, rows, device).reordered(LAYOUTS[layout].pack)
