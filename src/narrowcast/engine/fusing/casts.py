"""The cast of a layer's input, inside the residual add and the norm before it."""

import operator

from torch import Tensor

from narrowcast.engine.fusing.capture import Projection
from narrowcast.engine.fusing.program import Graph, Node, Value, aten, is_a, unshaped
from narrowcast.formats.catalog import FORMATS
from narrowcast.kernels.contract.specs.cast import MAX_ROW_IN_REGISTERS
from narrowcast.models.fusing import FusedParent, multiply
from narrowcast.models.linear import QuantizedLinear
from narrowcast.ops import step
from narrowcast.ops.fused import RMS_NORM
from narrowcast.ops.linear import arguments_of
from narrowcast.ops.linear_op import LINEAR
from narrowcast.ops.quantize import checked_settings
from narrowcast.ops.step import Norm
from narrowcast.tensor import QTensor

Owner = QuantizedLinear | FusedParent  # of a weight


def fuse_casts(graph: Graph) -> int:
    """Once projections have been joined, and gates put inside them."""
    users, count = graph.users(), 0
    for node in graph.nodes():
        if (found := _product(node)) is None:
            continue
        owner, x, epilogue = found
        layer, normed = _first_layer(owner), unshaped(x)
        if not (layer.activations or layer.compute) or not is_a(normed, operator.getitem) or normed.args[1] != 0:
            continue
        add = normed.args[0]
        is_plain = is_a(add, step.add_rms_norm) and not add.kwargs and add.args[2].style in ("llama", "gpt_oss")
        if is_plain and layer.in_features == len(add.args[2].weight) and _only_feeds(normed, node, users):
            add.become(_add_norm_multiply, *add.args, owner, epilogue)
            node.become(aten.reshape.default, normed, [*x.shape[:-1], _width(owner, epilogue)])
            count += 1
    return count


def _product(node: Node) -> tuple[Owner, Value, str | None] | None:
    """Whose weight it multiplies, by what, and with which epilogue."""
    if isinstance(node.op, Projection):
        layer = node.op.module
        return (layer, node.args[0], None) if type(layer) is QuantizedLinear and type(layer.weight) is QTensor else None
    if node.op not in (multiply, FusedParent.multiply):
        return None
    owner, x, *epilogue = node.args
    return owner, x, epilogue[0] if epilogue else None


def _only_feeds(source: Node, end: Node, users: dict[Node, list[Node]]) -> bool:
    return source is end or (len(users[source]) == 1 and _only_feeds(users[source][0], end, users))


def _first_layer(owner: Owner) -> QuantizedLinear:
    return owner.members[0] if isinstance(owner, FusedParent) else owner


def _width(owner: Owner, epilogue: str | None) -> int:
    layers = owner.members if isinstance(owner, FusedParent) else [owner]
    return sum(layer.out_features for layer in layers) // (2 if epilogue == "silu_mul" else 1)


def _add_norm_multiply(
    x: Tensor, residual: Tensor, norm: Norm, owner: Owner, epilogue: str | None
) -> tuple[Tensor, Tensor]:
    """The product and the sum. Whether `compute` casts at all depends on the number of rows."""
    layer = _first_layer(owner)
    operands = owner.operands() if isinstance(owner, FusedParent) else (layer.weight, layer.bias)
    given = arguments_of(residual, *operands, layer.activations, layer.compute, epilogue)
    format = FORMATS.get(given.first_cast(residual) or "")
    if format is None or format.block_rows > 1 or len(norm.weight) > MAX_ROW_IN_REGISTERS:  # no kernel does both
        normed, summed = step.add_rms_norm(x, residual, norm)
        return multiply(layer, normed, epilogue, operands), summed
    settings = checked_settings(
        residual, format.name, layer.activation_scale if layer.activations else None, None, False
    )
    *cast, summed = RMS_NORM(
        x.reshape(residual.shape), residual, norm.weight, norm.eps, norm.style == "llama", None, *settings
    )
    return LINEAR(*given.with_quantized_x(format.name, *cast)), summed
