"""Write the stream of a dense checkpoint's weights under a file's names, and measure what rounding lost."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from narrowcast.checkpoints import dialects, stacks
from narrowcast.checkpoints.contents import Recipe
from narrowcast.checkpoints.reading import layer_of
from narrowcast.checkpoints.writing import Encoder, ModelFacts, fills_blocks
from narrowcast.errors import ArgumentError, CheckpointError
from narrowcast.formats import codec
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS
from narrowcast.formats.windows import windows
from narrowcast.integrations.config import QuantizationConfig
from narrowcast.integrations.transformers import ties
from narrowcast.integrations.transformers.source_files import fitting_model
from narrowcast.integrations.transformers.tensor_names import ToFiles, in_layer_order, is_transformers
from narrowcast.models.weights import Rounding, owner_of
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, move_last, stored_parts
from narrowcast.weights.planning import format_to_apply, planned_formats, planned_roundings
from narrowcast.weights.sources import Source, with_siblings, with_ties
from narrowcast.weights.stream import Place, stream


class FileTensors:
    """A checkpoint's tensors, as `ModelTensors` has a model's. Those of a dense one are rounded as `config` says.

    All that can be checked without reading a weight's values is checked here. `advance` gets the bytes of the
    source done since its last call.
    """

    def __init__(
        self,
        path: Path,
        config: QuantizationConfig,
        encoder: Encoder,
        device: torch.device,
        advance: Callable[[int], None],
    ) -> None:
        self.contents = contents = dialects.read(path)
        contents.config = contents.config if path.is_dir() else {}  # that belongs to its folder's own weights
        self.errors: dict[str, float] = {}  # relative L2 by layer, filled on the way
        self._config, self._device, self._advance, self.facts = config, device, advance, ModelFacts()
        self._sources: dict[str, Source] = {}  # of the weights that are rounded, and of what goes with them
        self._roundings: dict[str, Rounding] = {}
        self._check(path, encoder)
        if fitted := fitting_model(path, contents):
            self._from, self._given = fitted
            if not contents.packed:
                self._choose(storable(self._from.model, self._planned(), encoder, self._given))
            self._to = ToFiles(self._from.model, self._roundings)
            self.facts = self._to.facts(self._given)

    def _check(self, path: Path, encoder: Encoder) -> None:
        config, packed = self._config, self.contents.packed
        format_to_apply({weight.format for weight in packed.values()}, config.format, path)
        if not packed and not (config.format or config.formats):
            raise ArgumentError(f"{path} is not quantized; name a --format, such as nvfp4")
        if (only := encoder.writer.model_type) not in (None, found := self.contents.config.get("model_type")):
            raise ArgumentError(f"the {encoder.dialect.name} dialect is for {only} models, not {found}")
        for name, weight in packed.items():
            encoder.check_format(weight.format, name)

    def _choose(self, roundings: dict[str, Rounding]) -> None:
        if not roundings:
            raise ArgumentError(f"there is no linear layer to quantize to {self._config.format or 'those formats'}")
        names, self._roundings = self._from, roundings
        chosen = with_siblings(self._given, roundings)
        states = {key: (roundings.get(key), self._recipe(key)) for pair in names.ties.items() for key in pair}
        if is_transformers(names.model) and any(states[key] != states[root] for key, root in names.ties.items()):
            ties.untie(names.model, self.contents.config)  # so every tied tensor is written
            tied = with_ties(self._given, names.roots)
            chosen |= {key: tied[key] for key in states if key in tied and key not in self._given}
        self._sources = {key: chosen[key] for key in names.state if key in chosen}
        self._roundings = {key: each for key, each in roundings.items() if key in chosen}
        for key in self._roundings:
            for name in chosen[key].names:
                if (dtype := self.contents.tensors[name].dtype) not in PLAIN_FORMATS:
                    raise CheckpointError(f"{key} is {dtype}; only bfloat16, float16 and float32 are quantized")

    def _planned(self) -> dict[str, Rounding]:
        """A tied weight is quantized only if it is named, since untying it makes the files larger."""
        model, config, pairs = self._from.model, self._config, self._from.ties
        planned = planned_formats(model, config.format, config.skip, config.formats, pairs)
        named, tied = planned_formats(model, None, (), config.formats, pairs), {*pairs, *pairs.values()}
        return {
            key: rounding
            for key, rounding in planned_roundings(model, planned, config.scale_rule).items()
            if (key.rpartition(".")[0] in named if key in tied else key in self._given)
        }

    def _recipe(self, key: str) -> Recipe | None:
        format, is_embedding = self._config.activations, isinstance(owner_of(self._from.model, key)[0], nn.Embedding)
        return Recipe(format, None) if format and key in self._roundings and not is_embedding else None

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        tensors = self.contents.tensors
        unread = {name for key in self._sources if key in self._given for name in self._given[key].names}
        for name in sorted(tensors.keys() - unread, key=in_layer_order):
            yield name, tensors[name]
            self._advance(tensors[name].nbytes)
        names = self._to.names(self._sources, self._given) if self._sources else {}
        for keys, tensor, _, _ in stream(self._sources, self._roundings, lambda _: Place(running_device=self._device)):
            for key in keys:
                pieces = self._pieces(key, names[key], tensor) if isinstance(tensor, QTensor) else {names[key]: tensor}
                yield from pieces.items()
            self._advance(sum(tensors[name].nbytes for name in unread.intersection(self._sources[keys[0]].names)))
            unread.difference_update(self._sources[keys[0]].names)

    def _pieces(self, key: str, name: str, weight: QTensor) -> dict[str, QTensor]:
        cuts = self._to.cuts(key, name, stored_parts(weight).shape, self._given.get(key))
        pieces = stacks.as_stored(self.contents, name, weight, cuts, weight.format, self._recipe(key))
        values, dim = self._sources[key].dense(), self._roundings[key].dim
        matrices = (each.movedim(dim, -1) for each in ([values] if isinstance(values, Tensor) else values))
        if not cuts:
            packed = [pieces[name]] if weight.ndim == 2 else pieces[name]
            self.errors[layer_of(name)] = _error(key, zip(packed, matrices, strict=True))
        for expert, matrix in enumerate(matrices):
            for own_name, _, rows in (cut for cut in cuts if cut[1] == expert):
                self.errors[layer_of(own_name)] = _error(key, [(pieces[own_name], matrix[rows])])
        return pieces


def storable(
    model: nn.Module, roundings: dict[str, Rounding], encoder: Encoder, given: Mapping[str, Source] | None = None
) -> dict[str, Rounding]:
    """Those that the dialect and other runtimes can take. A module's weights are quantized together or not at all."""
    to_files, obstacles = ToFiles(model, ()), {}
    for key, name in to_files.names(roundings).items():
        format, shape = roundings[key].format, move_last(tuple(model.get_parameter(key).shape), roundings[key].dim)
        encoder.check_format(format, key)
        is_cut = to_files.cuts(key, name, shape, given.get(key) if given else None)
        obstacle = encoder.obstacle(format, shape[1:] if is_cut else shape)
        if len(shape) == 2 and not fills_blocks(format, shape[-1]):
            obstacle = f"has {shape[-1]} inputs, which is no multiple of {FORMATS[format].block_cols}"
        if obstacle:
            is_expected = len(shape) == 2 and 2 not in encoder.writer.ranks  # gpt-oss's is for experts alone
            obstacles[key.rpartition(".")[0]] = "" if is_expected else f"{key} {obstacle}"
    if told := list(filter(None, obstacles.values())):
        warn(f"{len(told)} layers stay unquantized; for one, {told[0]}")
    return {key: each for key, each in roundings.items() if key.rpartition(".")[0] not in obstacles}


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
