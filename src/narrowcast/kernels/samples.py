"""Made-up calls that need the same binaries as real ones: seeded for checking values, on meta for compiling."""

from typing import Any

import torch
from torch import Tensor

from narrowcast.formats import codec, fragments
from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.parts import CANONICAL, Parts, empty_parts
from narrowcast.kernels.calls import (
    CAST_OPS,
    FUSED_OPS,
    MAX_ROW_IN_REGISTERS,
    Call,
    DequantizeCall,
    LinearCall,
    QuantizeCall,
    Variant,
    quantize_call,
)


def shrunk(variant: Variant) -> Variant:
    """A small variant that Triton specialises alike: it looks at sizes, and at rows of scales, modulo 16."""
    if variant.op in CAST_OPS:  # a cast's tile may depend on k
        return variant._replace(k=min(variant.k, 2 * MAX_ROW_IN_REGISTERS + variant.k % 2048))
    return variant._replace(n=min(variant.n, 256 + variant.n % 16), k=min(variant.k, 2048 + variant.k % 2048))


def sample_call(variant: Variant, rows: int, device: torch.device, layout: str = CANONICAL) -> Call:
    """The same values on every device."""
    first, second = variant.formats
    if variant.op == "dequantize":
        source = _operand(first, rows, variant.k, device, seed=0)
        assert isinstance(source, Parts)
        return DequantizeCall(source, torch.empty(rows, variant.k, dtype=PLAIN_DTYPES[second], device=device))
    if variant.op in CAST_OPS:
        return _sample_cast(variant, rows, device)
    x = _operand(first, rows, variant.k, device, seed=0)
    weight = _operand(second, variant.n, variant.k, device, seed=1)
    assert isinstance(weight, Parts)
    if layout == fragments.FRAGMENTS:
        weight = fragments.from_canonical(weight)
    out_dtype = variant.out_dtype or PLAIN_DTYPES.get(first, torch.bfloat16)
    bias = _values(1, variant.n, device, seed=2)[0].to(device, variant.bias_dtype or out_dtype)
    return LinearCall(x, weight, bias, torch.full((rows, variant.n), torch.nan, dtype=out_dtype, device=device))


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
    if name in PLAIN_DTYPES:
        return values.to(device, PLAIN_DTYPES[name])
    parts = empty_parts(FORMATS[name], values)
    if not values.is_meta:
        codec.quantize_into(parts, values, None, None)
    return parts.map(lambda part: part.to(device))
