"""Which tensors of a checkpoint make each parameter of a model, and how to read them."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from narrowcast.checkpoints import dialects, files
from narrowcast.checkpoints.contents import INPUT_FACTORS, Contents, Recipe
from narrowcast.errors import UnsupportedError
from narrowcast.formats.surgery import take_rows
from narrowcast.integrations.transformers.tensor_names import FromFiles, Group
from narrowcast.models.experts import stack
from narrowcast.models.weights import weight_dims
from narrowcast.tensor import QTensor, canonical_parts, wrap
from narrowcast.weights.parameters import as_parameter, owner_of
from narrowcast.weights.recipes import joined_recipe


def read_files(paths: Iterable[Any]) -> Contents:
    """The files that a library's own loader has found, with the config beside them."""
    paths = [Path(path) for path in paths]
    config, settings = dialects.read_config(paths[0].parent)
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for own_tensors, own_metadata in map(files.read_file, paths):
        tensors |= own_tensors
        metadata |= own_metadata
    return dialects.interpret(paths[0].parent, config, settings, tensors, metadata)


class Checkpoint:
    """A checkpoint's tensors, as seen from one model."""

    def __init__(self, names: FromFiles, contents: Contents, paths: Iterable[Any]) -> None:
        self.names, self.contents = names, contents
        self.file_of: dict[str, Any] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                self.file_of |= dict.fromkeys(file.keys(), path)

    def sources(self) -> dict[str, "Source"]:
        """By the parameter's key."""
        groups = self.names.groups(name for name in self.contents.tensors if not name.endswith(INPUT_FACTORS))
        origins = self.names.origins(groups, self.contents.tensors)
        return {
            key: Source(self, key, first, groups[first]) for key, first in origins.items() if key in self.names.state
        }

    def read(self, name: str) -> Tensor:
        """A dense tensor is mapped anew, so that its pages leave memory when it has been quantized and dropped."""
        tensor = self.contents.tensors[name]
        if self.contents.dialect is not None or name not in self.file_of:
            return tensor
        with safe_open(self.file_of[name], "pt") as file:
            return file.get_tensor(name)  # type: ignore[no-any-return]


@dataclass(eq=False)
class Source:
    """Where one parameter comes from."""

    checkpoint: Checkpoint
    key: str
    group_key: str  # the first of the parameters that its group makes
    group: Group

    @property
    def names(self) -> list[str]:
        return list(self.group.patterns)

    @functools.cached_property
    def format(self) -> str | None:
        """None if it is dense."""
        formats = {name: getattr(self.checkpoint.contents.tensors[name], "format", None) for name in self.names}
        if others := [name for name in formats if formats[name] != formats[self.names[0]]]:
            raise UnsupportedError(f"{self.names[0]} and {others[0]} differ in format, but run as one matmul")
        return formats[self.names[0]]

    def equals(self, other: "Source") -> bool:
        """Whether both are one and the same dense tensor."""
        if self is other or self.format or other.format or self.group.converter or other.group.converter:
            return self is other
        return torch.equal(self.checkpoint.read(self.names[0]), self.checkpoint.read(other.names[0]))

    def recipe(self) -> Recipe | None:
        recipes = self.checkpoint.contents.recipes
        if self.group.merges_experts:
            return joined_recipe(self.key, [list(map(recipes.get, own)) for own in self.group.by_expert().values()])
        if len(self.names) == 1:
            return recipes.get(self.names[0])
        joined = joined_recipe(self.key, [list(map(recipes.get, self.names))])
        return joined if joined is None or joined.scale is None else Recipe(joined.format, joined.scale[0])

    def dense(self, device: torch.device, dtype: torch.dtype) -> Tensor | Iterator[Tensor]:
        """The parameter's values. Experts come one at a time, so that a whole stack is never copied."""
        checkpoint = self.checkpoint
        if self.group.merges_experts and self._is_a_weight():
            matrices = ([checkpoint.read(name) for name in own] for own in self.group.by_expert().values())
            return (torch.cat([part.to(device, dtype) for part in parts]) for parts in matrices)
        tensors = {name: checkpoint.read(name) for name in self.names}
        whole = checkpoint.names.converted(self.group_key, self.group, tensors)[self.key]
        if whole.ndim == 3 and self._is_a_weight():
            return (matrix.to(device, dtype) for matrix in whole)
        return whole.to(device, dtype)

    def _is_a_weight(self) -> bool:
        module, name = owner_of(self.checkpoint.names.model, self.key)
        return name in weight_dims(module)

    def packed(self) -> QTensor:
        tensors: dict[str, Any] = self.checkpoint.contents.tensors
        if self.group.merges_experts:
            return stack([torch.cat([tensors[name] for name in own]) for own in self.group.by_expert().values()])  # type: ignore[misc]
        weight = tensors[self.names[0]] if self.group.only_transposes else self._rearranged(tensors)
        return as_parameter(self.checkpoint.names.model, self.key, weight)  # type: ignore[return-value]

    def _rearranged(self, tensors: dict[str, QTensor]) -> QTensor:
        """Running transformers' conversion on the rows' numbers tells which rows go where."""
        numbers, matrices, count = {}, [], 0
        for name in self.names:
            rows = tensors[name].shape[:-1]
            numbers[name] = torch.arange(count, count := count + rows.numel()).view(*rows, 1).repeat_interleave(2, -1)
            matrices.append(wrap(canonical_parts(tensors[name]).as_matrix(), -1, tensors[name].dtype))
        order = self.checkpoint.names.converted(self.group_key, self.group, numbers)[self.key]
        if order.shape[-1] != 2 or not torch.equal(order[..., 0], order[..., 1]):
            raise UnsupportedError(f"{self.names[0]} is quantized, but transformers moves its columns as it loads")
        whole: Any = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]
        taken = wrap(take_rows(canonical_parts(whole), order[..., 0].flatten()), -1, whole.dtype)
        return taken.view(*order.shape[:-1], -1)  # type: ignore[return-value]
