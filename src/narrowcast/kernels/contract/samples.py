"""Made-up calls that need the same binaries as real ones: seeded for checking values, on meta for compiling."""

import math
from typing import Any

import torch
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.layouts import fragments
from narrowcast.formats.parts import CANONICAL, Parts, empty_parts
from narrowcast.kernels.contract.calls import (
    CAST_OPS,
    FUSED_OPS,
    MAX_ROW_IN_REGISTERS,
    Call,
    DequantizeCall,
    InputGradientCall,
    LinearCall,
    QuantizeCall,
    Variant,
    quantize_call,
)


def shrunk(variant: Variant) -> Variant:
    """A small variant that Triton specialises alike: it looks at sizes, and at rows of scales, modulo 16."""
    if variant.op in CAST_OPS:  # a cast's tile may depend on k
        return variant._replace(k=min(variant.k, 2 * MAX_ROW_IN_REGISTERS + variant.k % 2048))
    # An output's rows of scales count too, and gate and up each need whole strips.
    period = 1024 if variant.out_format else 128 if variant.epilogue == "silu_mul" or not variant.has_bias else 16
    n = min(variant.n, max(256, period) + variant.n % period)
    return variant._replace(n=n, k=min(variant.k, 2048 + variant.k % 2048), experts=min(variant.experts, 3))


def sample_call(variant: Variant, rows: int, device: torch.device, layout: str = CANONICAL) -> Call:
    """The same values on every device."""
    first, second = variant.formats
    if variant.op == "dequantize":
        source = _operand(first, rows, variant.k, device, seed=0)
        assert isinstance(source, Parts)
        return DequantizeCall(source, torch.empty(rows, variant.k, dtype=PLAIN_DTYPES[second], device=device))
    if variant.op in CAST_OPS:
        return _sample_cast(variant, rows, device)
    weight = _weight(variant, device)
    if layout in fragments.WOVEN:
        weight = fragments.from_canonical(weight, layout)
    # Unequal groups, and one row after the last.
    ends = [(rows - 1) * (at + 1) ** 2 // variant.experts**2 for at in range(variant.experts)]
    offsets = torch.tensor(ends, dtype=torch.int32).to(device) if ends else None
    if variant.op == "grouped_input_gradient":
        gradient = _operand(first, rows, variant.n, device, seed=0)
        assert isinstance(gradient, Tensor)
        assert offsets is not None
        return InputGradientCall(gradient, weight, offsets, gradient.new_full((rows, variant.k), torch.nan))
    return _sample_linear(variant, _operand(first, rows, variant.k, device, seed=0), weight, offsets)


def _weight(variant: Variant, device: torch.device) -> Parts:
    shape = (variant.experts, variant.n, variant.k) if variant.experts else (variant.n, variant.k)
    values = _values(math.prod(shape[:-1]), variant.k, device, seed=1).view(shape)
    is_gated = variant.epilogue == "silu_mul"  # a product of two large sums would overflow fp16
    return _quantized(variant.formats[1], values / variant.k**0.5 if is_gated else values, device)


def _sample_linear(variant: Variant, x: Tensor | Parts, weight: Parts, offsets: Tensor | None) -> LinearCall:
    device, dtype = weight.codes.device, variant.out_dtype or PLAIN_DTYPES.get(variant.formats[0], torch.bfloat16)
    bias = _values(variant.experts or 1, variant.n, device, seed=2).view(weight.shape[:-1])
    cols = variant.n // 2 if variant.epilogue == "silu_mul" else variant.n
    out = torch.full((x.shape[0], cols), torch.nan, dtype=dtype, device=device)
    options = (variant.epilogue, variant.batch_invariant, variant.fast_accumulation)
    given_bias = bias.to(device, variant.bias_dtype or dtype) if variant.has_bias else None
    call = LinearCall(x, weight, given_bias, out, offsets, *options, rounds_to=dtype)
    if variant.out_format is not None:
        format = FORMATS[variant.out_format]
        scale = (16.0 if variant.epilogue == "silu_mul" else variant.k**0.5) / 8
        call.out_scale = out.new_full((), scale, dtype=torch.float32) if format.has_row_scale else None
        call.out = empty_parts(format, out, call.out_scale)
    return call


def _sample_cast(variant: Variant, rows: int, device: torch.device) -> QuantizeCall:
    def values(rows: int, dtype: torch.dtype, seed: int) -> Tensor:
        return _values(rows, variant.k, device, seed).to(device, dtype)

    dtype, norm = PLAIN_DTYPES[variant.formats[0]], variant.norm
    fused: dict[str, Any] = {}
    x = values(rows, dtype, seed=0)
    if norm is not None:
        fused = {"weight": values(1, norm.weight_dtype, seed=2)[0], "eps": 1e-6, "rounds_first": norm.rounds_first}
    if variant.op == "silu_mul_quantize" or (norm is not None and norm.has_residual):
        fused["other"] = values(rows, dtype, seed=1)
    if variant.op not in FUSED_OPS and not x.is_meta:
        x[0] = (x[0] * 8).round() / 8  # ties, and zeros of either sign
        x[1] *= torch.logspace(0, -30, variant.k, base=2).to(x)  # subnormals
    x = x.T if variant.by_columns and variant.op == "quantize" else x
    scale = x.new_full((), 2.0**-6, dtype=torch.float32) if variant.is_static else None
    return quantize_call(variant.op, x, variant.formats[1], scale, variant.rule, variant.swizzle, **fused)


def _values(rows: int, cols: int, device: torch.device, seed: int) -> Tensor:
    if device.type == "meta":
        return torch.empty(rows, cols, dtype=torch.float32, device=device)
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    # Rows and blocks differ in size, so that a scale taken from the wrong place shows.
    sizes = (draw(rows, 1) + draw(rows, cols // 16 + 1)).div(2).exp()
    return draw(rows, cols) * sizes.repeat_interleave(16, 1)[:, :cols]


def _operand(name: str, rows: int, cols: int, device: torch.device, seed: int) -> Tensor | Parts:
    values = _values(rows, cols, device, seed)
    return values.to(device, PLAIN_DTYPES[name]) if name in PLAIN_DTYPES else _quantized(name, values, device)


def _quantized(name: str, values: Tensor, device: torch.device) -> Parts:
    parts = empty_parts(FORMATS[name], values)
    if not values.is_meta:
        codec.quantize_into(parts, values, None, None)
    return parts.map(lambda part: part.to(device))
