"""Made-up calls that need the same binaries as real ones: seeded for checking values, on meta for compiling."""

import torch
from torch import Tensor

from narrowcast.formats import codec, fragments
from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.parts import CANONICAL, Parts, empty_parts
from narrowcast.formats.scale_rules import resolve_rule
from narrowcast.kernels.calls import Call, DequantizeCall, LinearCall, QuantizeCall, Variant


def shrunk(variant: Variant) -> Variant:
    """A small variant that Triton specialises alike: it looks at sizes, and at rows of scales, modulo 16."""
    return variant._replace(n=min(variant.n, 256 + variant.n % 16), k=min(variant.k, 2048 + variant.k % 2048))


def sample_call(variant: Variant, rows: int, device: torch.device, layout: str = CANONICAL) -> Call:
    """The same values on every device."""
    first, second = variant.formats
    if variant.op == "dequantize":
        source = _operand(first, rows, variant.k, device, seed=0)
        assert isinstance(source, Parts)
        return DequantizeCall(source, torch.empty(rows, variant.k, dtype=PLAIN_DTYPES[second], device=device))
    x = _operand(first, rows, variant.k, device, seed=0)
    if variant.op == "quantize":
        assert isinstance(x, Tensor)
        scale = x.new_full((), 0.01, dtype=torch.float32) if variant.is_static else None
        rule = resolve_rule(FORMATS[second], variant.rule)
        return QuantizeCall(x, empty_parts(FORMATS[second], x, scale), variant.is_static, rule)
    weight = _operand(second, variant.n, variant.k, device, seed=1)
    assert isinstance(weight, Parts)
    if layout == fragments.FRAGMENTS:
        weight = fragments.from_canonical(weight)
    out_dtype = variant.out_dtype or PLAIN_DTYPES.get(first, torch.bfloat16)
    bias = _values(1, variant.n, device, seed=2)[0].to(device, variant.bias_dtype or out_dtype)
    return LinearCall(x, weight, bias, torch.full((rows, variant.n), torch.nan, dtype=out_dtype, device=device))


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
        codec.quantize_into(parts, values, False, resolve_rule(parts.format, None))
    return parts.map(lambda part: part.to(device))
