"""The rotary embedding and the norms of queries and keys, which attention's kernel does as it loads them."""

import torch
from torch import Tensor

from narrowcast.engine.fusing.capture import Tables, attend
from narrowcast.engine.fusing.norms import rms_norm
from narrowcast.engine.fusing.program import VIEWS, Graph, Node, Value, ancestors, aten, evaluate, is_a, listed, made_up
from narrowcast.engine.model import Batch
from narrowcast.kernels.reference.write_cache import positioned
from narrowcast.ops.step import Rotary

# With these alone a result is a polynomial of its inputs, so equal values on made-up ones mean equal functions.
_ROTATING = VIEWS | {aten.mul, aten.add, aten.sub, aten.neg, aten.cat, aten.stack, aten._to_copy, listed}


def half_tables(batch: Batch, frequencies: Tensor, scaling: float, dtype: torch.dtype) -> Rotary:
    """Three kernels, where a model takes nine."""
    angles = batch.positions[None, :, None] * frequencies.float()
    if scaling != 1:
        return Rotary((angles.cos() * scaling).to(dtype), (angles.sin() * scaling).to(dtype))
    cos, sin = angles.new_empty((2, *angles.shape), dtype=dtype)
    return Rotary(torch.cos(angles, out=cos), torch.sin(angles, out=sin))


def _halves(tables: tuple[Tensor, Tensor], half: int) -> Rotary:
    return Rotary(tables[0][..., :half], tables[1][..., :half])


def fuse_rotations(graph: Graph) -> int:
    known: dict[Node, Value] = {graph.batch: graph.sample}
    rotaries: dict[tuple[Node, int], Node] = {}
    count = 0
    for node in graph.nodes(attend):
        batch, layer, q, k, v = node.args
        found = [_rotation(each, known) for each in (q, k)]
        if found[0] is not None and found[1] is not None and (key := found[0][1:]) == found[1][1:]:
            if key not in rotaries:
                rotaries[key] = _cheapest_tables(graph, *key, known)
            node.become(attend, batch, layer, found[0][0], found[1][0], v, **node.kwargs, rotary=rotaries[key])
            count += 1
    return count


def _rotation(end: Node, known: dict[Node, Value]) -> tuple[Node, Node, int] | None:
    """The heads before it, the tables' leaf, and how many pairs of values turn."""
    region = ancestors([end], lambda node: node.kind not in _ROTATING)
    leaves = [node for node in region if isinstance(node.op, Tables)]
    if len(leaves) != 1 or any(
        isinstance(each, Tensor) for node in region if node.kind in _ROTATING for each in node.args
    ):
        return None
    (tables,) = leaves
    if tables not in known:
        known[tables] = evaluate(tables, {**known, tables.args[0]: tables.args[0].sample})
    if not (
        isinstance(known[tables], tuple)
        and len(known[tables]) == 2
        and known[tables][0].shape[:-1] == (1, end.sample.shape[2])
    ):
        return None
    width, transposed = known[tables][0].shape[-1], (end.shape[0], end.shape[2], end.shape[1], end.shape[3])
    for start in reversed(region):
        if start.shape not in (end.shape, transposed) or start.sample.dtype != end.sample.dtype:
            continue
        if start is end or _sources(end, start) != {start, tables}:
            continue
        heads = made_up(start.sample)
        turned = evaluate(end, {tables: known[tables], start: heads})
        if start.shape != end.shape:
            start, heads = end.like(aten.transpose.int, start, 1, 2), heads.transpose(1, 2)
        for half in (width // 2, width):
            if 0 < 2 * half <= end.shape[3] and torch.equal(
                turned, positioned(heads, None, _halves(known[tables], half))
            ):
                return start, tables, half
    return None


def _sources(end: Node, start: Node) -> set[Node]:
    def is_source(node: Node) -> bool:
        return node is start or node.kind not in _ROTATING

    return set(filter(is_source, ancestors([end], is_source)))


def _cheapest_tables(graph: Graph, tables: Node, half: int, known: dict[Node, Value]) -> Node:
    """From the module's own frequencies, if those give its tables at any position."""
    module, wanted = tables.op.owner if isinstance(tables.op, Tables) else None, _halves(known[tables], half)
    for name, frequencies in () if module is None else module.named_buffers(recurse=False):
        scaling = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
        is_its_own = name == "inv_freq" or name.removesuffix("_inv_freq") in (*tables.args[2:], *tables.kwargs.values())
        if is_its_own and frequencies.shape == (half,) and isinstance(scaling, int | float):
            ours = Node(half_tables, (graph.batch, frequencies, scaling, wanted.cos.dtype))
            if all(map(torch.equal, evaluate(ours, {graph.batch: graph.sample}), wanted)):
                return ours
    return Node(_halves, (tables, half))


def fuse_head_norms(graph: Graph) -> int:
    count = 0
    for node in graph.nodes(attend):
        args = list(node.args)
        for place, option in ((2, "q_norm"), (3, "k_norm")):
            heads = args[place]
            is_transposed = is_a(heads, aten.transpose) and sorted(dim % 4 for dim in heads.args[1:]) == [1, 2]
            if is_a(normed := heads.args[0] if is_transposed else heads, rms_norm):
                x, node.kwargs[option] = normed.args
                args[place] = heads.like(aten.transpose.int, x, 1, 2) if is_transposed else x
                count += 1
        node.args = tuple(args)
    return count
