"""Loading a cast's rows, through its prologue if it has one. The casts and the recast share this."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from narrowcast.kernels.common.encode import pairs, widen
from narrowcast.kernels.contract.specs.prologue import Gather, Gelu, LayerNorm, Prologue

# GELU's tanh form is x * sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3). This is -2 sqrt(2 / pi) / ln 2.
_GELU_EXPONENT = tl.constexpr(-2.302208198144325)
_WHOLE, _HEAD, _TAIL = map(tl.constexpr, range(3))  # pieces of a row


class Steps(NamedTuple):
    """Compile-time constants."""

    name: str = ""
    adds_one: bool = False
    rounds_each_step: bool = False


def prologue_args(prologue: Prologue | None, rows: int) -> tuple[Tensor | int | float | None, ...]:
    """`load_through`'s arguments, from `first` to `eps`, for an x of so many rows."""
    match prologue:
        case Gather(index):
            return index, None, None, None, None, rows, None
        case Gelu(head=Tensor() as head):
            return *_matrix_args(head), None, None, head.shape[-1], None, None
        case LayerNorm(eps, weight, bias):
            period = None if weight is None else rows // len(weight)
            return *_matrix_args(weight), *_matrix_args(bias), None, period, eps
    return (None,) * 7


def prologue_steps(prologue: Prologue | None) -> Steps:
    if prologue is None:
        return Steps()
    name, _, adds_one, rounds_each_step = prologue.kind
    return Steps(name, adds_one, rounds_each_step)


def _matrix_args(values: Tensor | None) -> tuple[Tensor | None, int | None]:
    if values is None:
        return None, None
    matrix = values.reshape(-1, values.shape[-1])
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0) if len(matrix) > 1 else 0


class Input(NamedTuple):
    data: tl.tensor  # the start of this block's matrix
    row_stride: tl.tensor
    m: tl.tensor
    k: tl.tensor


@triton.jit
def load(source: Input, rows: tl.tensor, cols: tl.tensor, PIECE: tl.constexpr = _WHOLE) -> tl.tensor:
    """A row may be a head and a tail. Each is -0 where the other stands, so that adding them changes no bit."""
    at, inside = source.data + rows.to(tl.int64) * source.row_stride + cols, (rows < source.m) & (cols < source.k)
    if PIECE == _WHOLE:
        return tl.load(at, mask=inside, other=0.0)
    else:
        zeros = tl.where((cols < 0) | (PIECE == _HEAD), -(2**31), 0).to(tl.float32, bitcast=True)
        return tl.load(at, mask=inside & (cols >= 0), other=zeros.to(at.dtype.element_ty))


@triton.jit
def gathered(source: Input, rows: tl.tensor, index: tl.tensor, x_rows: tl.tensor) -> tuple[Input, tl.tensor]:
    """x itself, and its rows that stand for these rows of a gather's result."""
    return Input(source.data, source.row_stride, x_rows, source.k), tl.load(index + rows, rows < source.m, x_rows)


@triton.jit
def _side_by_side(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Two [runs, length] as one [runs, 2 * length]. A join is within each thread, and these leave it in order."""
    if first.shape[1] == 1:
        return tl.interleave(first, second)
    else:
        first_even, first_odd = pairs(first)
        second_even, second_odd = pairs(second)
        return tl.interleave(_side_by_side(first_even, second_even), _side_by_side(first_odd, second_odd))


# These loads have at most one dimension besides the contiguous one, which leaves the compiler no order to choose.
# Among more, its versions differ, and 3.7 reduces wrongly over lanes that are then not adjacent.
@triton.jit
def load_rows(
    source: Input, rows: tl.tensor, left: tl.tensor, BK: tl.constexpr, PIECE: tl.constexpr = _WHOLE
) -> tl.tensor:
    """A tile in which each thread holds 32 adjacent bytes, so that few threads repeat a block's scale arithmetic."""
    RUN: tl.constexpr = 128 // source.data.dtype.element_ty.primitive_bitwidth
    RUNS: tl.constexpr = rows.shape[0] * BK // (2 * RUN)
    at = tl.arange(0, BK // 2)[None, :]
    cols = left + at // RUN * (2 * RUN) + at % RUN
    first, second = load(source, rows[:, None], cols, PIECE), load(source, rows[:, None], cols + RUN, PIECE)
    return _side_by_side(first.reshape(RUNS, RUN), second.reshape(RUNS, RUN)).reshape(rows.shape[0], BK)


@triton.jit
def _reciprocal(x: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Of at least 1, to within a last bit. `/` spends three more instructions on ranges that do not occur."""
    if R.convert == "ptx" or R.convert == "ramps":
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 1.0 / x


@triton.jit
def _gelu(x: tl.tensor, P: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    wide = widen(x, R)
    if P.name == "gelu":
        return (0.5 * wide * (1.0 + tl.erf(wide * 0.7071067811865476))).to(x.dtype)
    else:
        exponent = wide * (wide * wide * (0.044715 * _GELU_EXPONENT) + _GELU_EXPONENT)
        return (wide * _reciprocal(1.0 + tl.exp2(exponent), R)).to(x.dtype)


@triton.jit
def _normalized(source: Input, x: tl.tensor, rows: tl.tensor, eps: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Past the last row and column it is zero, even if eps is, so that nothing there reaches a scale."""
    wide = widen(x, R)
    centred = wide - tl.sum(wide, 1, keep_dims=True) / source.k
    centred = tl.where(tl.arange(0, x.shape[1])[None, :] < source.k, centred, 0.0)
    variance = tl.sum(centred * centred, 1, keep_dims=True) / source.k
    return centred * tl.rsqrt(variance + tl.where(rows[:, None] < source.m, eps, 1.0))


@triton.jit
def load_through(
    source: Input,  # its m and k are the result's
    rows: tl.tensor,
    left: tl.tensor,
    first: tl.tensor,  # GELU's head, the norm's weight, or the gather's index
    first_stride: tl.tensor,
    second: tl.tensor,  # the norm's bias
    second_stride: tl.tensor,
    head_cols: tl.tensor,
    group_rows: tl.tensor,  # for a gather, all of x's
    eps: tl.tensor,
    BK: tl.constexpr,
    P: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    """A tile of the prologue's result, in x's type. A norm's tile must hold whole rows."""
    if P.name == "":
        return load_rows(source, rows, left, BK)
    elif P.name == "gather":
        whole, picked = gathered(source, rows, first, group_rows)
        return load_rows(whole, picked, left, BK)
    elif P.name == "layer_norm":
        x = load_rows(source, rows, left, BK)
        values = _normalized(source, x, rows, eps, R)
        if P.rounds_each_step:
            values = values.to(x.dtype)
        if first is not None:
            groups, count = rows // group_rows, source.m // group_rows
            weight = load_rows(Input(first, first_stride, count, source.k), groups, left, BK)
            if P.adds_one:
                weight = (weight + 1.0).to(weight.dtype)
            values *= weight
        if second is not None:
            values += load_rows(Input(second, second_stride, count, source.k), groups, left, BK)
        return values.to(x.dtype)
    elif first is None:
        return _gelu(load_rows(source, rows, left, BK), P, R)
    else:
        own = Input(source.data, source.row_stride, source.m, source.k - head_cols)
        values = _gelu(load_rows(own, rows, left - head_cols, BK, PIECE=_TAIL), P, R)
        return values + load_rows(Input(first, first_stride, source.m, head_cols), rows, left, BK, PIECE=_HEAD)
