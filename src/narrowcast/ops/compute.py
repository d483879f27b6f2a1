"""`compute=`: round both operands of a product with many rows to 8 bits, and multiply those."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from torch import Tensor

from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS, ceil_div
from narrowcast.formats.layouts.fragments import FP8_FRAGMENTS
from narrowcast.formats.parts import CANONICAL, Parts
from narrowcast.kernels.common.slabs import by_slabs
from narrowcast.kernels.contract.calls import Call, Variant, format_name
from narrowcast.kernels.contract.entry import Entry
from narrowcast.kernels.contract.specs import int8_linear
from narrowcast.kernels.contract.specs.cast import CastVariant, QuantizeCall, quantize_call
from narrowcast.kernels.contract.specs.linear import LinearCall, LinearVariant
from narrowcast.kernels.contract.specs.recast import (
    INT8,
    INT8_ROW_MULTIPLE,
    RecastCall,
    RecastVariant,
    recast_call,
)
from narrowcast.runtime import dispatch
from narrowcast.runtime.selection import INSTALLED, Assumed, first_fitting, usable_entries
from narrowcast.stores import remembered
from narrowcast.targets import Target, target_of

Compute = Literal["8bit", "fp8", "int8"]
COMPUTES: tuple[Compute, ...] = ("8bit", "fp8", "int8")
# For each matrix of the weight. With fewer, recasting it takes about as long as 8 bits save.
_LEAST_ROWS_WITH_FP8, _LEAST_GPU_ROWS, _LEAST_CPU_ROWS = 1024, 512, 128
_LEAST_AMX_ROWS = 768  # its exact product is so fast that INT8 has only 0.8 of that speed at 256 rows


class Choice(NamedTuple):
    product: LinearVariant | None  # of the rounded operands; None for the exact one
    why_exact: str = ""


def checked_compute(compute: str | None) -> Compute | None:
    """Its name, which may be given in any letter case."""
    found = next((name for name in COMPUTES if isinstance(compute, str) and name == compute.lower()), None)
    if found is None and compute is not None:
        raise ArgumentError(f"compute must be None, {', '.join(map(repr, COMPUTES))}, not {compute!r}")
    return found


def least_rows(target: Target, compute: str) -> int:
    if compute == "8bit" and target.has("amx"):
        return _LEAST_AMX_ROWS
    return _LEAST_ROWS_WITH_FP8 if target.fp8 else _LEAST_GPU_ROWS if target.is_gpu else _LEAST_CPU_ROWS


def choose(
    compute: str, exact: LinearVariant, rows: int, target: Target, layout: str = CANONICAL, assumed: Assumed = INSTALLED
) -> Choice:
    """ "fp8" and "int8" round alike on every chip, faster or not. "8bit" takes whichever of them is faster here."""

    def serving(variant: Variant) -> Entry:
        return first_fitting(usable_entries(variant.op, variant.formats, target, assumed=assumed), variant, rows)

    if rows < (least := least_rows(target, compute)) * max(1, exact.experts):
        return Choice(None, f"8 bits pay from {least} rows {'an expert ' * bool(exact.experts)}on")
    in_fp8 = exact._replace(formats=_fp8_formats(exact.formats, target, layout), out_format=None)
    padded_k = ceil_div(exact.k, INT8_ROW_MULTIPLE) * INT8_ROW_MULTIPLE
    in_int8 = exact._replace(op=int8_linear.OP, formats=(INT8.name, INT8.name), k=padded_k, out_format=None)
    if compute == "fp8":
        return Choice(in_fp8)
    fits_int8 = exact.k <= int8_linear.MAX_K
    if compute == "int8":
        return Choice(in_int8) if fits_int8 else Choice(None, f"INT8 sums hold {int8_linear.MAX_K} products")
    if serving(exact).level == "native":
        return Choice(None, "these formats need no rounding")
    if not serving(RecastVariant(RecastCall.op, (exact.formats[1], INT8.name), exact.k)).is_reference:
        if (entry := serving(in_fp8)).level == "native" or entry.widens_to:
            return Choice(in_fp8)
        if fits_int8 and not serving(in_int8).is_reference:
            return Choice(in_int8)
    return Choice(None, f"no kernel multiplies them faster in 8 bits on {target.name}")


def _fp8_formats(formats: tuple[str, ...], target: Target, layout: str) -> tuple[str, str]:
    """An operand stays as it is if it is in the chip's FP8 already, or prepared for a kernel that makes it so."""
    stem = "fp8_e4m3fnuz" if target.fp8 == "fnuz" else "fp8_e4m3"
    x, w = (name if name.startswith("fp8_") and ("fnuz" in name) == ("fnuz" in stem) else "" for name in formats)
    reach = "1x128" if w and FORMATS[w].reach == "block" and formats[0] not in FORMATS else "row"
    return x or f"{stem}:{reach}", formats[1] if layout == FP8_FRAGMENTS else w or f"{stem}:row"


@remembered
def input_format(compute: str, exact: LinearVariant, target: Target, layout: str) -> str | None:
    """What a plain x of many rows is rounded to, if anything."""
    product = choose(compute, exact, least_rows(target, compute), target, layout).product
    return None if product is None else product.formats[0]


def variants_for(compute: str, exact: LinearVariant, target: Target, layout: str) -> list[Variant]:
    """What `run` calls for many rows, if they are rounded: the casts, and then the product."""
    product = choose(compute, exact, least_rows(target, compute) * max(1, exact.experts), target, layout).product
    if product is None or product.formats == exact.formats:
        return []
    casts: list[Variant] = [
        RecastVariant(RecastCall.op, (old, new), exact.k)
        if old in FORMATS or new == INT8.name
        else CastVariant("quantize", (old, new), exact.k)
        for old, new in zip(exact.formats, product.formats, strict=True)
        if old != new
    ]
    return [*casts, product]


def rounded_product(call: LinearCall, compute: str) -> LinearVariant | None:
    product = choose(compute, call.variant, call.rows, target_of(call.device), call.layout).product
    return None if product is None or product.formats == call.formats else product


def run(call: LinearCall, product: LinearVariant, check: Callable[[Call], None] | None) -> None:
    """`check` sees the product of the rounded operands."""
    x_format, w_format = product.formats
    x = _rounded(call.x, x_format)
    out = call.out if isinstance(call.out, Tensor) else x.codes.new_empty(call.out.shape, dtype=call.rounds_to)
    make = int8_linear.Int8Call if w_format == INT8.name else LinearCall

    def multiply(weight: Parts, bias: Tensor | None, out: Tensor) -> None:
        dispatch.run(make(x, weight, bias, out, call.offsets, call.epilogue, False, call.fast_accumulation), check)

    if w_format == call.weight.format.name:
        multiply(call.weight, call.bias, out)
    else:
        by_slabs(replace(call, out=out), w_format, lambda slab, bias, out: multiply(_recast(slab), bias, out))
    if isinstance(call.out, Parts):
        dispatch.run(QuantizeCall("quantize", out, call.out, call.out_scale))


def _rounded(x: Tensor | Parts, format: str) -> Parts:
    if isinstance(x, Parts) and format_name(x) == format:
        return x
    if isinstance(x, Parts) or format == INT8.name:
        return _recast(recast_call(x, format))
    dispatch.run(cast := quantize_call("quantize", x, format, None, None, False))
    return cast.out


def _recast(call: RecastCall) -> Parts:
    dispatch.run(call)
    assert isinstance(call.out, Parts)
    return call.out
