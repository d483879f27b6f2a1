"""RMS norms, and the residual adds before them."""

import operator

import torch
from torch import Tensor

from narrowcast.engine.fusing.program import Graph, Node, Value, aten, is_a, uncast, unshaped
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.ops import step
from narrowcast.ops.step import Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return step.add_rms_norm(x, None, norm)[0]


def fuse_norms(graph: Graph) -> int:
    users, count = graph.users(), 0
    for root in graph.nodes(aten.rsqrt, aten.pow):
        if (found := _unweighted(root, users)) and (weighted := _weighted(*found[:2], users)):
            end, weight, style = weighted
            end.become(rms_norm, found[1], Norm(weight, found[2], style))
            count += 1
    return count


def _unweighted(root: Node, users: dict[Node, list[Node]]) -> tuple[Node, Node, float] | None:
    """x * rsqrt(mean(x ** 2) + eps) in float32: that product, x in its own type, and eps."""
    total = root.args[0]
    if (root.kind is aten.pow and root.args[1] != -0.5) or not is_a(total, aten.add) or total.kwargs:
        return None
    mean, eps = total.args
    if not (is_a(mean, aten.mean) and isinstance(eps, float) and len(mean.args) == 3 and mean.args[2]):
        return None
    squares, (product, *others) = mean.args[0], users[root]
    if not is_a(squares, aten.pow) or squares.args[1] != 2 or list(mean.args[1]) not in ([-1], [len(mean.shape) - 1]):
        return None
    x = uncast(squares.args[0])
    if others or not isinstance(x, Node) or not is_a(product, aten.mul) or {*map(uncast, product.args)} != {x, root}:
        return None
    dtypes = {each.sample.dtype for each in (squares, mean, product, *product.inputs)} - {x.sample.dtype}
    return (
        (product, x, eps)
        if dtypes <= {torch.float32} == {mean.sample.dtype} and x.sample.dtype in PLAIN_FORMATS
        else None
    )


def _weighted(normed: Node, x: Node, users: dict[Node, list[Node]]) -> tuple[Node, Tensor, Value] | None:
    """The norm's last node, its weight, and the style that rounds where it does."""

    def following(node: Node, kind: object) -> Node | None:
        return users[node][0] if len(users[node]) == 1 and is_a(users[node][0], kind) else None

    def rounded(node: Node) -> Node | None:
        end = node if node.sample.dtype == x.sample.dtype else following(node, aten._to_copy)
        return end if end is not None and end.sample.dtype == x.sample.dtype else None

    def is_weight(value: Value) -> bool:
        return isinstance(value, Tensor) and (value.shape, value.dtype) == (x.sample.shape[-1:], x.sample.dtype)

    for start in filter(None, (normed, rounded(normed))):
        if (product := following(start, aten.mul)) is None or (end := rounded(product)) is None:
            continue
        factor = product.args[product.args[0] is start]
        is_float32 = isinstance(factor, Node) and factor.sample.dtype == torch.float32
        if is_weight(uncast(factor) if is_float32 else factor) and (start is normed or end is product):
            return end, uncast(factor), "gpt_oss" if start is normed else "llama"
        if start is normed and is_float32 and is_a(factor, aten.add) and not factor.kwargs:
            weight, one = factor.args
            if isinstance(one, int | float) and one == 1 and is_weight(uncast(weight)):
                return end, uncast(weight), "gemma"
    end = rounded(normed)
    return None if end is None else (end, x.sample.new_ones(x.sample.shape[-1]), "llama")


def fuse_adds(graph: Graph) -> int:
    """residual + branch, with a norm of the branch or the experts' sum before it, and a norm after it."""
    users, count = graph.users(), 0
    norm_of = {unshaped(node.args[0]): node for node in reversed(graph.nodes(rms_norm))}
    taken: set[Node] = set()

    def is_private(node: Node) -> bool:
        """Whether only the add sees it, through any reshapes."""
        return len(users[node]) == 1 and node not in taken and (unshaped(node) is node or is_private(node.args[0]))

    for add in graph.nodes(aten.add):
        if add.kwargs or len(add.inputs) < 2 or not _are_alike(add, *add.inputs):
            continue
        residual, branch = sorted(
            add.inputs, key=lambda each: is_private(each) + is_a(unshaped(each), rms_norm, step.combine) / 2
        )
        following = norm_of.get(add)
        if following is not None and following.shape[-1] != add.shape[-1]:
            following = None
        options: dict[str, Value] = {}
        for kind, option in ((rms_norm, "first"), (step.combine, "routing")):
            if is_a(inner := unshaped(branch), kind) and is_private(branch) and inner.shape[-1] == add.shape[-1]:
                branch, options[option] = inner.args
        if following is None and not options:
            continue
        both = Node(step.add_rms_norm, (branch, residual, following and following.args[1]), options)
        add.become(operator.getitem, both, 1)
        if following is not None:
            following.reshaped_from(add.like(operator.getitem, both, 0))
            taken.add(following)
        count += 1
    return count


def _are_alike(*nodes: Node) -> bool:
    return len({(each.shape, getattr(each.sample, "dtype", None)) for each in nodes}) == 1 and len(nodes[0].shape) > 1
