"""The rotary embedding and the norms of heads, which attention's kernel does as it loads them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from narrowcast.engine.fusing.capture import Tables, attend, count_of_tokens
from narrowcast.engine.fusing.norms import rms_norm
from narrowcast.engine.fusing.program import (
    RESHAPES,
    VIEWS,
    Graph,
    Node,
    Value,
    ancestors,
    aten,
    evaluate,
    is_a,
    listed,
    made_up,
)
from narrowcast.engine.model import Batch
from narrowcast.kernels.contract.step_operands import RotaryPairs
from narrowcast.kernels.reference.write_cache import positioned
from narrowcast.ops.step import Norm, Rotary

# With these alone a result is a polynomial of its inputs, so equal values on made-up ones mean equal functions.
_ROTATING = VIEWS | {aten.mul, aten.add, aten.sub, aten.neg, aten.cat, aten.stack, aten._to_copy, listed}
_ROTATING |= {aten.view_as_complex, aten.view_as_real}


class _Reading(NamedTuple):
    """How a model's own tables become ours."""

    half: int  # pairs of values that turn
    step: int  # between their angles
    dtype: torch.dtype
    pairs: RotaryPairs

    def of(self, tables: Tensor | tuple[Tensor, Tensor]) -> Rotary:
        cos, sin = (each[..., : self.half * self.step : self.step].to(self.dtype) for each in _cos_and_sin(tables))
        return Rotary(cos.contiguous(), sin.contiguous(), self.pairs)


