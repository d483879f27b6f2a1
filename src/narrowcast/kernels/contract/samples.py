"""Seeded operands for made-up calls, and ways to compare what two kernels make of them."""

import torch
from torch import Tensor

from narrowcast.formats import codec
from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES
from narrowcast.formats.parts import Parts, empty_parts
from narrowcast.kernels.contract.calls import Call

_TOLERANCE = 1e-2  # two roundings of bf16 apart; a misread code or scale is far beyond it


def sample_values(rows: int, cols: int, device: torch.device, seed: int) -> Tensor:
    """Float32 on the CPU, unless `device` is meta."""
    if device.type == "meta":
        return torch.empty(rows, cols, dtype=torch.float32, device=device)
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    # Rows and blocks differ in size, so that a scale taken from the wrong place shows.
    sizes = (draw(rows, 1) + draw(rows, cols // 16 + 1)).div(2).exp()
    return draw(rows, cols) * sizes.repeat_interleave(16, 1)[:, :cols]


def sample_operand(name: str, rows: int, cols: int, device: torch.device, seed: int) -> Tensor | Parts:
    values = sample_values(rows, cols, device, seed)
    return values.to(device, PLAIN_DTYPES[name]) if name in PLAIN_DTYPES else quantized(name, values, device)


def quantized(name: str, values: Tensor, device: torch.device) -> Parts:
    parts = empty_parts(FORMATS[name], values)
    if not values.is_meta:
        codec.quantize_into(parts, values, None, None)
    return parts.map(lambda part: part.to(device))


def bytes_difference(call: Call, expected: Call, slack: float = 0, share_wrong: float = 0) -> str | None:
    """Results must be equal, but for a relative `slack` in floats and a share of all values."""
    for actual, wanted in zip(call.results, expected.results, strict=True):
        close = torch.isclose(actual.cpu().float(), wanted.float(), rtol=slack * actual.is_floating_point(), atol=0)
        wrong = int((~close).sum())
        if wrong > actual.numel() * share_wrong:
            return f"has {wrong} of {actual.numel()} values wrong"
    return None


def sums_difference(out: Tensor | Parts, wanted: Tensor | Parts, tolerance: float = _TOLERANCE) -> str | None:
    actual, expected = _as_float(out), _as_float(wanted)
    # By rows, so that a fault in a few outputs is not lost among the rest.
    errors = (actual - expected).abs() / expected.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if isinstance(out, Parts):  # a sum near a tie may round to the next code
        wrong = int((~(errors < tolerance)).sum())
        return f"has {wrong} of {errors.numel()} values wrong" if wrong > errors.numel() // 100 else None
    error = errors.max().item()
    return None if error < tolerance else f"is off by {error:.2g} of a row's largest value"


def rounding_difference(call: Call, expected: Call) -> str | None:
    """For plain results that `exp` or the order of a sum may move by a rounding or two."""
    pairs = zip(call.results, expected.results, strict=True)
    return next(filter(None, (sums_difference(*pair, 2 * _TOLERANCE) for pair in pairs)), None)


def _as_float(out: Tensor | Parts) -> Tensor:
    return codec.dequantize(out.map(Tensor.cpu), torch.float32) if isinstance(out, Parts) else out.cpu().float()
