"""Linear layers that share an input, as one matmul; and the gate of an MLP, inside its matmul or as one kernel."""

import operator
from collections import defaultdict
from collections.abc import Collection

from torch import Tensor, nn

from narrowcast.engine.fusing.capture import Projection
from narrowcast.engine.fusing.program import Graph, Node, Value, aten, is_a, unshaped
from narrowcast.formats.layouts.fragments import STRIP_ROWS
from narrowcast.formats.parts import CANONICAL
from narrowcast.models.fusing import FusedParent, joined, multiply
from narrowcast.models.linear import QuantizedLinear
from narrowcast.ops import step
from narrowcast.ops.plain_linear import plain_linear
from narrowcast.tensor import QTensor, stored_parts

_MOST_NARROW = 1024  # outputs of an unquantized layer that a block each can make


def _narrow(x: Tensor, layer: nn.Linear) -> Tensor:
    return plain_linear(x, layer.weight, layer.bias)


def _joinable(parent: nn.Module, layers: Collection[nn.Module]) -> Collection[nn.Module]:
    """A kernel's own order pads a layer to whole strips, so none can follow one that ends inside a strip."""
    ordered = [child for child in parent.children() if isinstance(child, QuantizedLinear) and child in layers]
    for count, layer in enumerate(ordered, 1):
        is_padded = isinstance(layer.weight, QTensor) and stored_parts(layer.weight).layout != CANONICAL
        if is_padded and layer.out_features % STRIP_ROWS:
            return ordered[:count]
    return layers


def join_projections(graph: Graph) -> int:
    groups, count = defaultdict[tuple[Node, nn.Module], dict[nn.Module, Node]](dict), 0
    for node, op in graph.nodes_of(Projection):
        layer, parent = op.module, op.parent
        if type(layer) is QuantizedLinear:
            groups[unshaped(node.args[0]), parent][layer] = node
        elif layer.out_features <= _MOST_NARROW and not layer.weight.is_cpu:
            node.become(_narrow, node.args[0], layer)
    for (_, parent), nodes in groups.items():
        if (
            len(layers := _joinable(parent, nodes)) > 1
            and (whole := joined(parent, layers, graph.may_join)) is not None
        ):
            first, start = nodes[whole.members[0]], 0
            product = Node(FusedParent.multiply, (whole, first.args[0]))
            for layer in whole.members:
                part = Node(aten.slice.Tensor, (product, -1, start, start := start + layer.out_features))
                nodes[layer].reshaped_from(part)
            count += 1
    return count


def fuse_gates(graph: Graph) -> int:
    """activation(gate) * up, where the two are the halves of one tensor."""
    users, count = graph.users(), 0
    for node in graph.nodes(aten.mul):
        for activation, up in (node.args, node.args[::-1]):
            is_tanh = is_a(activation, aten.gelu) and activation.kwargs == {"approximate": "tanh"}
            if not (is_tanh or is_a(activation, aten.silu)) or not isinstance(up, Node) or up.shape != node.shape:
                continue
            size = node.shape[-1]
            whole = _source_of(activation.args[0], 0, size)
            if whole is None or whole is not _source_of(up, size, size) or _width(whole) != 2 * size:
                continue
            is_only_for_this = all(len(users[each]) == 1 for each in (activation, activation.args[0], up))
            if not is_tanh and is_only_for_this and whole.op is FusedParent.multiply:
                node.reshaped_from(Node(FusedParent.multiply, (*whole.args, "silu_mul")))
            elif (
                not is_tanh
                and is_only_for_this
                and isinstance(whole.op, Projection)
                and type(whole.op.module) is QuantizedLinear
            ):
                node.reshaped_from(Node(multiply, (whole.op.module, whole.args[0], "silu_mul")))
            else:
                node.reshaped_from(Node(step.gated, (whole, "gelu_tanh" if is_tanh else "silu")))
            count += 1
            break
    return count


def _width(node: Node) -> int:
    return (
        sum(each.out_features for each in node.args[0].members) if node.op is FusedParent.multiply else node.shape[-1]
    )


def _source_of(part: Value, start: int, size: int) -> Node | None:
    """The tensor whose last dimension it takes from `start` on."""
    if not isinstance(part, Node) or part.shape[-1:] != (size,):
        return None
    part = unshaped(part)
    if is_a(part, aten.slice) and part.args[1:] == (-1, start, start + size):
        return part.args[0]  # type: ignore[no-any-return]
    if is_a(part, operator.getitem) and is_a(split := part.args[0], aten.split) and part.shape[-1] == size:
        is_right = split.args[1] == size and part.args[1] * size == start
        return split.args[0] if is_right and split.args[2:] in ((-1,), (len(part.shape) - 1,)) else None
    return None
