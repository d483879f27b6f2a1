"""Write the stream of a dense checkpoint's weights under a file's names, and measure what rounding lost."""

import math
from collections.abc import Callable, Iterable, Iterator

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
from narrowcast.integrations.config import QuantizationConfig
from narrowcast.integrations.transformers import saving
from narrowcast.integrations.transformers.tensor_names import FromFiles, ToFiles
from narrowcast.models.weights import Rounding
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, canonical_parts, stored_parts, wrap
from narrowcast.weights.parameters import owner_of, tie_roots
from narrowcast.weights.planning import planned_formats, planned_roundings
from narrowcast.weights.sources import Source, with_ties
from narrowcast.weights.stream import Place, stream


class QuantizedFiles:
    """`sources` are what the model of `names`, which is on the meta device, takes from `contents`."""

    def __init__(
        self,
        names: FromFiles,
        sources: dict[str, Source],
        contents: Contents,
        config: QuantizationConfig,
        encoder: Encoder,
        device: torch.device,
    ) -> None:
        self.errors: dict[str, float] = {}  # relative L2 by layer, filled on the way
        self._model, self._from, self._contents, self._config = names.model, names, contents, config
        self._device, self._given = device, sources
        self._roundings = self._storable(self._planned(), encoder)
        taken = {name for key in self._roundings if key in sources for name in sources[key].names}
        self._sources = {key: source for key, source in sources.items() if source.names[0] in taken}
        self._taken = taken  # with the other parameters that are cut from them
        states = {key: (self._roundings.get(key), self._recipe(key)) for pair in names.ties.items() for key in pair}
        if any(states[key] != states[root] for key, root in names.ties.items()):  # then every tied tensor is written
            saving.change_config(contents.config, saving.untying(self._model))
            tied = with_ties(sources, tie_roots(names.state, names.ties))
            self._sources |= {key: tied[key] for key in states if key in tied and key not in sources}
        self._sources = {key: self._sources[key] for key in names.state if key in self._sources}
        self._roundings = {key: each for key, each in self._roundings.items() if key in self._sources}
        for key in self._roundings:
            for name in self._sources[key].names:
                if (dtype := contents.tensors[name].dtype) not in PLAIN_FORMATS:
                    raise CheckpointError(f"{key} is {dtype}; only bfloat16, float16 and float32 are quantized")
        self._to = ToFiles(self._model, self._roundings)
        self.facts = self._to.facts(sources)

    def _planned(self) -> dict[str, Rounding]:
        """A tied weight is quantized only if it is named, since untying it makes the files larger."""
        model, config, ties = self._model, self._config, self._from.ties
        planned = planned_formats(model, config.format, config.skip, config.formats, ties)
        named, tied = planned_formats(model, None, (), config.formats, ties), {*ties, *ties.values()}
        return {
            key: rounding
            for key, rounding in planned_roundings(model, planned, config.scale_rule).items()
            if (key.rpartition(".")[0] in named if key in tied else key in self._given)
        }

    def _storable(self, roundings: dict[str, Rounding], encoder: Encoder) -> dict[str, Rounding]:
        """A module's weights are quantized together or not at all."""
        to_files, obstacles = ToFiles(self._model, ()), {}
        for key, name in to_files.names(roundings).items():
            format, shape = roundings[key].format, tuple(self._from.state[key].movedim(roundings[key].dim, -1).shape)
            encoder.check_format(format, key)
            obstacle = encoder.obstacle(format, shape[1:] if self._cuts(to_files, key, name, shape) else shape)
            if len(shape) == 2 and not fills_blocks(format, shape[-1]):
                obstacle = f"has {shape[-1]} inputs, which is no multiple of {FORMATS[format].block_cols}"
            if obstacle:
                is_expected = len(shape) == 2 and 2 not in encoder.writer.ranks  # gpt-oss's is for experts alone
                obstacles[key.rpartition(".")[0]] = "" if is_expected else f"{key} {obstacle}"
        if told := list(filter(None, obstacles.values())):
            warn(f"{len(told)} layers stay unquantized; for one, {told[0]}")
        if not (kept := {key: each for key, each in roundings.items() if key.rpartition(".")[0] not in obstacles}):
            raise ArgumentError(f"there is no linear layer to quantize to {self._config.format or 'those formats'}")
        return kept

    def _cuts(self, to_files: ToFiles, key: str, name: str, shape: tuple[int, ...]) -> list[stacks.Cut]:
        """Experts that came as a matrix each go back under the same names."""
        if key in self._given and self._given[key].are_experts:
            return list(stacks.cuts(self._given[key].by_expert.values(), shape[1]))
        return to_files.cuts(key, name, shape) if len(shape) == 3 else []

    def _recipe(self, key: str) -> Recipe | None:
        format, is_embedding = self._config.activations, isinstance(owner_of(self._model, key)[0], nn.Embedding)
        return Recipe(format, None) if format and key in self._roundings and not is_embedding else None

    def tensors(self, advance: Callable[[int], None]) -> Iterator[tuple[str, Tensor]]:
        """Everything to be written. `advance` gets the bytes of the source done since its last call."""
        tensors, unread = self._contents.tensors, set(self._taken)
        for name in [name for name in tensors if name not in unread]:
            yield name, tensors[name]
            advance(tensors[name].nbytes)
        names, roundings = self._to.names(self._sources, self._given), self._roundings
        for keys, tensor, _, _ in stream(self._sources, roundings, lambda _: Place(running_device=self._device)):
            for key in keys:
                if isinstance(tensor, QTensor):
                    yield from self._pieces(key, names[key], wrap(canonical_parts(tensor), -1, tensor.dtype)).items()
                else:
                    yield names[key], tensor
            done = unread.intersection(self._sources[keys[0]].names)
            advance(sum(tensors[name].nbytes for name in done))
            unread -= done

    def _pieces(self, key: str, name: str, weight: QTensor) -> dict[str, QTensor]:
        """`weight` is [N, K] or [E, N, K]."""
        cuts = self._cuts(self._to, key, name, tuple(weight.shape))
        pieces = stacks.cut(weight, cuts, weight.format) if cuts else {name: weight}
        values, dim = self._sources[key].dense(), self._roundings[key].dim
        matrices = (each.movedim(dim, -1) for each in ([values] if isinstance(values, Tensor) else values))
        if not cuts:
            self.errors[layer_of(name)] = _error(
                key, zip([weight] if weight.ndim == 2 else weight, matrices, strict=True)
            )
        for expert, matrix in enumerate(matrices):
            for own_name, _, rows in (cut for cut in cuts if cut[1] == expert):
                self.errors[layer_of(own_name)] = _error(key, [(pieces[own_name], matrix[rows])])
        if recipe := self._recipe(key):
            self._contents.recipes.update(dict.fromkeys(pieces, recipe))
        return pieces


def _error(key: str, pairs: Iterable[tuple[QTensor, Tensor]]) -> float:
    lost = total = 0.0
    for packed, matrix in pairs:
        for window in windows(matrix.shape, packed.device, FORMATS[packed.format].block_rows):
            values = matrix[window].to(packed.device).float()
            if not values.isfinite().all():
                raise CheckpointError(f"{key} holds a NaN or an infinity")
            lost += (codec.dequantize_window(stored_parts(packed), window) - values).norm().item() ** 2
            total += values.norm().item() ** 2
    return math.sqrt(lost / total) if total else 0.0