def _cos_and_sin(tables: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return (tables.real, tables.imag) if isinstance(tables, Tensor) else tables


def half_tables(batch: Batch, frequencies: Tensor, scaling: float, dtype: torch.dtype, reading: _Reading) -> Rotary:
    """Three kernels, where a model takes nine. `dtype` is that of its own tables."""
    angles = batch.positions[None, :, None] * frequencies.float()
    if scaling != 1:
        tables = (angles.cos() * scaling).to(dtype), (angles.sin() * scaling).to(dtype)
    else:
        cos, sin = angles.new_empty((2, *angles.shape), dtype=dtype)
        tables = torch.cos(angles, out=cos), torch.sin(angles, out=sin)
    return Rotary(tables[0].to(reading.dtype), tables[1].to(reading.dtype), reading.pairs)


def fuse_rotations(graph: Graph) -> int:
    known: dict[Node, Value] = {graph.batch: graph.sample}
    rotaries: dict[tuple[Node, _Reading], Node] = {}
    count = 0
    for node in graph.nodes(attend):
        batch, layer, q, k, v = node.args
        if "q_plain" in node.kwargs:  # latent attention joins the queries' parts, and we take them apart
            q, node.kwargs["q_plain"] = _unjoined(q), _unjoined(node.kwargs["q_plain"])
            node.args = batch, layer, q, k, v
        found = [_rotation(graph, each, known) for each in (q, k)]
        if found[0] is not None and found[1] is not None and (key := found[0][1:]) == found[1][1:]:
            if key not in rotaries:
                rotaries[key] = _cheapest_tables(graph, *key, known)
            node.become(attend, batch, layer, found[0][0], found[1][0], v, **node.kwargs, rotary=rotaries[key])
            count += 1
    return count


def _unjoined(part: Node) -> Node:
    """If it is a slice of a concatenation along the last dimension, the tensor that went there."""
    if not (is_a(part, aten.slice) and is_a(whole := part.args[0], aten.cat) and whole.args[1:] in ((-1,), (3,))):
        return part
    pieces: list[Node] = whole.args[0].inputs
    starts = itertools.accumulate((piece.shape[3] for piece in pieces), initial=0)
    for piece, start in zip(pieces, starts, strict=False) if len(pieces) == len(whole.args[0].args) else ():
        if (start, piece.shape, piece.sample.dtype) == (part.args[2], part.shape, part.sample.dtype):
            return piece
    return part


def _rotation(graph: Graph, end: Node, known: dict[Node, Value]) -> tuple[Node, Node, _Reading] | None:
    """The heads before it, the tables' leaf, and how to read that."""
    region = ancestors([end], lambda node: node.kind not in _ROTATING)
    leaves = [node for node in region if isinstance(node.op, Tables)]
    if len(leaves) != 1 or any(
        isinstance(each, Tensor) for node in region if node.kind in _ROTATING for each in node.args
    ):
        return None
    (leaf,) = leaves
    if leaf not in known:
        known[leaf] = evaluate(leaf, {**known, leaf.args[0]: leaf.args[0].sample})
    tables = known[leaf]
    is_complex = isinstance(tables, Tensor) and tables.is_complex()
    if not (is_complex or (isinstance(tables, tuple) and len(tables) == 2)):
        return None
    if (shape := _cos_and_sin(tables)[0].shape)[:-1] != (1, end.sample.shape[2]):
        return None
    # A product of complex numbers may or may not fuse its multiplies with its adds.
    rtol, atol = (torch.finfo(end.sample.dtype).eps, 1e-5) if is_complex else (0, 0)
    transposed = (end.shape[0], end.shape[2], end.shape[1], end.shape[3])
    for start in reversed(region):
        if start.shape not in (end.shape, transposed) or start.sample.dtype != end.sample.dtype:
            continue
        if start is end or _sources(end, start) != {start, leaf}:
            continue
        heads = made_up(start.sample)
        turned = evaluate(end, {graph.batch: graph.sample, leaf: tables, start: heads})
        if start.shape != end.shape:
            start, heads = end.like(aten.transpose.int, start, 1, 2), heads.transpose(1, 2)
        for reading in _readings(
            shape[-1], end.shape[3], [torch.float32] if is_complex else [heads.dtype, torch.float32]
        ):
            if torch.allclose(turned, positioned(heads, None, reading.of(tables)), rtol, atol):
                return start, leaf, reading
    return None


def _readings(width: int, size: int, dtypes: list[torch.dtype]) -> Iterator[_Reading]:
    """A table has all angles and then all again, each twice in a row, or each once."""
    angles = ((width // 2, 1), (width // 2, 2), (width, 1))
    for dtype, pairs, (half, step) in itertools.product(dict.fromkeys(dtypes), get_args(RotaryPairs), angles):
        if 0 < 2 * half <= size:
            yield _Reading(half, step, dtype, pairs)


def _sources(end: Node, start: Node) -> set[Node]:
    def is_source(node: Node) -> bool:
        return node is start or node.kind not in _ROTATING

    return {node for node in ancestors([end], is_source) if is_source(node) and node.op is not count_of_tokens}


def _cheapest_tables(graph: Graph, leaf: Node, reading: _Reading, known: dict[Node, Value]) -> Node:
    """From the module's own frequencies, if those give its tables at any position."""
    module, wanted = leaf.op.owner if isinstance(leaf.op, Tables) else None, reading.of(known[leaf])
    for name, frequencies in () if module is None else module.named_buffers(recurse=False):
        scaling = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
        is_its_own = name == "inv_freq" or name.removesuffix("_inv_freq") in (*leaf.args[2:], *leaf.kwargs.values())
        if is_its_own and frequencies.shape == (reading.half,) and isinstance(scaling, int | float):
            ours = Node(half_tables, (graph.batch, frequencies, scaling, _cos_and_sin(known[leaf])[0].dtype, reading))
            tables = zip(evaluate(ours, {graph.batch: graph.sample})[:2], wanted[:2], strict=True)
            if all(torch.allclose(*pair, rtol=3e-7, atol=0) for pair in tables):  # `polar` has a sine of its own
                return ours
    return Node(reading.of, (leaf,))


def fuse_head_norms(graph: Graph) -> int:
    count = 0
    for node in graph.nodes(attend):
        args = list(node.args)
        for place, option in enumerate(("q_norm", "k_norm", "v_norm"), 2):
            if (found := _before_norm(args[place])) is not None:
                args[place], node.kwargs[option] = found
                count += 1
        node.args = tuple(args)
    return count


def _before_norm(heads: Node) -> tuple[Node, Norm] | None:
    """The same view of a norm's input, where the view leaves each head whole."""
    if is_a(heads, rms_norm):
        return heads.args[0], heads.args[1]
    is_transposed = is_a(heads, aten.transpose) and sorted(dim % 4 for dim in heads.args[1:]) == [1, 2]
    if not (is_transposed or is_a(heads, *RESHAPES)) or not isinstance(inner := heads.args[0], Node):
        return None
    found = _before_norm(inner) if inner.shape[-1:] == heads.shape[-1:] and len(heads.shape) == 4 else None
    return found and (heads.like(heads.op, found[0], *heads.args[1:], **heads.kwargs), found[1])
