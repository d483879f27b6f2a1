"""What every matmul kernel does to its float32 sums: the activation, and the shared quantize step.

The device code names no layout, so Gluon kernels call it too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from narrowcast.formats.parts import Parts
from narrowcast.kernels.common.encode import (
    Rounding,
    divide_by_shared,
    inf_to_nan,
    rounding_of,
    scale_blocks,
    to_bytes,
    widen,
)
from narrowcast.kernels.common.encoding import Encoding, convert_method, encoding_of, triton_type
from narrowcast.kernels.contract.specs.linear import LinearCall
from narrowcast.targets import Target


class Epilogue(NamedTuple):
    """Compile-time constants, beside the output's Encoding and Rounding."""

    activation: str
    is_gated: bool
    rounds_to: str


class Destination(NamedTuple):
    """The output matrix. What a plain one lacks is never touched."""

    data: tl.tensor
    scales: tl.tensor
    width: tl.tensor  # of a row of data, in its own elements
    blocks: tl.tensor  # scales in a row
    given_scale: tl.tensor


def epilogue_constants(call: LinearCall, target: Target) -> tuple[Epilogue, Encoding, Rounding]:
    epilogue = Epilogue(call.epilogue or "", call.epilogue == "silu_mul", triton_type(call.out_dtype))
    if not isinstance(call.out, Parts):
        return epilogue, Encoding(), Rounding(0.0, 0, 0, "")
    format = call.out.format
    return epilogue, encoding_of(format, target), rounding_of(format, None, convert_method(format, target))


def bias_or_stand_in(call: LinearCall) -> Tensor:
    """A layer without a bias shares the binary of one that has the output's type."""
    if call.bias is not None:
        return call.bias
    return call.out if isinstance(call.out, Tensor) else call.out.codes.new_empty(1, dtype=call.rounds_to)


def destination_args(call: LinearCall) -> dict[str, Any]:
    """A Destination's fields, and where the given scale is copied to."""
    out = call.out
    data = out if isinstance(out, Tensor) else out.codes
    scales = out.scales if isinstance(out, Parts) and out.format.reach == "block" else None
    has_scale = isinstance(out, Parts) and call.out_scale is not None
    return {
        "out_data": data,
        "out_scales": scales,
        "out_width": data.shape[1],
        "out_blocks": 0 if scales is None else scales.shape[1],
        "out_scale": call.out_scale if has_scale else None,
        "out_scale_copy": call.results[-1] if has_scale else None,
    }


@triton.jit
def destination(
    data: tl.tensor, scales: tl.tensor, width: tl.tensor, blocks: tl.tensor, given_scale: tl.tensor
) -> Destination:
    """Tuples cannot hold None."""
    if scales is None:
        scales = data
    if given_scale is None:
        given_scale = data
    return Destination(data, scales, width, blocks, given_scale)


@triton.jit
def copy_scale(given_scale: tl.tensor, copy: tl.tensor) -> None:
    if copy is not None:
        tl.store(copy, tl.load(given_scale), mask=tl.program_id(0) == 0)


@triton.jit
def activate(sums: tl.tensor, E: tl.constexpr) -> tl.tensor:
    if E.activation == "relu":
        return tl.where(sums < 0, 0.0, sums)  # keeps NaN
    elif E.activation == "gelu":
        return 0.5 * sums * (1.0 + tl.erf(sums * 0.7071067811865476))
    elif E.activation == "":
        return sums
    else:
        tl.static_assert(E.activation == "silu" or E.activation == "silu_mul", "no device code for this activation")
        return sums / (1.0 + tl.exp(-sums))


@triton.jit
def quantize_tile(values: tl.tensor, out: Destination, OUT: tl.constexpr, R: tl.constexpr) -> tl.tuple:
    """The bytes and the block scales of [rows, columns] values, which are zero past the output's last column."""
    scale = 1.0
    if OUT.has_row_scale:
        scale = tl.load(out.given_scale)
    if OUT.block_scale == "none":
        scaled, scales = divide_by_shared(inf_to_nan(widen(values, R)), scale, R), scale
    else:
        scaled, scales = scale_blocks(values, scale, OUT, R)
    return to_bytes(scaled, OUT, R), scales
