"""Which tensors of a checkpoint make each parameter of a model, and how to read them."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import stacks
from narrowcast.checkpoints.contents import ROTATIONS, TRANSFORMS, Contents, Recipe
from narrowcast.checkpoints.reading import beside
from narrowcast.errors import CheckpointError, UnsupportedError
from narrowcast.formats.surgery import take_rows
from narrowcast.models.experts import expert_weights, stack
from narrowcast.models.linear import input_dim
from narrowcast.models.weights import owner_of, weight_dims
from narrowcast.tensor import QTensor, canonical_parts, stored_parts, wrap


@dataclass(eq=False)
class Source:
    """Where the parameter `key` comes from: one tensor, a matrix for each expert, or what `convert` makes of several.

    Nothing is read until `dense` or `packed` is called. Without a `model`, it comes as it is stored.
    """

    model: nn.Module | None
    key: str
    contents: Contents
    names: list[str]
    are_experts: bool = False  # if so, each one's matrices are named from its first row on
    convert: Callable[[Mapping[str, Tensor]], Tensor] | None = None

    @functools.cached_property
    def format(self) -> str | None:
        """None if it is dense."""
        formats = {name: getattr(self.contents.tensors[name], "format", None) for name in self.names}
        if others := [name for name in formats if formats[name] != formats[self.names[0]]]:
            raise UnsupportedError(f"{self.names[0]} and {others[0]} differ in format, but run as one matmul")
        return formats[self.names[0]]

    @functools.cached_property
    def owner(self) -> tuple[nn.Module, str]:
        return (nn.Module(), self.key) if self.model is None else owner_of(self.model, self.key)

    @functools.cached_property
    def dim(self) -> int | None:
        """The dimension that the parameter's blocks run along; None if it cannot be quantized."""
        return weight_dims(self.owner[0]).get(self.owner[1])

    @functools.cached_property
    def by_expert(self) -> dict[int, list[str]]:
        experts: dict[int, list[str]] = {}
        for name in self.names if self.are_experts else ():
            experts.setdefault(int(re.findall(r"\.(\d+)(?=\.|$)", name)[-1]), []).append(name)
        return dict(sorted(experts.items()))

    @property
    def is_one_tensor(self) -> bool:
        return not self.are_experts and self.convert is None

    def check_shape(self, shape: torch.Size, expectation: str = "config.json implies") -> None:
        tensors, expected = {name: self.contents.tensors[name] for name in self.names}, tuple(shape)
        if self.are_experts:
            parts = max(map(len, self.by_expert.values()))
            for at in range(min(shape[0], len(self.by_expert) + 1)):
                if len(self.by_expert.get(at, ())) != parts:
                    raise CheckpointError(f"expert {at} of {self.key} lacks a weight: {expectation} {shape[0]} experts")
            if (last := max(self.by_expert)) >= shape[0]:
                raise CheckpointError(f"expert {last} of {self.key} is one too many: {expectation} {shape[0]} experts")
            matrix = expected[:0:-1] if self._has_transposed_experts() else expected[1:]
            expected = (*(rows // parts for rows in matrix[:1]), *matrix[1:])
        elif self.convert is not None:
            tensors = {self.key: self.convert(on_meta(tensors))}
        else:
            tensors = {name: self._as_parameter(tensor) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if tensor.shape != expected:
                raise CheckpointError(f"{name} has shape {tuple(tensor.shape)}, but {expectation} {expected}")

    def equals(self, other: "Source") -> bool:
        if not (self.is_one_tensor and other.is_one_tensor):
            return self is other
        if self.contents.tensors[self.names[0]] is other.contents.tensors[other.names[0]]:
            return True
        if self.format or other.format:
            return False
        own = self.contents.read(self.names[0])
        return not own.is_meta and torch.equal(own, other.contents.read(other.names[0]).to(own))

    def recipe(self) -> Recipe | None:
        recipes = self.contents.recipes
        if self.is_one_tensor:
            return recipes.get(self.names[0])
        parts = self.by_expert.values() if self.are_experts else [self.names]
        joined = stacks.joined_recipe(self.key, [list(map(recipes.get, names)) for names in parts])
        if self.are_experts or joined is None or joined.scale is None:
            return joined
        return joined._replace(scale=joined.scale[0])

    def transforms(self) -> dict[str, Tensor]:
        """What the checkpoint has for the layer to apply to its input or output, by the name of the layer's buffer."""
        (module, leaf), found = self.owner, {}
        for suffix in TRANSFORMS:
            first, *others = tensors = [self.contents.tensors.get(beside(name, suffix[1:])) for name in self.names]
            if all(each is None for each in tensors):
                continue
            can_apply = input_dim(module) or (expert_weights(module) and suffix in ROTATIONS)
            if not can_apply or first is None or not all(each is not None and each.equal(first) for each in others):
                raise UnsupportedError(
                    f"{self.names[0]} has a {suffix[1:]}, which only a linear layer can apply, or for a rotation, "
                    "experts that all have the same"
                )
            found[beside(leaf, suffix[1:])] = first
        return found

    def dense(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor | Iterator[Tensor]:
        """The parameter's values. Experts come one at a time, so that a whole stack is never copied."""
        read = self.contents.read
        if self.are_experts:
            matrices = (torch.cat([read(name).to(device, dtype) for name in own]) for own in self.by_expert.values())
            return (matrix.T for matrix in matrices) if self._has_transposed_experts() else matrices
        tensors = {name: read(name) for name in self.names}
        whole = tensors[self.names[0]] if self.convert is None else self.convert(tensors)
        if whole.ndim == 3 and self.dim is not None:
            return (matrix.to(device, dtype) for matrix in whole)
        return whole.to(device, dtype)

    def packed(self) -> QTensor:
        tensors = cast(dict[str, QTensor], self.contents.tensors)
        if self.are_experts:
            weight = stack([_joined(tensors[name] for name in own) for own in self.by_expert.values()])
        else:
            weight = tensors[self.names[0]] if self.convert is None else self._rearranged(tensors, self.convert)
        if self.dim and not stored_parts(weight).codes.is_contiguous():  # kernels read a transposed stack slowly
            weight = wrap(stored_parts(weight).map(Tensor.contiguous), weight.block_dim, weight.dtype)
        return cast(QTensor, self._as_parameter(weight))

    def _as_parameter(self, tensor: Tensor) -> Tensor:
        """A quantized weight is [N, K] or [E, N, K] in a checkpoint; GPT-2's and gpt-oss's parameters are [K, N]."""
        is_turned = isinstance(tensor, QTensor) and tensor.ndim > 1 and (tensor.block_dim, self.dim) == (-1, -2)
        return tensor.transpose(-1, -2) if is_turned else tensor

    def _has_transposed_experts(self) -> bool:
        """In a class that we do not know, the two stacks' shapes tell."""
        if self.dim is not None:
            return self.dim == -2
        shapes = {name: list(each.shape[1:]) for name, each in self.owner[0].named_parameters()}
        down = shapes.get("down_proj", [])
        return len(down) == 2 and shapes.get("gate_up_proj") == [down[1], 2 * down[0]]

    def _rearranged(self, tensors: dict[str, QTensor], convert: Callable[[Mapping[str, Tensor]], Tensor]) -> QTensor:
        """Converting the rows' numbers tells which rows go where."""
        numbers, matrices, count = {}, [], 0
        for name in self.names:
            rows = tensors[name].shape[:-1]
            numbers[name] = torch.arange(count, count := count + rows.numel()).view(*rows, 1).repeat_interleave(2, -1)
            matrices.append(wrap(canonical_parts(tensors[name]).as_matrix(), -1, tensors[name].dtype))
        order = convert(numbers)
        if order.shape[-1] != 2 or not torch.equal(order[..., 0], order[..., 1]):
            raise UnsupportedError(f"{self.names[0]} is quantized, but transformers moves its columns as it loads")
        whole = _joined(matrices) if len(matrices) > 1 else matrices[0]
        taken = wrap(take_rows(canonical_parts(whole), order[..., 0].flatten()), -1, whole.dtype)
        return cast(QTensor, taken.view(*order.shape[:-1], -1))


def sources_of(
    model: nn.Module, contents: Contents, names: Iterable[str] | None = None, key_of: Callable[[str], str] = str
) -> dict[str, Source]:
    """By key, from those of the `names` that the model has a place for: as they are, or as one expert of a stack."""
    state, sources, homeless = model.state_dict(keep_vars=True), dict[str, Source](), []
    for name in contents.tensors if names is None else names:
        if (key := key_of(name)) in state:
            add_source(sources, Source(model, key, contents, [name]))
        else:
            homeless.append(name)
    for name, matrices in stacks.separate_experts(homeless).items():
        if (key := key_of(name)) in state:
            in_order = sorted(matrices, key=lambda matrix: not matrix.endswith(".gate_proj.weight"))
            add_source(sources, Source(model, key, contents, in_order, are_experts=True))
    return sources


def own_sources(contents: Contents, model: nn.Module | None = None) -> dict[str, Source]:
    """For tensors whose names are their keys already."""
    return {name: Source(model, name, contents, [name]) for name in contents.tensors}


def add_source(sources: dict[str, Source], source: Source) -> None:
    if (other := sources.setdefault(source.key, source)) is not source:
        raise CheckpointError(f"{other.names[0]} and {source.names[0]} are both {source.key}")


def unused_names(contents: Contents, *sources: Source) -> list[str]:
    """Of the tensors that none of these sources reads."""
    used = {name for source in sources for name in source.names}
    used |= {beside(name, suffix[1:]) for name in used for suffix in TRANSFORMS}
    return [name for name in contents.tensors if name not in used]


def with_siblings(sources: Mapping[str, Source], keys: Iterable[str]) -> dict[str, Source]:
    """The sources of these keys, and of the other parameters that are cut from the same tensors."""
    names = {name for key in keys if key in sources for name in sources[key].names}
    return {key: source for key, source in sources.items() if source.names[0] in names}


def tie_roots(state: Mapping[str, Tensor], declared: Mapping[str, str] | None = None) -> dict[str, str]:
    """For each key, the one that stands for all the keys of its tensor.

    `declared` gives the key that each is to be tied to, for a model that ties them only once it is loaded.
    """
    declared = {key: root for key, root in (declared or {}).items() if root in state}
    first = {id(state[root]): root for root in declared.values()}
    return {key: first.setdefault(id(state[declared.get(key, key)]), key) for key in state}


def with_ties(sources: Mapping[str, Source], roots: Mapping[str, str]) -> dict[str, Source]:
    """For all keys of `roots` that have values, in its order. Tied keys get the same source unless their values differ.

    A file may hold a tied tensor under any one of its names, or under several.
    """
    distinct: dict[str, list[Source]] = {}
    tied = {}
    for key in sorted(filter(sources.__contains__, roots), key=lambda key: key != roots[key]):
        known = distinct.setdefault(roots[key], [])
        tied[key] = next((each for each in known if each.equals(sources[key])), sources[key])
        known.append(tied[key])
    return {key: tied.get(key, distinct[root][0]) for key, root in roots.items() if root in distinct}


def on_meta(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}


def _joined(matrices: Iterable[QTensor]) -> QTensor:
    return cast(QTensor, torch.cat(list(matrices)))
