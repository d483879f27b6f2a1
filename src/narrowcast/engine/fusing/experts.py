"""A mixture of experts: its router as two kernels, and its weighted sum apart, for a residual add to take in."""

import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from narrowcast.engine.fusing.capture import Experts, Projection
from narrowcast.engine.fusing.program import (
    VIEWS,
    Graph,
    Node,
    ancestors,
    aten,
    evaluate,
    is_a,
    listed,
    made_up,
    uncast,
    unshaped,
)
from narrowcast.kernels.contract.specs.gated import GateCall
from narrowcast.kernels.contract.specs.routing import route_call
from narrowcast.kernels.contract.step_operands import GateKind
from narrowcast.kernels.reference.entries import run_twin
from narrowcast.models.experts import QuantizedExperts, expert_rows
from narrowcast.ops import step
from narrowcast.ops.plain_linear import plain_linear
from narrowcast.ops.step import Router, Routing

# None of these has a threshold that made-up logits could miss.
_ROUTING = VIEWS | {aten._softmax, aten.sigmoid, aten.topk, aten.max, aten.sum, aten.gather, aten.scatter, aten.add}
_ROUTING |= {aten.mul, aten.div, aten.zeros_like, aten.masked_fill, aten.bitwise_not, aten._to_copy, listed}
_PROBES = 8


def fuse_routing(graph: Graph) -> int:
    count = 0
    for node, op in graph.nodes_of(Experts):
        if len(node.args) == 3 and not node.kwargs and (found := _router(*node.args[1:])) is not None:
            logits, router, bias = found
            routing = Node(step.route, (node.args[0], _cheap_logits(logits), router, bias))
            node.become(step.combine, Node(_rows, (op.module, routing, _gate_kind(op.module, node.sample))), routing)
            count += 1
    return count


def _rows(experts: QuantizedExperts, routing: Routing, gate: GateKind | None) -> Tensor:
    limits = (experts.alpha, experts.limit) if gate == "clamped" else ()
    activate = None if gate in (None, "silu") else lambda x: step.gated(x, gate, *limits)
    return expert_rows(experts, experts._project, gate == "silu", routing, activate)


def _gate_kind(experts: QuantizedExperts, like: Tensor) -> GateKind | None:
    """By its values on inputs large enough to meet any clamp."""
    x = made_up(like.new_empty((13, 64))) * torch.logspace(-1, 1.7, 13).to(like)[:, None]
    alpha, limit = (getattr(experts, name, None) for name in ("alpha", "limit"))
    kinds: list[GateKind] = ["silu", "gelu_tanh"]
    kinds += ["clamped"] if isinstance(alpha, float) and isinstance(limit, float) else []
    for kind in kinds if experts.has_gate else ():
        run_twin(call := GateCall(x, kind, alpha or 0.0, limit or 0.0, x.new_empty((13, 32))))
        if torch.equal(experts._apply_gate(x), call.out):
            return kind
    return None


def _router(chosen: Node, weights: Node) -> tuple[Node, Router, Tensor | None] | None:
    """The logits that these come from, and how."""
    region = ancestors([chosen, weights], lambda node: node.kind not in _ROUTING)
    sources = [node for node in region if node.kind not in _ROUTING]
    constants = {
        id(each): each for node in region if node.kind in _ROUTING for each in node.args if isinstance(each, Tensor)
    }
    if len(sources) != 1 or len(constants) > 1:
        return None
    (logits,), bias = sources, next(iter(constants.values()), None)
    if len(logits.shape) != 2 or (bias is not None and bias.shape != logits.shape[1:]):
        return None
    for router in _candidates(region, chosen.shape[-1], logits.shape[1], weights.sample.dtype):
        if all(_routes_alike(router, bias, logits, chosen, weights, seed) for seed in range(_PROBES)):
            return logits, router, bias
    return None


def _candidates(region: list[Node], top_k: int, experts: int, dtype: torch.dtype) -> Iterator[Router]:
    """From the numbers that its ops take."""
    is_sigmoid = any(is_a(node, aten.sigmoid) for node in region)
    scale = next(
        (node.args[1] for node in region if is_a(node, aten.mul) and isinstance(node.args[1], int | float)), 1.0
    )
    groups = [(1, 1)] + [
        (node.args[0].shape[-1], node.args[1])
        for node in region
        if is_a(node, aten.topk) and len(node.args[0].shape) == 2 and node.args[1] < node.args[0].shape[-1] < experts
    ]
    count, kept = groups[-1]
    for normalize in (True, False):
        if experts % count == 0 and kept * (experts // count) >= top_k:
            yield Router(top_k, dtype, normalize, is_sigmoid, count, kept, float(scale))


def _routes_alike(router: Router, bias: Tensor | None, logits: Node, chosen: Node, weights: Node, seed: int) -> bool:
    """On logits without ties, and with a bias that matters."""
    like = logits.sample
    ranks = made_up(like.float(), seed).argsort().float()
    x = ((ranks / like.shape[1] - 0.5) * 4).to(like.dtype)
    shifts = None if bias is None else made_up(bias, seed) / 8
    known, constants = {logits: x}, {} if shifts is None else {id(bias): shifts}
    theirs = [evaluate(each, known, constants) for each in (chosen, weights)]
    run_twin(call := route_call(x, x, router, shifts))
    ours = call.out.experts[call.out.slots], call.out.weights
    wanted, got = (torch.zeros_like(ranks).scatter(1, index, value.float()) for index, value in (theirs, ours))
    return torch.allclose(wanted, got, rtol=max(2 * torch.finfo(router.dtype).eps, 1e-5), atol=0)


def _cheap_logits(logits: Node) -> Node:
    """A router's product, without the float32 copies of its input and its weight."""
    if isinstance(logits.op, Projection) and type(layer := logits.op.module) is nn.Linear:
        return logits.like(
            plain_linear, logits.args[0], *(Node(operator.attrgetter(name), (layer,)) for name in ("weight", "bias"))
        )
    if not is_a(logits, aten.mm, aten.addmm) or logits.kwargs or not is_a(logits.args[-1], aten.t):
        return logits
    *bias, x, transposed = logits.args
    weight, narrow = uncast(transposed.args[0]), uncast(unshaped(x))
    if not isinstance(weight, Tensor):
        return logits
    if weight.dtype == logits.sample.dtype:
        return logits.like(plain_linear, x, weight, *bias)
    if bias or (narrow.sample.dtype, logits.sample.dtype) != (weight.dtype, torch.float32):
        return logits
    return logits.like(plain_linear, x.like(aten.reshape.default, narrow, list(x.shape)), weight, None, torch.float32)
