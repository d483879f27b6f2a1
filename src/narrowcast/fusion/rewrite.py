"""Replace a recognised op and its cast by the fused op, and let matmuls that share an input share its cast."""

import hashlib
import logging
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from narrowcast.fusion.patterns import (
    Gelu,
    LayerNorm,
    RmsNorm,
    SiluMul,
    alike,
    aten,
    is_op,
    match_gelu,
    match_layer_norm,
    match_rms_norm,
    match_silu_mul,
    same_sizes,
    value,
)
from narrowcast.kernels.contract.specs.recast import INT8
from narrowcast.ops.fused import GELU, LAYER_NORM, RMS_NORM, SILU_MUL
from narrowcast.ops.linear_op import Arguments
from narrowcast.ops.quantize import QUANTIZE
from narrowcast.targets import proxy

logger = logging.getLogger("narrowcast.fusion")

_LEADING_ARGUMENTS = {torch.ops.narrowcast.linear.default: 0, torch.ops.narrowcast.linear_quantize.default: 2}
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_TRANSPARENT = (*_RESHAPES, aten.alias.default, aten.detach.default, aten.clone.default)


class FusionPass(CustomGraphPass):
    def __init__(self, earlier: Sequence[Callable[[Graph], Any]] = ()) -> None:
        self.earlier = earlier

    def uuid(self) -> tuple[Any, ...] | None:
        """None, which turns Inductor's cache off, if an earlier pass cannot say what it is."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        if None in keys:
            return None
        here = Path(__file__).parent
        sources = b"".join(path.read_bytes() for path in sorted([*here.glob("*.py"), *here.glob("../ops/*.py")]))
        return (hashlib.sha256(sources).hexdigest(), os.environ.get(proxy.VARIABLE), *keys)

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        taken_out = _take_casts_out(graph)
        made: dict[str, Node] = {}
        for cast in graph.find_nodes(op="call_function", target=QUANTIZE):
            logger.info("%s to %s: %s", cast.name, cast.args[1], _fuse(graph, cast, made))
        for cast in graph.find_nodes(op="call_function", target=QUANTIZE):
            if len(matmuls := taken_out.get(cast, [])) == 1:  # neither fused nor shared, so one op is cheaper
                matmuls[0][0].args = matmuls[0][1]
        graph.eliminate_dead_code()
        for norm in graph.find_nodes(op="call_function", target=RMS_NORM):
            _fuse_residual(graph, norm)
        graph.lint()


def _take_casts_out(graph: Graph) -> dict[Node, list[tuple[Node, tuple[Any, ...]]]]:
    """Give each cast inside a matmul a node, one for all that are alike. Returns their matmuls and former arguments."""
    casts: dict[tuple[object, ...], Node] = {}
    matmuls: dict[Node, list[tuple[Node, tuple[Any, ...]]]] = {}
    for node in [node for node in graph.nodes if node.target in _LEADING_ARGUMENTS]:
        count = _LEADING_ARGUMENTS[node.target]
        given = Arguments(*node.args[count:])
        x: Any = given.x
        if has_free_unbacked_symbols(value(x)) and given.cast_to is None:
            continue  # `compute` must count its rows
        if (format := given._replace(w_shape=map_arg(given.w_shape, value)).first_cast(value(x))) is None:
            continue
        args = (x, format, given.cast_scale, None, False)
        with graph.inserting_before(node):
            if args not in casts:
                casts[args] = _call(graph, QUANTIZE, args)
            cast = casts[args]
            parts: list[Any] = [_call(graph, operator.getitem, (cast, at)) for at in range(len(cast.meta["val"]))]
        matmuls.setdefault(cast, []).append((node, node.args))
        node.args = (*node.args[:count], *given.with_quantized_x(format, *parts))
    return matmuls


def _fuse(graph: Graph, cast: Node, made: dict[str, Node]) -> str:
    """Returns what was done, or why nothing was."""
    source: Any = cast.args[0]
    shape: Any = None
    last_size = value(source).shape[-1:]
    while source.target in _TRANSPARENT:
        if shape is None and source.target in _RESHAPES:
            shape = source.args[1]
        source = source.args[0]
    found = match_silu_mul(source) or match_rms_norm(source) or match_layer_norm(source) or match_gelu(source)
    if found is None:
        return (
            f"not fused: its input comes from {source.target}, which is not a SiLU-mul, GELU or norm as we round them"
        )
    if other := next((user for user in _final_users(source) if user.target != QUANTIZE), None):
        return f"not fused: {other.name} needs the unquantized values too"
    if not isinstance(found, SiluMul) and not same_sizes(last_size, value(source).shape[-1:]):
        return "not fused: a view changes the length of the rows"
    if isinstance(found, SiluMul | RmsNorm) and cast.args[1] == INT8.name:
        return "not fused: the cast to INT8 takes in only GELU and layer norms"
    args: tuple[object, ...]
    match found:
        case RmsNorm(x, weight, eps, rounds_first):
            op, args = RMS_NORM, (x, None, weight, eps, rounds_first, shape)
        case SiluMul():
            op, args = SILU_MUL, (*found, shape)
        case Gelu() | LayerNorm():
            op, args = GELU if isinstance(found, Gelu) else LAYER_NORM, (*found, shape and shape[:-1])
    args += cast.args[1:]
    # q, k and v cast the same values: one call serves them all.
    key = f"{op}{args}"
    if key not in made:
        with graph.inserting_before(cast):
            made[key] = _call(graph, op, args)
    cast.replace_all_uses_with(made[key])
    graph.erase_node(cast)
    return f"fused into {op}"


def _final_users(node: Node) -> Iterator[Node]:
    for user in node.users:
        if user.target in _TRANSPARENT:
            yield from _final_users(user)
        elif user.target != aten.sym_size.int:
            yield user


def _fuse_residual(graph: Graph, norm: Node) -> None:
    """Take in the add before a norm, if nothing needs the sum before the norm does."""
    total: Any = norm.args[0]
    if norm.args[1] is not None or not is_op(total, aten.add.Tensor) or not alike(total, *total.args):
        return
    # The fused op's sum is contiguous, and later views rely on the strides they were traced with.
    if min(total.users) is not norm or total in norm.args[2:] or not value(total).is_contiguous():
        logger.info("%s: residual not fused, as its sum is needed earlier or is not contiguous", norm.name)
        return
    with graph.inserting_before(norm):
        fused = _call(graph, RMS_NORM, (*total.args, *norm.args[2:]))
        summed = _call(graph, operator.getitem, (fused, len(fused.meta["val"]) - 1))
    norm.replace_all_uses_with(fused)
    graph.erase_node(norm)
    total.replace_all_uses_with(summed)
    graph.erase_node(total)
    logger.info("%s: residual add fused", fused.name)


def _call(graph: Graph, target: Any, args: tuple[Any, ...]) -> Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*map_arg(args, value))
    return node
