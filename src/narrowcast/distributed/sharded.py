"""A linear layer whose weight is a DTensor: each rank multiplies its own shard, and no weight ever moves."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from narrowcast.errors import ArgumentTypeError, UnsupportedError
from narrowcast.formats import scale_rules
from narrowcast.formats.catalog import Format, get_format
from narrowcast.ops.prepare import prepare
from narrowcast.overrides.column_shard import ColumnShard, from_block_start, shard_linear
from narrowcast.tensor import QTensor

LocalLinear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def on_shards(local_linear: LocalLinear, x: Tensor, weight: Tensor, bias: Tensor | None) -> DTensor:
    """x @ weight.T + bias, placed as F.linear would place it."""
    if not (isinstance(x, DTensor) and isinstance(weight, DTensor) and isinstance(bias, DTensor | None)):
        raise ArgumentTypeError(
            "the input, weight and bias of a sharded layer must all be DTensors: call it through "
            "parallelize_module's plan, or through the module that fully_shard was given"
        )
    mesh = weight.device_mesh
    rules = [_placements(each, x.ndim - 1) for each in weight.placements]
    of_x, of_x_gradient, of_bias, of_out = ([rule[at] for rule in rules] for at in range(4))
    local_bias = None if bias is None else bias.redistribute(mesh, of_bias).to_local()
    if local_bias is not None and any(each.is_partial() and mesh.get_local_rank(at) for at, each in enumerate(of_out)):
        local_bias = local_bias - local_bias.detach()  # the sum takes it once, yet every rank needs its gradient
    local_x = x.redistribute(mesh, of_x).to_local(grad_placements=of_x_gradient)
    out = local_linear(local_x, weight.to_local(), local_bias)
    shape = (*x.shape[:-1], weight.shape[0])
    stride = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return DTensor.from_local(out, mesh, of_out, shape=torch.Size(shape), stride=stride)


def _placements(of_weight: Placement, last: int) -> tuple[Placement, ...]:
    """Those of x, its gradient, the bias and the output, along one dimension of the mesh."""
    if of_weight.is_replicate():
        return Replicate(), Replicate(), Replicate(), Replicate()
    if of_weight.is_shard(0):
        return Replicate(), Partial(), Shard(0), Shard(last)
    if of_weight.is_shard(1):
        return Shard(last), Shard(last), Replicate(), Partial()
    raise UnsupportedError(f"a linear layer's weight must be replicated or sharded, not {of_weight}")


def sharded_linear(
    x: Tensor, w: Tensor, bias: Tensor | None, activations: str | None, scale: Tensor | None, compute: str | None
) -> DTensor:
    """`linear` for a DTensor that holds a QTensor."""
    assert isinstance(w, DTensor)
    static_scale = scale.to_local() if isinstance(scale, DTensor) else scale

    def local_linear(local_x: Tensor, local_w: Tensor, local_bias: Tensor | None) -> Tensor:
        local_scale = static_scale
        if activations is not None and scale is None and any(each.is_shard(1) for each in w.placements):
            local_scale = _scale_of_whole_rows(local_x.detach(), get_format(activations), w)
        packed = cast(QTensor, local_w)
        return shard_linear(
            local_x, packed, local_bias, activations=activations, activation_scale=local_scale, compute=compute
        )

    return on_shards(local_linear, x, w, bias)


def _scale_of_whole_rows(x: Tensor, format: Format, w: DTensor) -> Tensor | None:
    """The dynamic scale that `x` would have had unsharded, so that the number of ranks does not change the recipe."""
    if not format.has_row_scale or math.prod(x.shape[:-1]) == 0:
        return None
    magnitudes = x.abs().nan_to_num(nan=0.0, posinf=0.0) if format.has_global_scale else x.abs()
    amax = magnitudes.amax(-1, keepdim=True) if format.reach == "row" else magnitudes.amax()
    placements = [Partial("max") if each.is_shard(1) else Replicate() for each in w.placements]
    amax = DTensor.from_local(amax.float(), w.device_mesh, placements).full_tensor()
    if format.has_global_scale:
        return scale_rules.nvfp4_global_scale(amax)
    return scale_rules.fp8_scale(amax, format.element)


def prepare_shard(w: Tensor | None, activations: str | None) -> DTensor:
    """`prepare` for a DTensor that holds a QTensor."""
    assert isinstance(w, DTensor)
    whole, skip = from_block_start(cast(QTensor, w.to_local()))
    whole = prepare(cast(QTensor, whole.clone()), activations)
    local = ColumnShard(whole, skip) if skip else whole
    return DTensor.from_local(local, w.device_mesh, w.placements, shape=w.shape, stride=w.stride())
