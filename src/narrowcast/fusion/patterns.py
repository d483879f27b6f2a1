"""Recognise SiLU-mul, GELU and norms in the decomposed ATen graph that Inductor hands to a pass."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from narrowcast.formats.catalog import PLAIN_FORMATS

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_ADDS, _MULS = (aten.add.Tensor, aten.add.Scalar), (aten.mul.Tensor, aten.mul.Scalar)


class SiluMul(NamedTuple):
    gate: Node
    up: Node


class RmsNorm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    rounds_first: bool


class Gelu(NamedTuple):
    x: Node
    head: Node | None  # what is joined to it from the left
    is_tanh: bool


class LayerNorm(NamedTuple):
    x: Node
    weight: Node | None
    bias: Node | None
    eps: float
    adds_one: bool
    rounds_each_step: bool


def value(node: Node) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]


def is_op(node: Any, *targets: Any) -> bool:
    """Keyword arguments, such as add's alpha, change the meaning, so they rule a node out."""
    return isinstance(node, Node) and node.target in targets and not node.kwargs


def same_sizes(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def alike(*nodes: Any) -> bool:
    """Whether they are tensors of one shape, dtype and device: nothing broadcasts or promotes."""
    if not all(isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor) for node in nodes):
        return False
    first, *rest = map(value, nodes)
    same = (
        same_sizes(each.shape, first.shape) and (each.dtype, each.device) == (first.dtype, first.device)
        for each in rest
    )
    return first.dtype in PLAIN_FORMATS and all(same)


def _factors(node: Any) -> Iterator[tuple[Node, Node]]:
    """A product's two tensors, in either order."""
    if is_op(node, aten.mul.Tensor) and all(isinstance(each, Node) for each in node.args):
        yield from (node.args, node.args[::-1])


def _unconverted(node: Node) -> Node:
    return node.args[0] if is_op(node, _CONVERT) else node  # type: ignore[return-value]


def _argument(node: Any, *targets: Any) -> Any:
    return node.args[0] if is_op(node, *targets) else None


def match_silu_mul(node: Node) -> SiluMul | None:
    for activated, up in _factors(node):
        wide = _silu_input(_unconverted(activated))
        # In a narrower type, every step of the SiLU would round.
        if wide is not None and value(wide).dtype == torch.float32:
            for gate in (wide, _unconverted(wide)):
                if alike(gate, activated, up):
                    return SiluMul(gate, up)
    return None


def _silu_input(node: Any) -> Node | None:
    """x * sigmoid(x), or x / (1 + exp(-x)): torch versions decompose it either way."""
    for x, other in _factors(node):
        if is_op(other, aten.sigmoid.default) and other.args == (x,):
            return x
    if is_op(node, aten.div.Tensor) and is_op(node.args[1], *_ADDS) and node.args[1].args[1] == 1:
        negated: Node | None = _argument(_argument(node.args[1].args[0], aten.exp.default), aten.neg.default)
        return negated if negated is node.args[0] else None
    return None


def match_rms_norm(node: Node) -> RmsNorm | None:
    """Llama's order, weight * round(normed); or F.rms_norm's, round(normed * weight)."""
    rounds_first = not is_op(node, _CONVERT)
    for normed, weight in _factors(_unconverted(node)):
        found = _normalized(_unconverted(normed) if rounds_first else normed)
        if found is None or not same_sizes(value(weight).shape, value(node).shape[-1:]):
            continue
        wide, eps = found
        for x in (wide, _unconverted(wide)):
            if alike(x, normed if rounds_first else node) and alike(weight):
                return RmsNorm(x, weight, eps, rounds_first)
    return None


def _normalized(node: Node) -> tuple[Node, float] | None:
    """x and eps of x * rsqrt(mean(x^2, -1) + eps), in float32."""
    for x, factor in _factors(node):
        shifted = _argument(factor, aten.rsqrt.default)
        if not is_op(shifted, *_ADDS) or not isinstance(shifted.args[1], int | float):
            continue
        mean = shifted.args[0]
        if not is_op(mean, aten.mean.dim) or mean.args[1:] not in (([-1], True), ([value(x).ndim - 1], True)):
            continue
        square = mean.args[0]
        is_square = (is_op(square, aten.pow.Tensor_Scalar) and square.args == (x, 2)) or (x, x) in _factors(square)
        if is_square and value(x).dtype == torch.float32:
            return x, float(shifted.args[1])
    return None


def _with_number(node: object, number: float, *targets: object) -> Node | None:
    """The tensor in its sum or product with that number."""
    if isinstance(node, Node) and is_op(node, *targets):
        for tensor, other in (node.args, node.args[::-1]):
            if isinstance(tensor, Node) and isinstance(other, int | float) and math.isclose(other, number):
                return tensor
    return None


