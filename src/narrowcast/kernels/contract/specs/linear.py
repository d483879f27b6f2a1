"""`linear` and `grouped_linear`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast.formats.catalog import FORMATS, PLAIN_DTYPES, PLAIN_FORMATS
from narrowcast.formats.parts import Parts, empty_parts, spread_over_rows
from narrowcast.kernels.contract.calls import Operand, Reorder, Spec, describe, format_name
from narrowcast.kernels.contract.entry import MOST_NARROW_INDEX
from narrowcast.kernels.contract.samples import (
    quantized,
    sample_operand,
    sample_values,
    sums_difference,
)
from narrowcast.targets import Target

MAX_EXPERTS = 4096  # one block holds all offsets in registers
_MOST_TILE_ROWS = 256


class LinearVariant(NamedTuple):
    op: str
    formats: tuple[str, ...]  # of x and of the weight
    k: int = 4096
    n: int = 4096
    out_dtype: torch.dtype | None = None  # None: x's, or bf16
    bias_dtype: torch.dtype | None = None  # None: the output's
    has_bias: bool = True
    experts: int = 0
    epilogue: str | None = None
    out_format: str | None = None
    batch_invariant: bool = False
    fast_accumulation: bool = False
    has_many_scales: bool = False  # a :tensor operand has one for each row or expert

    @property
    def role(self) -> str:
        return "groups" if self.experts else "matrix"

    def __str__(self) -> str:
        return describe(self, self.epilogue, self.out_format)


def _has_many_scales(operand: Parts) -> bool:
    return operand.format.reach == "tensor" and operand.scales.numel() > 1


def has_narrow_indices(variant: LinearVariant) -> bool:
    """Whether 32 bits can count all experts' rows, and the values in a tile's rows, as GPU matmuls do."""
    return max(variant.n * (variant.experts or 1), _MOST_TILE_ROWS * variant.k) <= MOST_NARROW_INDEX


@dataclass(slots=True)
class LinearCall:
    """out = epilogue(x @ weight.T + bias), by groups of rows if there are offsets.

    Every tensor is contiguous, and x and the weight's codes start on a 16-byte boundary.
    """

    x: Tensor | Parts  # [M, K]
    weight: Parts  # [N, K], or [E, N, K] with offsets
    bias: Tensor | None  # [N] or [E, N]
    out: Tensor | Parts  # [M, N]; half as wide after silu_mul
    offsets: Tensor | None = None
    epilogue: str | None = None
    batch_invariant: bool = False
    fast_accumulation: bool = False
    # For a quantized `out`: its one static or global scale, and the type that values are rounded to first.
    out_scale: Tensor | None = None
    rounds_to: torch.dtype = torch.float32

    @property
    def op(self) -> str:
        return "linear" if self.offsets is None else "grouped_linear"

    @property
    def device(self) -> torch.device:
        return self.weight.codes.device

    @property
    def formats(self) -> tuple[str, ...]:
        return format_name(self.x), self.weight.format.name

    @property
    def layout(self) -> str:
        return self.weight.layout

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    @property
    def out_dtype(self) -> torch.dtype:
        return self.rounds_to if isinstance(self.out, Parts) else self.out.dtype

    @property
    def variant(self) -> LinearVariant:
        *experts, n, k = self.weight.shape
        return LinearVariant(
            self.op,
            self.formats,
            k,
            n,
            self.out_dtype,
            None if self.bias is None else self.bias.dtype,
            has_bias=self.bias is not None,
            experts=sum(experts),
            epilogue=self.epilogue,
            out_format=self.out.format.name if isinstance(self.out, Parts) else None,
            batch_invariant=self.batch_invariant,
            fast_accumulation=self.fast_accumulation,
            has_many_scales=_has_many_scales(self.weight) or (isinstance(self.x, Parts) and _has_many_scales(self.x)),
        )

    @property
    def results(self) -> list[Tensor]:
        return self.out.tensors if isinstance(self.out, Parts) else [self.out]

    def reordered(self, reorder: Reorder) -> "LinearCall":
        return replace(self, weight=reorder(self.weight))


def shrunk(variant: LinearVariant) -> LinearVariant:
    """Triton looks at sizes, and at rows of scales, modulo 16."""
    # An output's rows of scales count too, and gate and up each need whole strips.
    period = 1024 if variant.out_format else 128 if variant.epilogue == "silu_mul" or not variant.has_bias else 16
    n = min(variant.n, max(256, period) + variant.n % period)
    return variant._replace(n=n, k=min(variant.k, 2048 + variant.k % 2048), experts=min(variant.experts, 3))


def sample_weight(variant: LinearVariant, device: torch.device) -> Parts:
    shape = (variant.experts, variant.n, variant.k) if variant.experts else (variant.n, variant.k)
    values = sample_values(math.prod(shape[:-1]), variant.k, device, seed=1).view(shape)
    is_gated = variant.epilogue == "silu_mul"  # a product of two large sums would overflow fp16
    return quantized(variant.formats[1], values / variant.k**0.5 if is_gated else values, device)


def sample_offsets(experts: int, rows: int, device: torch.device) -> Tensor:
    """Unequal groups, and one row after the last."""
    ends = [(rows - 1) * (at + 1) ** 2 // experts**2 for at in range(experts)]
    return torch.tensor(ends, dtype=torch.int32, device="cpu").to(device)


def _with_many_scales(operand: Parts) -> Parts:
    if operand.format.reach != "tensor":
        return operand
    return operand._replace(scales=spread_over_rows(operand.scales, operand.shape).contiguous())


def _sample(variant: LinearVariant, rows: int, device: torch.device) -> LinearCall:
    x, weight = sample_operand(variant.formats[0], rows, variant.k, device, seed=0), sample_weight(variant, device)
    if variant.has_many_scales:
        x, weight = _with_many_scales(x) if isinstance(x, Parts) else x, _with_many_scales(weight)
    offsets = sample_offsets(variant.experts, rows, device) if variant.experts else None
    dtype = variant.out_dtype or PLAIN_DTYPES.get(variant.formats[0], torch.bfloat16)
    bias = sample_values(variant.experts or 1, variant.n, device, seed=2).view(weight.shape[:-1])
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


def why_emulated(formats: tuple[str, ...], target: Target) -> str:
    if all(name.startswith("mx") for name in formats) and "fp6" in "".join(formats) and target.has("block scales"):
        return f"Triton has no type for {target.name}'s FP6 instruction"
    return f"{target.name} has no matrix instruction for {' x '.join(formats)}"


def _usual(format: str, dtype: torch.dtype) -> list[LinearVariant]:
    pairs = [(x, format) for x in (PLAIN_FORMATS[dtype], format.replace(":128x128", ":1x128"))]
    return [make(pair, out_dtype=dtype) for make in (_dense, _grouped) for pair in pairs]


_dense = partial(LinearVariant, "linear")
_grouped = partial(LinearVariant, "grouped_linear", experts=8)

SPEC = Spec(
    ops=("linear", "grouped_linear"),
    signature=(Operand("either", "bf16"), Operand("narrow")),
    typical=lambda op, formats: (_dense if op == "linear" else _grouped)(formats, has_bias=False),
    sample=_sample,
    shrunk=shrunk,
    difference=lambda call, expected: sums_difference(call.out, expected.out),
    why_emulated=why_emulated,
    usual=_usual,
    covering=(
        _dense(("bf16", "nvfp4"), out_dtype=torch.float32),
        _grouped(("fp16", "mxfp4"), epilogue="silu_mul"),
        _dense(("bf16", "mxfp8"), epilogue="gelu", out_format="mxfp4"),
        _dense(("fp32", "mxfp6_e2m3")),
        _dense(("fp16", "fp8_e4m3:row"), epilogue="silu"),
        _dense(("bf16", "fp8_e5m2fnuz:128x128")),
        _grouped(("fp8_e4m3:1x128", "fp8_e4m3:128x128")),
        _dense(("fp8_e4m3:tensor", "fp8_e5m2:tensor"), k=4100, fast_accumulation=True),
        _dense(("fp8_e5m2:row", "fp8_e4m3:row"), epilogue="relu", out_format="fp8_e4m3:tensor"),
        _grouped(("fp8_e4m3fnuz:row", "fp8_e4m3fnuz:row")),
        _dense(("fp8_e5m2fnuz:tensor", "fp8_e4m3fnuz:tensor")),
        _dense(("fp8_e4m3:row", "mxfp4")),
        _grouped(("fp8_e4m3:row", "mxfp4"), epilogue="silu_mul"),
        _dense(("mxfp8_e5m2", "mxfp8"), out_dtype=torch.float32, out_format="mxfp8"),
        _grouped(("mxfp4", "mxfp4")),
        _dense(("mxfp8", "mxfp4")),
        _dense(("mxfp6_e3m2", "mxfp6_e3m2")),
        _grouped(("nvfp4", "nvfp4"), epilogue="silu_mul", out_format="nvfp4"),
        _dense(("bf16", "mxfp4")),
    ),
)
