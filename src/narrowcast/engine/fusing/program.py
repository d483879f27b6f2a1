"""A forward pass as a graph of calls that can be rewritten, and then run for any number of tokens."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from narrowcast.engine.model import Batch

aten = torch.ops.aten
Value = Any  # whatever a traced call takes or gives
Leaf = TypeVar("Leaf")

RESHAPES = {aten.reshape, aten.unsqueeze, aten.squeeze, aten.alias, aten.detach, aten.clone}
VIEWS: set[object] = RESHAPES | {aten.transpose, aten.permute, aten.t, aten.slice, aten.select, aten.expand, aten.split}
VIEWS |= {aten.split_with_sizes, operator.getitem}


@dataclass(eq=False)
class Node:
    """A call. An argument that is no Node is a constant, such as a weight."""

    op: Callable[..., Value]
    args: tuple[Value, ...] = ()
    kwargs: dict[str, Value] = field(default_factory=dict)
    sample: Value = None  # its result in a trace, good for its shape and type only
    shape: tuple[int, ...] = ()  # with -1 where it follows the number of tokens

    @property
    def kind(self) -> object:
        """Its op, whichever overload that is."""
        return getattr(self.op, "overloadpacket", self.op)

    @property
    def inputs(self) -> list["Node"]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Node)]

    def become(self, op: Callable[..., Value], *args: Value, **kwargs: Value) -> None:
        """Give the same result in another way."""
        self.op, self.args, self.kwargs = op, args, kwargs

    def like(self, op: Callable[..., Value], *args: Value, **kwargs: Value) -> "Node":
        return Node(op, args, kwargs, self.sample, self.shape)

    def reshaped_from(self, other: "Node") -> None:
        self.become(aten.reshape.default, other, list(self.shape))


def listed(*items: Value) -> list[Value]:
    return list(items)


def is_a(value: Value, *kinds: object) -> bool:
    return isinstance(value, Node) and value.kind in kinds


def unshaped(value: Value) -> Value:
    """What it was before any change of shape that keeps the order of its elements."""
    while is_a(value, *RESHAPES) and isinstance(value.args[0], Node):
        value = value.args[0]
    return value


def uncast(value: Value) -> Value:
    return value.args[0] if is_a(value, aten._to_copy) else value


def ancestors(ends: Collection[Node], stops_at: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """With the ends, each after its inputs. The inputs of a node that it stops at are left out."""
    order: dict[Node, None] = {}
    stack = [(end, False) for end in reversed(list(ends))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or stops_at(node):
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return list(order)


def evaluate(end: Node, known: dict[Node, Value], constants: Mapping[int, Tensor] | None = None) -> Value:
    """From the values in `known`, to which it adds. `constants` stand in for others, by their ids."""

    def value(each: Value) -> Value:
        return known[each] if isinstance(each, Node) else (constants or {}).get(id(each), each)

    for node in ancestors([end], known.__contains__):
        if node not in known:
            known[node] = node.op(*map(value, node.args), **{name: value(each) for name, each in node.kwargs.items()})
    return known[end]


def made_up(like: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(like)


@dataclass
class Graph:
    batch: Node  # its only input
    outputs: list[Node]
    sample: Batch  # that it was traced on
    may_join: bool = True  # whether the model's layers may be made views of joined weights

    def nodes(self, *kinds: object) -> list[Node]:
        return [node for node in ancestors(self.outputs) if not kinds or node.kind in kinds]

    def nodes_of(self, kind: type[Leaf]) -> Iterator[tuple[Node, Leaf]]:
        """Whose op is an instance of that class, with the op."""
        return ((node, node.op) for node in self.nodes() if isinstance(node.op, kind))

    def users(self) -> dict[Node, list[Node]]:
        users = defaultdict[Node, list[Node]](list)
        for node in self.nodes():
            for each in dict.fromkeys(node.inputs):
                users[each].append(node)
        for output in self.outputs:
            users[output].append(self.batch)
        return users


class Program:
    """A graph as a list of steps. It holds the graph's constants, and none of its samples."""

    def __init__(self, graph: Graph) -> None:
        nodes = [node for node in graph.nodes() if node is not graph.batch]
        places = {node: place for place, node in enumerate([graph.batch, *nodes])}
        self._values: list[Value] = [None] * len(places)

        def place_of(value: Value) -> int:
            if not isinstance(value, Node):
                self._values.append(value)
            return places[value] if isinstance(value, Node) else len(self._values) - 1

        last_user = {each: node for node in nodes for each in node.inputs if each not in graph.outputs}
        self._outputs = [places[node] for node in graph.outputs]
        self._steps = [
            (
                node.op,
                list(map(place_of, node.args)),
                [(name, place_of(each)) for name, each in node.kwargs.items()],
                [places[each] for each in node.inputs if last_user.get(each) is node],
            )
            for node in nodes
        ]

    def __call__(self, batch: Batch) -> list[Tensor]:
        values = self._values.copy()
        values[0] = batch
        for place, (op, args, kwargs, dead) in enumerate(self._steps, 1):
            values[place] = op(*[values[at] for at in args], **{name: values[at] for name, at in kwargs})
            for at in dead:
                values[at] = None
        return [values[at] for at in self._outputs]
