"""LoRA adapters: all those that share an input as one op, with the gate of an MLP inside it."""

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from narrowcast.engine.fusing.capture import Module, Projection
from narrowcast.engine.fusing.program import Graph, Node, Value, aten, is_a, listed, uncast
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.kernels.contract.specs.lora import MOST_LAYERS, MOST_RANK, AdaptedLayer
from narrowcast.ops import step
from narrowcast.ops.lora import add_adapters


class _Adapter(NamedTuple):
    """y + b(a(x)) * scaling, for the y that a layer makes of x."""

    x: Node
    y: Node
    a: Tensor
    b: Tensor
    scaling: float


def fuse_adapters(graph: Graph) -> int:
    groups = defaultdict[tuple[object, ...], list[tuple[Node, _Adapter]]](list)
    for end in graph.nodes(aten.add, aten._to_copy):
        if found := _adapter_ending_at(end):
            groups[found.x, found.a.shape, found.a.dtype].append((end, found))
    for group in groups.values():
        for at in range(0, len(group), MOST_LAYERS):
            _join(group[at : at + MOST_LAYERS])
    return sum(map(len, groups.values()))


def _join(adapters: list[tuple[Node, _Adapter]]) -> None:
    x, start = adapters[0][1].x, 0
    layers = Node(listed, tuple(Node(AdaptedLayer, each[1:]) for _, each in adapters))
    whole = Node(add_adapters, (x, layers), shape=(*x.shape[:-1], sum(len(each.b) for _, each in adapters)))
    for end, each in adapters:
        end.become(aten.slice.Tensor, whole, -1, start, start := start + len(each.b))


def _adapter_ending_at(end: Node) -> _Adapter | None:
    total = uncast(end)
    if not is_a(total, aten.add) or total.kwargs or not is_a(scaled := total.args[1], aten.mul):
        return None
    y, (expanded, scaling) = total.args[0], scaled.args
    if (b := _factor(expanded)) is None or (a := _factor(expanded.args[0])) is None:
        return None
    if not (isinstance(y, Node) and isinstance(y.op, Module) and len(y.args) == 1 and y.shape == expanded.shape):
        return None
    x, given = y.args[0], expanded.args[0].args[0]
    if not (x is given or x is uncast(given)) or not isinstance(scaling, int | float) or len(a) > MOST_RANK:
        return None
    is_plain = a.dtype == b.dtype and {a.dtype, x.sample.dtype} <= PLAIN_FORMATS.keys()
    return _Adapter(x, y, a, b, scaling) if is_plain and x.sample.dtype == y.sample.dtype == end.sample.dtype else None


def _factor(value: Value) -> Tensor | None:
    """The weight, if that is the output of an unquantized linear layer with no bias."""
    if not (isinstance(value, Node) and isinstance(value.op, Projection) and isinstance(value.args[0], Node)):
        return None
    layer = value.op.module
    return layer.weight if type(layer) is nn.Linear and layer.bias is None else None


def fuse_gates(graph: Graph) -> int:
    """Once gates have been found. It needs the two halves to be one layer each."""
    count = 0
    for node in graph.nodes(step.gated):
        whole, *kind = node.args
        if is_a(whole, add_adapters) and kind == ["silu"]:
            widths = [len(layer.args[2]) for layer in whole.args[1].args]
            if len(widths) == 2 and widths[0] == widths[1]:
                node.become(add_adapters, *whole.args, is_gated=True)
                count += 1
    return count
