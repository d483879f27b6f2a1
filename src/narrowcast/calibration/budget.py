"""Spend a budget of bits a weight on the layers where they save most."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from narrowcast.checkpoints.fused_groups import fused_groups
from narrowcast.errors import ArgumentError
from narrowcast.formats.catalog import FORMATS
from narrowcast.models.weights import weight_dims, weight_names
from narrowcast.ops.quantize import quantize


def check_budget(layers: dict[str, nn.Module], format: str, bits: float) -> None:
    least = sum(_bits(layer, format) for layer in layers.values()) / sum(map(_count, layers.values()))
    if bits < round(least, 2):
        raise ArgumentError(f"bits is {bits}, but {format} alone takes {least:.2f} bits a weight in these layers")


def spend(
    layers: dict[str, nn.Module], losses: dict[str, float], offers: dict[str, Sequence[str]], bits: float
) -> dict[str, str]:
    """Each layer's format, among its `offers`. All start at the first; then the step that saves most for each bit is
    taken, while one fits. `losses` is what a layer loses for a unit of relative squared error.
    """
    groups = fused_groups(layers)
    grouped = {name for group in groups for name in group}
    groups += [[name] for name in layers if name not in grouped]
    noise = {format: _relative_error(format) for format in {each for formats in offers.values() for each in formats}}
    sizes = [{each: sum(_bits(layers[name], each) for name in group) for each in offers[group[0]]} for group in groups]
    weights = [sum(losses[name] for name in group) for group in groups]
    chosen = [offers[group[0]][0] for group in groups]
    left = bits * sum(map(_count, layers.values())) - sum(size[now] for size, now in zip(sizes, chosen, strict=True))
    while steps := [
        (weights[at] * (noise[now] - noise[format]) / max(cost, 1), at, format, cost)
        for at, now in enumerate(chosen)
        for format, size in sizes[at].items()
        if noise[format] < noise[now] and (cost := size - sizes[at][now]) <= left
    ]:
        _, at, chosen_format, cost = max(steps)
        chosen[at], left = chosen_format, left - cost
    return {name: format for group, format in zip(groups, chosen, strict=True) for name in group}


def _relative_error(format: str) -> float:
    """The squared error of normal values; real weights differ from layer to layer far less than their effect does."""
    values = torch.randn(128, 256, generator=torch.Generator().manual_seed(0))
    rule = None if FORMATS[format].scale_type == "float32" else "mse"
    return float((quantize(values, format, scale_rule=rule).dequantize() - values).square().mean())


def _count(layer: nn.Module) -> int:
    return sum(getattr(layer, name).numel() for name in weight_names(layer))


def _bits(layer: nn.Module, format: str) -> int:
    """Of codes and scales."""
    described, size = FORMATS[format], 0
    for name, dim in weight_dims(layer).items():
        *experts, rows, columns = getattr(layer, name).movedim(dim, -1).shape
        scales = math.prod(described.scales_shape((rows, columns))) * described.stored_scale_dtype.itemsize
        one = math.prod(described.codes_shape((rows, columns))) + scales + 4 * described.has_global_scale
        size += math.prod(experts) * one
    return 8 * size
