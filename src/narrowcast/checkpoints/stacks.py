"""Experts lie in files stacked, stacked and transposed, or one matrix each. Go between these without rounding."""

import re
import warnings
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.errors import UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.surgery import scaled_by_row
from narrowcast.tensor import QTensor, canonical_parts, wrap

Cut = tuple[str, int, slice]  # a matrix's name, its expert and its rows

# The matrices that make one expert's share of a stack, from its first row on.
MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACK_OF = {matrix: stack for stack, matrices in MATRICES.items() for matrix in matrices}
_MATRIX = re.compile(rf"(.*)\.(\d{{1,9}})\.({'|'.join(_STACK_OF)})\.weight")


def untranspose(tensors: dict[str, Tensor], *scale_suffixes: str) -> None:
    """Give stacks of codes that lie as [E, K, N], and their scales, the usual order.

    No setting tells, but the shapes do: down_proj has half of gate_up_proj's N as its K, and its K as its N.
    """
    for first in [name for name in tensors if name.endswith(".gate_up_proj")]:
        pair = (first, first.removesuffix("gate_up_proj") + "down_proj")
        if not all(name in tensors and tensors[name].ndim == 3 and tensors[name].dtype.itemsize == 1 for name in pair):
            continue
        (_, hidden, both), (_, inner, outer) = (tensors[name].shape for name in pair)
        if (both, outer) in ((2 * inner, hidden), (4 * inner, 2 * hidden)):  # one code a byte, or two
            for name in (name + suffix for name in pair for suffix in ("", *scale_suffixes)):
                if name in tensors and tensors[name].ndim == 3:
                    tensors[name] = tensors[name].mT


def stack_of(matrix: str) -> str | None:
    """a.gate_up_proj for a.3.up_proj.weight"""
    found = _MATRIX.fullmatch(matrix)
    return f"{found[1]}.{_STACK_OF[found[3]]}" if found else None


def matrices_of(stack: str, expert: int) -> list[str]:
    owner, _, leaf = stack.rpartition(".")
    return [f"{owner}.{expert}.{matrix}.weight" for matrix in MATRICES[leaf]]


def cuts(names: Iterable[list[str]], rows: int) -> Iterator[Cut]:
    """`names` has each expert's matrices, which share its rows evenly."""
    for expert, own in enumerate(names):
        size = rows // len(own)
        yield from ((name, expert, slice(at * size, (at + 1) * size)) for at, name in enumerate(own))


def separate_experts(names: Iterable[str]) -> dict[str, list[str]]:
    """The matrices among these names, by the stack that they would make."""
    members: dict[str, list[str]] = {}
    for name in names:
        if stack := stack_of(name):
            members.setdefault(stack, []).append(name)
    return members


def joined_recipe(key: str, by_expert: list[list[Recipe | None]]) -> Recipe | None:
    """One recipe, with a scale for each expert, from those of every expert's gate and up."""
    recipes = [recipe for parts in by_expert for recipe in parts]
    if len({recipe and (recipe.format, recipe.scale is None) for recipe in recipes}) > 1:
        raise UnsupportedError(f"the experts of {key} quantize their inputs in different ways; use activations=None")
    if recipes[0] is None or recipes[0].scale is None:
        return recipes[0]
    scales = torch.stack([each.scale for each in recipes if each and each.scale is not None]).view(len(by_expert), -1)
    if not scales.is_meta and (scales != scales[:, :1]).any():
        warnings.warn(f"gate and up of {key} share an input but not its scale; the larger is used", stacklevel=2)
    return recipes[0]._replace(scale=scales.amax(1))


def as_stored(
    contents: Contents, name: str, weight: QTensor, cuts: list[Cut], format: str, recipe: Recipe | None
) -> dict[str, QTensor]:
    """A parameter as a file has it, whole or in its `cuts`. Each piece's recipe goes into `contents`."""
    weight = wrap(canonical_parts(weight), -1, weight.dtype)
    pieces = cut(weight, cuts, format) if cuts else {name: in_format(weight, format)}
    contents.recipes |= dict.fromkeys(pieces, recipe) if recipe else {}
    if recipe and recipe.scale is not None:
        for own_name, expert, _ in cuts:
            contents.recipes[own_name] = recipe._replace(scale=recipe.scale.expand(len(weight))[expert])
    return pieces


def cut(stack: QTensor, cuts: Iterable[Cut], format: str) -> dict[str, QTensor]:
    """The matrices, all in one format: `format`, which the stack was made from, if that holds them exactly."""
    matrices = {name: in_format(cast(QTensor, stack[expert][rows]), format) for name, expert, rows in cuts}
    if len({matrix.format for matrix in matrices.values()}) == 1:
        return matrices
    return {name: wrap(scaled_by_row(canonical_parts(each)), -1, each.dtype) for name, each in matrices.items()}


def in_format(weight: QTensor, format: str) -> QTensor:
    """Undo the repeating of FP8 scales that joining needed, if they are repeats still."""
    parts, wanted = canonical_parts(weight), FORMATS[format]
    if parts.format == wanted or parts.format.element != wanted.element or weight.ndim != 2:
        return weight
    scales = parts.scales[:: wanted.block_rows] if wanted.reach == "block" else parts.scales.flatten()[0]
    coarse = parts._replace(format=wanted, scales=scales)
    fits = scales.shape == wanted.scales_shape(parts.shape) and torch.equal(scaled_by_row(coarse).scales, parts.scales)
    return wrap(coarse, weight.block_dim, weight.dtype) if fits else weight
