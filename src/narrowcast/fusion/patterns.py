"""Recognise SiLU-mul and RMS norm in the decomposed ATen graph that Inductor hands to a pass."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from narrowcast.formats.catalog import PLAIN_FORMATS

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_ADDS = (aten.add.Tensor, aten.add.Scalar)


class SiluMul(NamedTuple):
    gate: Node
    up: Node


class RmsNorm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    rounds_first: bool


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
