"""What every matmul kernel does to its float32 sums: the activation, and the shared quantize step.

The device code names no layout, so Gluon kernels call it too.
"""

from typing import NamedTuple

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
    """Compile-time constants."""

    activation: str
    is_gated: bool
    rounds_to: str
    format: Encoding = Encoding()  # of the output
    rounding: Rounding = Rounding(0.0, 0, 0, "")


class Destination(NamedTuple):
    """The output matrix. What it lacks is None."""

    data: tl.tensor
    scales: tl.tensor
    width: tl.tensor  # of a row of data, in its own elements
    blocks: tl.tensor  # scales in a row
    given_scale: tl.tensor
    scale_copy: tl.tensor  # where that goes, among the output's parts


def epilogue_of(call: LinearCall, target: Target) -> Epilogue:
    plain = Epilogue(call.epilogue or "", call.epilogue == "silu_mul", triton_type(call.out_dtype))
    if not isinstance(call.out, Parts):
        return plain
    format = call.out.format
    rounding = rounding_of(format, None, convert_method(format, target))
    return plain._replace(format=encoding_of(format, target), rounding=rounding)


def bias_or_stand_in(call: LinearCall) -> Tensor:
    """A layer without a bias shares the binary of one that has the output's type."""
    if call.bias is not None:
        return call.bias
    return call.out if isinstance(call.out, Tensor) else call.out.codes.new_empty(1, dtype=call.rounds_to)


def destination_of(call: LinearCall) -> Destination:
    out = call.out
    if isinstance(out, Tensor):
        return Destination(out, None, out.shape[1], 0, None, None)
    scales, blocks = (out.scales, out.scales.shape[1]) if out.format.reach == "block" else (None, 0)
    copy = None if call.out_scale is None else call.results[-1]
    return Destination(out.codes, scales, out.codes.shape[1], blocks, call.out_scale, copy)


@triton.jit
def copy_scale(out: Destination) -> None:
    if out.scale_copy is not None:
        tl.store(out.scale_copy, tl.load(out.given_scale), mask=tl.program_id(0) == 0)


@triton.jit
def activate(sums: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    if EPILOGUE.activation == "relu":
        return tl.where(sums < 0, 0.0, sums)  # keeps NaN
    elif EPILOGUE.activation == "gelu":
        return 0.5 * sums * (1.0 + tl.erf(sums * 0.7071067811865476))
    elif EPILOGUE.activation == "":
        return sums
    else:
        tl.static_assert(
            EPILOGUE.activation == "silu" or EPILOGUE.activation == "silu_mul", "no device code for this activation"
        )
        return sums / (1.0 + tl.exp(-sums))


@triton.jit
def quantize_tile(values: tl.tensor, out: Destination, EPILOGUE: tl.constexpr) -> tl.tuple:
    """The bytes and the block scales of [rows, columns] values, which are zero past the output's last column."""
    FORMAT: tl.constexpr = EPILOGUE.format
    ROUNDING: tl.constexpr = EPILOGUE.rounding
    scale = 1.0
    if FORMAT.has_row_scale:
        scale = tl.load(out.given_scale)
    if FORMAT.block_scale == "none":
        scaled, scales = divide_by_shared(inf_to_nan(widen(values, ROUNDING)), scale, ROUNDING), scale
    else:
        scaled, scales = scale_blocks(values, scale, FORMAT, ROUNDING)
    return to_bytes(scaled, FORMAT, ROUNDING), scales
