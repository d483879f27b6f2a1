"""Make a graph of two traces of one forward pass. What differs between them follows the number of tokens."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from narrowcast.engine.fusing.program import Graph, Node, Value, aten, listed
from narrowcast.engine.model import Batch
from narrowcast.models.experts import QuantizedExperts
from narrowcast.runtime.trace import TorchOp, current_trace, tracing

Result = TypeVar("Result")

BATCH = object()  # as an argument of a leaf, it stands for the batch of each later pass
TOKEN_COUNTS = (5, 7)
_RESHAPING = (aten.view.default, aten._unsafe_view.default)  # which hold only for the strides that they met
_is_opened = ContextVar("is_opened", default=False)


class Untraceable(Exception):
    """The pass did what a graph cannot say. The message completes "it ..."."""


class Traced(NamedTuple):
    batch: Batch
    ops: list[TorchOp]
    outputs: list[Tensor]


def leaf(op: Callable[..., Result], *args: Value, fake: Callable[[], Result] | None = None, **kwargs: Value) -> Result:
    """A call that a trace lists whole. While tracing, a `fake` gives something like its result for less."""
    trace = current_trace.get()
    if _is_opened.get():
        return op(*args, **kwargs) if fake is None else fake()
    with tracing(torch_ops=False):
        result = op(*args, **kwargs) if fake is None else fake()
    if trace is not None:
        trace.events.append(TorchOp(op, args, kwargs, result))  # type: ignore[arg-type]
    return result


@contextlib.contextmanager
def leaves_opened() -> Iterator[None]:
    """A trace then lists the ops inside leaves and their fakes."""
    token = _is_opened.set(True)
    try:
        yield
    finally:
        _is_opened.reset(token)


def graph_of(first: Traced, second: Traced) -> Graph:
    if [op.func for op in first.ops] != [op.func for op in second.ops]:
        raise Untraceable("runs other ops for another number of tokens")
    builder = _Builder(first.batch, second.batch)
    for op, other in zip(first.ops, second.ops, strict=True):
        builder.add(op, other)
    return Graph(builder.batch, list(map(builder.argument, first.outputs, second.outputs)), first.batch)


def count_of_tokens(batch: Batch, constant: int, factor: int) -> int:
    return constant + factor * len(batch.tokens)


class _Builder:
    def __init__(self, batch: Batch, other: Batch) -> None:
        self.batch = Node(lambda: None, sample=batch)
        self._nodes: dict[int, Node] = {id(BATCH): self.batch}  # by the id of their result in the first trace
        self._sharing: dict[int, list[int]] = {}  # those ids, by the address of the storage that an op made
        self._outdated: set[int] = set()
        for name in ("tokens", "vectors", "positions"):
            if (tensor := getattr(batch, name)) is not None:
                self._note(Node(operator.attrgetter(name), (self.batch,)), tensor, getattr(other, name))

    def add(self, op: TorchOp, other: TorchOp) -> None:
        args = tuple(map(self.argument, op.args, other.args))
        node = Node(op.func, args, {name: self.argument(each, other.kwargs[name]) for name, each in op.kwargs.items()})
        if getattr(getattr(op.func, "_schema", None), "is_mutable", False):
            node = self._out_of_place(node, op)
        self._note(node, op.result, other.result)
        if op.func in _RESHAPING and node.shape.count(-1) <= 1:
            node.become(aten.reshape.default, args[0], list(node.shape))
        elif op.func in _RESHAPING:
            node.op = aten.reshape.default
        elif node.kind in (aten.as_strided, aten.empty, aten.new_empty, aten.empty_like):
            raise Untraceable(f"calls {op.func}")

    def argument(self, value: Value, other: Value) -> Value:
        if id(value) in self._outdated:
            raise Untraceable("changes a tensor through a view of it")
        if isinstance(value, Tensor) or value is BATCH:
            is_scalar = isinstance(value, Tensor) and value.numel() <= 1 and value.shape == other.shape
            is_constant = value is other or (is_scalar and bool(value == other))
            if id(value) not in self._nodes and not is_constant:
                raise Untraceable("makes a tensor out of Python's numbers")
            return self._nodes.get(id(value), value)
        if isinstance(value, list | tuple):
            items = list(map(self.argument, value, other))
            return Node(listed, tuple(items)) if any(isinstance(each, Node) for each in items) else value
        if type(value) is int and value != other:
            factor, rest = divmod(other - value, TOKEN_COUNTS[1] - TOKEN_COUNTS[0])
            if not rest:
                return Node(count_of_tokens, (self.batch, value - factor * TOKEN_COUNTS[0], factor))
        if value != other:
            raise Untraceable(f"passes an op {value!r} or {other!r}, by the number of tokens")
        return value

    def _note(self, node: Node, result: Value, other: Value) -> None:
        node.sample = result
        if isinstance(result, list | tuple):
            for index, pair in enumerate(zip(result, other, strict=True)):
                self._note(Node(operator.getitem, (node, index)), *pair)
        elif isinstance(result, Tensor):
            node.shape = tuple(
                size if size == then else -1 for size, then in zip(result.shape, other.shape, strict=True)
            )
            self._nodes[id(result)] = node
            address = result.untyped_storage().data_ptr()
            maker = node.args[0].op if node.op is operator.getitem else node.op
            if address in self._sharing or not (
                getattr(maker, "is_view", False) or isinstance(maker, operator.attrgetter)
            ):
                self._sharing.setdefault(address, []).append(id(result))

    def _out_of_place(self, node: Node, op: TorchOp) -> Node:
        target, (name, _, overload) = op.args[0], op.func.__name__.partition(".")
        twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        sharing = self._sharing.get(target.untyped_storage().data_ptr()) if isinstance(target, Tensor) else None
        if not name.endswith("_") or twin is None or sharing is None or op.result is not target:
            raise Untraceable(f"calls {op.func} on what it has not made")
        self._outdated |= set(sharing) - {id(target)}
        node.op, node.sample = twin, twin(*op.args, **op.kwargs)
        if node.sample.dtype == (dtype := cast(Tensor, target).dtype):
            return node
        return Node(aten._to_copy.default, (node,), {"dtype": dtype})


@dataclass(frozen=True)
class Module:
    """A leaf's op: a module that is called whole."""

    module: Callable[..., Value]

    def __call__(self, *args: Value, **kwargs: Value) -> Value:
        return self.module(*args, **kwargs)


@dataclass(frozen=True)
class Projection(Module):
    """Of a linear layer that has no hook."""

    module: nn.Linear
    parent: nn.Module


@dataclass(frozen=True)
class Experts(Module):
    """Of a set of quantized experts that has no hook."""

    module: QuantizedExperts


@dataclass(frozen=True)
class Tables(Module):
    """Of a module that makes rotary tables, from a tensor for their type and then the positions."""

    owner: nn.Module | None  # of the frequencies, if those never change


def attend(batch: Batch, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    """A leaf's op."""
    return batch.layers[layer].attend(q, k, v, **options)


def sample_batch(count: int, device: torch.device, vectors: Tensor | None) -> Batch:
    """One row, whose positions are not its indices."""
    tokens = torch.zeros(count, dtype=torch.long, device=device)
    positions = torch.arange(count, device=device) * 2 + 1
    vectors = None if vectors is None else vectors.new_zeros((count, vectors.shape[1]))
    return Batch(tokens, vectors, positions, positions, None, 1, {}, None, 0)
