"""Quantize a checkpoint's weights one at a time, to the bytes that `quantize_model` would give its model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import stacks
from narrowcast.checkpoints.contents import Contents, Recipe
from narrowcast.checkpoints.reading import layer_of
from narrowcast.checkpoints.writing import Encoder, fills_blocks
from narrowcast.errors import ArgumentError, CheckpointError
from narrowcast.formats import codec
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS
from narrowcast.formats.windows import windows
from narrowcast.integrations.transformers import saving
from narrowcast.integrations.transformers.tensor_names import FromFiles, ToFiles
from narrowcast.models.weights import Rounding, quantized_weights
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, stored_parts
from narrowcast.weights.parameters import owner_of
from narrowcast.weights.planning import DEFAULT_SKIP, Formats, planned_formats, planned_roundings


@dataclass(frozen=True)
class Request:
    """The arguments of `quantize_model`."""

    format: str | None
    formats: Formats = field(default_factory=dict)
    skip: Sequence[str] = ()
    activations: str | None = None
    scale_rule: str | None = None


class Quantizer:
    """`model` is on the meta device, and `contents` fits it. A key is the model's name for a tensor."""

    def __init__(
        self, model: nn.Module, contents: Contents, request: Request, encoder: Encoder, device: torch.device
    ) -> None:
        self.errors: dict[str, float] = {}  # relative L2 by layer, filled on the way
        self._model, self._contents, self._request, self._device = model, contents, request, device
        self._from = FromFiles(model)
        self._groups = self._from.groups(contents.tensors)
        self._group_of = self._from.origins(self._groups, contents.tensors)
        self._experts = self._find_experts()
        self._ties: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", {}))
        self._roundings = self._storable(self._planned(), encoder)
        self._twins = self._untie()
        self._to = ToFiles(model, self._roundings)
        self._kept_names = self._from.kept_names(contents.tensors)
        self.facts = self._to.facts(kept_names=self._kept_names)

    def _find_experts(self) -> dict[str, list[list[str]]]:
        """For each stack that the files hold one matrix each: the names of each expert's."""
        groups = {key: self._groups[key] for key in self._group_of.values()}
        found = {key: list(group.by_expert().values()) for key, group in groups.items() if group.merges_experts}
        for stack in stacks.separate_experts(self._contents.tensors):
            if (key := self._from.rename(stack)[0]) in self._from.state and key not in self._group_of:
                found[key] = [stacks.matrices_of(stack, expert) for expert in range(len(self._from.state[key]))]
        return found

    def _planned(self) -> dict[str, Rounding]:
        """A tied weight is quantized only if it is named, since untying it makes the files larger."""
        model, request = self._model, self._request
        planned = planned_formats(model, request.format, [*DEFAULT_SKIP, *request.skip], request.formats)
        named, tied = planned_formats(model, None, (), request.formats), {*self._ties, *self._ties.values()}
        return {
            key: rounding
            for key, rounding in planned_roundings(model, planned, request.scale_rule).items()
            if (key.rpartition(".")[0] in named if key in tied else key in self._group_of or key in self._experts)
        }

    def _storable(self, roundings: dict[str, Rounding], encoder: Encoder) -> dict[str, Rounding]:
        """A module's weights are quantized together or not at all."""
        to_files, obstacles = ToFiles(self._model, ()), {}
        for key, name in to_files.names(roundings).items():
            format, shape = roundings[key].format, self._shape(key, roundings[key].dim)
            encoder.check_format(format, key)
            if len(shape) == 3 and (key in self._experts or to_files.cuts(key, name, shape)):
                obstacle = encoder.obstacle(format, shape[1:])
            else:
                obstacle = encoder.obstacle(format, shape)
            if len(shape) == 2 and not fills_blocks(format, shape[-1]):
                obstacle = f"has {shape[-1]} inputs, which is no multiple of {FORMATS[format].block_cols}"
            if obstacle:
                is_expected = len(shape) == 2 and 2 not in encoder.writer.ranks  # gpt-oss's is for experts alone
                obstacles[key.rpartition(".")[0]] = "" if is_expected else f"{key} {obstacle}"
        if told := list(filter(None, obstacles.values())):
            warn(f"{len(told)} layers stay unquantized; for one, {told[0]}")
        if not (kept := {key: each for key, each in roundings.items() if key.rpartition(".")[0] not in obstacles}):
            raise ArgumentError(f"there is no linear layer to quantize to {self._request.format or 'those formats'}")
        return kept

    def _shape(self, key: str, dim: int) -> tuple[int, ...]:
        return tuple(self._from.state[key].movedim(dim, -1).shape)

    def _untie(self) -> dict[str, str]:
        """If a tied pair is to differ, every tied tensor is written. Gives the absent ones, each with its twin."""
        held = {self._ties.get(key, key): key for key in self._group_of}
        absent = {key for pair in self._ties.items() for key in pair} - self._group_of.keys()
        twins = {key: held[self._ties.get(key, key)] for key in sorted(absent) if self._ties.get(key, key) in held}
        states = {key: (self._roundings.get(key), self._recipe(key)) for pair in self._ties.items() for key in pair}
        if any(states[key] != states[source] for key, source in self._ties.items()):
            saving.change_config(self._contents.config, saving.untying(self._model))
            return twins
        self._roundings = {key: each for key, each in self._roundings.items() if key not in absent}
        return {}

    def _recipe(self, key: str) -> Recipe | None:
        format, is_embedding = self._request.activations, isinstance(owner_of(self._model, key)[0], nn.Embedding)
        return Recipe(format, None) if format and key in self._roundings and not is_embedding else None

    def tensors(self, advance: Callable[[int], None]) -> Iterator[tuple[str, Tensor]]:
        """Everything to be written. `advance` gets the bytes of the source done since its last call."""
        tensors, roundings = self._contents.tensors, self._roundings
        sources = {key: self._sources(key) for key in roundings if key not in self._twins}
        used = {name for names in sources.values() for name in names}
        for name in [name for name in tensors if name not in used]:
            yield name, tensors[name]
            advance(tensors[name].nbytes)
        split = {self._group_of.get(key) for key in sources}
        leftovers = [key for key, group in self._group_of.items() if group in split]
        names = self._to.names([*roundings, *leftovers, *self._twins]) | self._kept_names
        for key in [*leftovers, *self._twins]:
            if key not in roundings:
                yield names[key], self._parameter(key)
        by_rows = {key: rounding._replace(dim=-1) for key, rounding in roundings.items()}
        for key, weight in quantized_weights(by_rows, self._read):
            yield from self._pieces(key, names[key], weight)
            advance(sum(tensors[name].nbytes for name in used.intersection(sources.get(key, ()))))
            used.difference_update(sources.get(key, ()))

    def _sources(self, key: str) -> list[str]:
        if key in self._experts:
            return [name for names in self._experts[key] for name in names]
        return list(self._groups[self._group_of[key]].patterns)

    def _pieces(self, key: str, name: str, weight: QTensor) -> Iterator[tuple[str, QTensor]]:
        if key in self._experts:
            cuts = list(stacks.cuts(self._experts[key], weight.shape[1]))
        else:
            cuts = self._to.cuts(key, name, tuple(weight.shape))
        source: Any = self._matrices(key)
        pieces = stacks.cut(weight, cuts, weight.format) if cuts else {name: weight}
        if not cuts:
            pairs = (
                [(weight, source[0])] if weight.ndim == 2 else ((weight[at], source[at]) for at in range(len(weight)))
            )
            self.errors[layer_of(name)] = _error(pairs)
        for own_name, expert, rows in cuts:
            self.errors[layer_of(own_name)] = _error([(pieces[own_name], source[expert][rows])])
        if recipe := self._recipe(key):
            self._contents.recipes.update(dict.fromkeys(pieces, recipe))
        yield from pieces.items()

    def _parameter(self, key: str) -> Tensor:
        key = self._twins.get(key, key)
        group = self._group_of[key]
        return self._from.converted(group, self._groups[group], self._contents.tensors)[key]

    def _matrices(self, key: str) -> Any:
        """Indexed, it gives each [N, K] matrix of a weight."""
        if key in self._experts:
            return _Joined(self._contents.tensors, self._experts[key])
        weight = self._parameter(key).movedim(self._roundings[key].dim, -1)
        return weight if weight.ndim == 3 else [weight]

    def _read(self, key: str) -> Tensor | Iterable[Tensor]:
        matrices = (self._checked(key, matrix) for matrix in self._matrices(key))
        return next(matrices) if self._from.state[key].ndim == 2 else matrices

    def _checked(self, key: str, matrix: Tensor) -> Tensor:
        if matrix.dtype not in PLAIN_FORMATS:
            raise CheckpointError(f"{key} is {matrix.dtype}; only bfloat16, float16 and float32 are quantized")
        matrix = matrix.to(self._device)
        if matrix.numel() and not torch.stack(torch.aminmax(matrix)).isfinite().all():
            raise CheckpointError(f"{key} holds a NaN or an infinity")
        return matrix


@dataclass
class _Joined:
    tensors: dict[str, Tensor]
    names: list[list[str]]

    def __getitem__(self, expert: int) -> Tensor:
        return torch.cat([self.tensors[name] for name in self.names[expert]])


def _error(pairs: Iterable[tuple[Any, Tensor]]) -> float:
    lost = total = 0.0
    for packed, matrix in pairs:
        for window in windows(matrix.shape, packed.device, FORMATS[packed.format].block_rows):
            values = matrix[window].to(packed.device).float()
            lost += (codec.dequantize_window(stored_parts(packed), window) - values).norm().item() ** 2
            total += values.norm().item() ** 2
    return math.sqrt(lost / total) if total else 0.0
