"""Time the casts against a copy's bandwidth, and beside torch.compile of the plain formula."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowcast.bench.cell import OURS
from narrowcast.bench.timing import copies_for, time_side_by_side
from narrowcast.errors import NarrowcastError
from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import Format, get_format
from narrowcast.formats.elements import E4M3, decode, decode_e8m0, encode
from narrowcast.formats.packing import pack
from narrowcast.ops.fused import rms_norm_quantize, silu_mul_quantize
from narrowcast.ops.quantize import quantize, quantize_both
from narrowcast.tensor import QTensor

COMPILED, COPY = "torch.compile", "copy"
CASES = (
    *(f"rows {name}" for name in ("fp8_e4m3", "fp8_e4m3:row", "fp8_e4m3:1x128", "mxfp8", "mxfp4", "nvfp4")),
    *(f"columns {name}" for name in ("mxfp8", "mxfp4", "nvfp4")),
    "both mxfp8",
    *(f"silu_mul {name}" for name in ("fp8_e4m3", "mxfp8", "nvfp4")),
    *(f"{op} {name}" for op in ("rms_norm", "add_rms_norm") for name in ("fp8_e4m3:row", "mxfp8", "nvfp4")),
)
_EPS = 1e-6


class CastCell(NamedTuple):
    case: str
    rows: int
    cols: int
    microseconds: dict[str, float]
    share_of_copy: float  # bytes read and written a second, over a copy's


@torch.no_grad()
def measure(case: str, rows: int, cols: int, dtype: torch.dtype, device: torch.device) -> CastCell:
    op, name = case.split()
    format = get_format(name)
    random = partial(torch.randn, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    scale = torch.tensor(2.0**-5 * 0.9, device=device) if format.reach == "tensor" or format.has_global_scale else None
    weight = random(cols)
    count = copies_for(rows * cols * dtype.itemsize) if device.type == "cuda" else 1
    inputs = [[random(rows, cols) for _ in range(2 if op == "add_rms_norm" else 1)] for _ in range(count)]

    torch.compiler.reset()
    formula = torch.compile(partial(_formula, op, format, scale, weight), fullgraph=True, dynamic=False)
    ours = partial(_ours, op, format.name, scale, weight)
    results, expected = ours(*inputs[0]), formula(*inputs[0])
    _check(case, results[0], expected[0])
    # Negation stands for a copy, since a graph gives a real one to the copy engine, which is a fifth slower.
    functions: dict[str, Callable[..., object]] = {OURS: ours, COMPILED: formula, COPY: lambda x, *_: x.neg()}
    times = time_side_by_side({key: [partial(each, *xs) for xs in inputs] for key, each in functions.items()}, device)
    moved = sum(tensor.nbytes for tensor in (*inputs[0], *results))
    return CastCell(case, rows, cols, times, moved / times[OURS] / (2 * inputs[0][0].nbytes / times[COPY]))


def _check(case: str, ours: Any, formula: tuple[Tensor, Tensor]) -> None:
    # Inductor divides approximately and skips a fused op's roundings, which moves a few codes.
    agreeing = (ours.codes == formula[0]).sum() / formula[0].numel()
    if not agreeing > 0.9:
        raise NarrowcastError(f"{case}: only {agreeing:.0%} of the bytes agree with the plain formula's")


def _ours(
    op: str, format: str, scale: Tensor | None, weight: Tensor, x: Tensor, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    if op == "both":
        return quantize_both(x, format, scale)
    if op == "silu_mul":
        return (silu_mul_quantize(x, format, scale),)
    if op.endswith("rms_norm"):
        result = rms_norm_quantize(x, weight, format, _EPS, residual, scale)
        return (result,) if isinstance(result, QTensor) else result
    return (quantize(x, format, -2 if op == "columns" else -1, scale),)


def _formula(
    op: str, format: Format, scale: Tensor | None, weight: Tensor, x: Tensor, residual: Tensor | None = None
) -> list[Any]:
    extra = []
    if op == "silu_mul":
        gate, up = x.chunk(2, -1)
        x = F.silu(gate) * up
    elif op.endswith("rms_norm"):
        if residual is not None:
            x = x + residual
            extra = [x]
        x = weight * (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + _EPS)).to(x.dtype)
    directions = {"columns": [x.T], "both": [x, x.T]}.get(op, [x])
    return [*(_plain_cast(each.contiguous().float(), format, scale) for each in directions), *extra]


def _plain_cast(x: Tensor, format: Format, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    element = format.element
    blocks = x.reshape(len(x), -1, min(format.block_cols, x.shape[1]) if format.reach == "block" else x.shape[1])
    amax = blocks.abs().amax(-1, keepdim=True)
    if format.scale_type == "e8m0":
        scales = scale_rules.mx_scale(amax, element, None)
        blocks = blocks / decode_e8m0(scales)
    elif format.has_global_scale and scale is not None:
        scales = scale_rules.nvfp4_block_scale(amax, scale)
        blocks = blocks * (scale.reciprocal() / decode(scales, E4M3))
    else:
        scales = scale_rules.fp8_scale(amax, element) if scale is None else scale
        blocks = blocks / scales
    if element is E4M3:
        return blocks.clamp(-E4M3.max, E4M3.max).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), scales
    return pack(encode(blocks.flatten(1), element), element.bits), scales