def _terms(node: object) -> Iterator[tuple[Node, Node]]:
    """A sum's two tensors, in either order."""
    if isinstance(node, Node) and is_op(node, aten.add.Tensor):
        first, second = node.args
        if isinstance(first, Node) and isinstance(second, Node):
            yield from ((first, second), (second, first))


def match_gelu(node: Node) -> Gelu | None:
    """F.gelu; or, as in Flux's single blocks, another tensor and F.gelu side by side."""
    head: Node | None = None
    if is_op(node, aten.cat.default) and node.args[1:] in ((-1,), (value(node).ndim - 1,)):
        match node.args[0]:
            case [Node() as head, Node() as last] if len(last.users) == 1 and value(head).ndim == value(last).ndim:
                node = last
    for half, factor in _factors(_unconverted(node)):
        wide, curve = _with_number(half, 0.5, *_MULS), _with_number(factor, 1, *_ADDS)
        if wide is None or value(wide).dtype != torch.float32:
            continue
        is_tanh = _is_gelus_cubic(_argument(curve, aten.tanh.default), wide)
        if is_tanh or _with_number(_argument(curve, aten.erf.default), math.sqrt(0.5), *_MULS) is wide:
            for x in (wide, _unconverted(wide)):
                if alike(x, node) and (head is None or value(head).dtype == value(x).dtype):
                    return Gelu(x, head, is_tanh)
    return None


def _is_gelus_cubic(node: object, x: Node) -> bool:
    """sqrt(2 / pi) * (x + 0.044715 * x^3)"""
    terms = _terms(_with_number(node, math.sqrt(2 / math.pi), *_MULS))
    cubes = [_with_number(other, 0.044715, *_MULS) for term, other in terms if term is x]
    return any(last is x and (x, x) in _factors(square) for cube in cubes for square, last in _factors(cube))


def match_layer_norm(node: Node) -> LayerNorm | None:
    """norm(x) * weight + bias, where the weight may be 1 + scale: all in float32, or with every step rounded."""
    result = _unconverted(node)
    for product, bias in (*_terms(result), (result, None)):
        for normed, weight in (*_factors(product), *([(product, None)] if bias is None else [])):
            if (found := _standardized(_unconverted(normed))) is None:
                continue
            wide, eps = found
            scale = _with_number(weight, 1, *_ADDS)
            scale = scale if alike(scale, weight) else None
            operands = [each for each in (scale or weight, bias) if each is not None]
            rounds = is_op(normed, _CONVERT)
            # Each step must have the type that the kernel gives it.
            steps = (node, normed, product, result) if rounds else (wide, normed, product, result)
            if not alike(*steps) or not _vary_by_groups(operands, value(node)):
                continue
            if rounds and any(value(each).dtype != value(node).dtype for each in operands):
                continue
            for x in (wide, _unconverted(wide)):
                if alike(x, node):
                    return LayerNorm(x, scale or weight, bias, eps, scale is not None, rounds)
    return None


def _standardized(node: Node) -> tuple[Node, float] | None:
    """x and eps of (x - mean) * rsqrt(variance + eps), in float32."""
    for centred, factor in _factors(node):
        shifted = _argument(factor, aten.rsqrt.default)
        if not is_op(centred, aten.sub.Tensor) or not is_op(shifted, *_ADDS):
            continue
        (x, mean), (variance, eps) = centred.args, shifted.args
        moments = _argument(variance, operator.getitem)
        if not (isinstance(x, Node) and isinstance(mean, Node) and isinstance(eps, int | float) and moments):
            continue
        is_of_rows = moments.args in ((x, [-1]), (x, [value(x).ndim - 1]))
        is_plain = moments.target == aten.var_mean.correction and moments.kwargs == {"correction": 0, "keepdim": True}
        is_in_order = mean.target is operator.getitem and (variance.args, mean.args) == ((moments, 0), (moments, 1))
        if is_of_rows and is_plain and is_in_order and value(x).dtype == torch.float32:
            return x, float(eps)
    return None


def _vary_by_groups(operands: list[Node], x: Tensor) -> bool:
    """Whether they have one shape: x's first few sizes, then ones, then its last size."""
    if not all(map(alike, operands)) or any(value(each).device != x.device for each in operands):
        return False
    shapes = [(1,) * (x.ndim - value(each).ndim) + tuple(value(each).shape) for each in operands]
    wanted = [(*x.shape[:count], *(1,) * (x.ndim - 1 - count), x.shape[-1]) for count in range(x.ndim)]
    return any(all(same_sizes(shape, each) for shape in shapes) for each in wanted)
