"""Fill the parameters that transformers or diffusers cannot: packed weights, and those to be quantized."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import INPUT_FACTORS
from narrowcast.errors import ArgumentError, CheckpointError, UnsupportedError
from narrowcast.formats.catalog import FORMATS
from narrowcast.integrations import placement
from narrowcast.integrations.checkpoint import Checkpoint, Source
from narrowcast.integrations.config import RECIPE_MODES, QuantizationConfig
from narrowcast.models.experts import expert_weights
from narrowcast.models.fusing import fuse_layers
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import attach_kv_scale, set_origin
from narrowcast.models.weights import Rounding, quantized_weights, weight_dims
from narrowcast.ops.quantize import quantize
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, stored_parts, wrap
from narrowcast.weights.finishing import finish
from narrowcast.weights.load_into import attach_input_factors
from narrowcast.weights.packing import pack_weight, warn_of_plain_inputs
from narrowcast.weights.parameters import owner_of
from narrowcast.weights.planning import format_to_apply, planned_formats, planned_roundings
from narrowcast.weights.progress import Progress, progress_bar
from narrowcast.weights.recipes import RecipeChooser

_CPU = torch.device("cpu")


class Delivery:
    """Planned and checked on the meta model. The library loads the rest between `deliver` and `complete`.

    `ties` gives, for each tied parameter, the one that it is tied to.
    """

    def __init__(self, checkpoint: Checkpoint, config: QuantizationConfig, ties: dict[str, str]) -> None:
        self.model, self._checkpoint, self._config = checkpoint.names.model, checkpoint, config
        self._state = checkpoint.names.state
        self._chooser = RecipeChooser(config.activations if config.activations in RECIPE_MODES else "auto")
        self._activations = None if config.activations in RECIPE_MODES else config.activations
        self.dtypes: dict[str, torch.dtype] = {}  # where the library would not keep a parameter's own
        self._places: placement.Places = {"": _CPU}
        self._offloaded: dict[str, Tensor] = {}

        sources = checkpoint.sources()
        families = [[root, *(key for key in ties if ties[key] == root)] for root in dict.fromkeys(ties.values())]
        for family in families:
            if given := [sources[key] for key in family if key in sources]:
                sources |= {key: given[0] for key in family if key not in sources}
        self._roundings = self._planned(sources, ties)
        ours = {key for key, source in sources.items() if source.format} | self._roundings.keys()
        ours |= {key for key in sources if checkpoint.file_of and sources[key].names[0] not in checkpoint.file_of}
        repeats: list[str] = []
        for family in [family for family in families if ours.intersection(family) and family[0] in sources]:
            ours.update(family)
            for at, key in enumerate(family):  # a file may hold a tied tensor under each of its names
                first = next(
                    (sources[each] for each in family[:at] if sources[each].equals(sources[key])), sources[key]
                )
                repeats += sources[key].names
                sources[key] = first
        groups = {sources[key].group_key for key in ours or list(sources)[:1]}
        self.sources = {key: sources[key] for key in self._state if key in sources and sources[key].group_key in groups}
        for key, source in self.sources.items():
            if source.format:
                self._check_can_be_packed(key, source)
        taken = {name for source in self.sources.values() for name in source.names}.union(repeats)
        plain = checkpoint.contents.tensors.keys() - checkpoint.contents.packed.keys()
        self.left = {name for name in plain - taken if not name.endswith(INPUT_FACTORS)}  # for the library to load
        if unused := checkpoint.contents.packed.keys() - taken:
            warn(f"{type(self.model).__name__} does not use {min(unused)} and its like")

    def _planned(self, sources: dict[str, Source], ties: dict[str, str]) -> dict[str, Rounding]:
        config, packed = self._config, self._checkpoint.contents.packed
        if packed and self._activations is not None:
            raise ArgumentError("for a quantized checkpoint, activations must be None, 'checkpoint' or 'auto'")
        format = format_to_apply({weight.format for weight in packed.values()}, config.format, "the checkpoint")
        formats = planned_formats(self.model, format, config.skip, config.formats, ties)
        roundings = planned_roundings(self.model, formats, config.scale_rule)
        for key in roundings.keys() & sources.keys():
            if (present := sources[key].format) is not None:
                format_to_apply({present}, roundings[key].format, key)
        return {key: each for key, each in roundings.items() if key in sources and sources[key].format is None}

    def _check_can_be_packed(self, key: str, source: Source) -> None:
        module, name = owner_of(self.model, key)
        if name not in weight_dims(module):
            raise UnsupportedError(
                f"{source.names[0]} is quantized, but belongs to a {type(module).__name__}, not a linear layer"
            )
        for partner in (f"{key.removesuffix(name)}{each}" for each in expert_weights(module)):
            if not self.format_of(partner):
                raise UnsupportedError(f"{key} is quantized and {partner} is not, but experts need both or neither")

    def format_of(self, key: str) -> str | None:
        if key in self._roundings:
            return self._roundings[key].format
        return self.sources[key].format if key in self.sources else None

    def bytes_a_value(self, key: str) -> float | None:
        """None for a parameter that stays dense."""
        if (name := self.format_of(key)) is None:
            return None
        format, shape = FORMATS[name], tuple(self._state[key].shape)
        scales = torch.Size(format.scales_shape(shape)).numel() * format.stored_scale_dtype.itemsize
        return (torch.Size(format.codes_shape(shape)).numel() + scales) / max(1, self._state[key].numel())

    def place(self, places: placement.Places) -> None:
        if self._config.fuse and placement.is_spread(places):
            raise ArgumentError("fuse needs the whole model on one device, so give device in place of device_map")
        for key in self._state:
            placement.device_of(key, places)
        self._places = places

    def deliver(self, progress: Progress | None = None) -> None:
        """A weight that is for the disk gets a stand-in with no memory, since the folder is not known yet."""
        if sharded := [name for name, weight in self.model.named_parameters() if hasattr(weight, "placements")]:
            raise UnsupportedError(f"{sharded[0]} is sharded; load the model whole, and then shard it")
        on_disk = [key for key in self.sources if placement.is_on_disk(key, self._places)]
        for key in filter(self.format_of, on_disk):
            self._install(key, self._stand_in(key))
        keys = [key for key in self.sources if not placement.is_on_disk(key, self._places)]
        total, done = sum(1 for key in keys if self.format_of(key)), 0
        with progress_bar("Quantizing" if self._roundings else "Loading packed weights", progress) as report:
            for key, tensor in self._values(keys):
                self._install(key, tensor)
                if isinstance(tensor, QTensor):
                    report(done := done + 1, total)
        self._attach_extras()
        paths = {key.rpartition(".")[0] for key in on_disk}
        buffers = (self.model.get_submodule(path).named_buffers(path, recurse=False) for path in paths)
        self._offloaded = {name: buffer for own in buffers for name, buffer in own if not buffer.is_meta}

    def complete(self, device: torch.device | None = None) -> None:
        """After the library has loaded its share and hooked what is offloaded."""
        if on_disk := [key for key in self.sources if placement.is_on_disk(key, self._places)]:
            offload = placement.Offload(self.model)
            offload.tensors.update(self._offloaded)
            for key, tensor in self._values(on_disk):
                is_made = key in self._roundings or self.sources[key].group.converter is not None or tensor.ndim == 3
                offload.add(key, tensor, is_mapped=not is_made)
        finish(self.model)
        if device is not None:
            self.model.to(device)
        if self._config.fuse:
            fuse_layers(self.model)

    def _values(self, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Parameters with one source, format and device come as one, for tied layers to share."""
        alike: dict[tuple[Any, ...], list[str]] = {}
        for key in keys:
            traits = (self.sources[key], self._roundings.get(key), placement.device_of(key, self._places))
            alike.setdefault(traits, []).append(key)
        sharers = {own[0]: own for own in alike.values()}
        quantized = quantized_weights(
            {key: self._roundings[key] for key in sharers if key in self._roundings},
            lambda key: self.sources[key].dense(placement.running_device(key, self._places), self._dtype_of(key)),
        )
        for key, own in sharers.items():
            source, device, dtype = self.sources[key], placement.device_of(key, self._places), self._dtype_of(key)
            tensor: Tensor
            if self.format_of(key):
                weight = next(quantized)[1] if key in self._roundings else source.packed()
                weight = weight if weight.device == device else weight.to(device)  # type: ignore[assignment]
                tensor = nn.Parameter(wrap(stored_parts(weight), weight.block_dim, dtype), requires_grad=False)
            else:
                values = source.dense(device, dtype)
                tensor = values if isinstance(values, Tensor) else torch.stack(list(values))
                if isinstance(self._state[key], nn.Parameter):
                    tensor = nn.Parameter(tensor, self._state[key].requires_grad)
            if tensor.shape != self._state[key].shape:
                shapes = f"{tuple(tensor.shape)}, but the model's has {tuple(self._state[key].shape)}"
                raise CheckpointError(f"{source.names[0]} has shape {shapes}")
            yield from ((each, tensor) for each in own)

    def _dtype_of(self, key: str) -> torch.dtype:
        own = self._state[key]
        return self.dtypes.get(key, own.dtype) if own.is_floating_point() else own.dtype

    def _stand_in(self, key: str) -> QTensor:
        module, name = owner_of(self.model, key)
        empty = torch.empty_like(self._state[key], dtype=self._dtype_of(key), device="meta")
        like = quantize(empty, str(self.format_of(key)), weight_dims(module)[name])
        parts = stored_parts(like).map(lambda part: torch.ones((), dtype=part.dtype).expand(part.shape))
        return wrap(parts, like.block_dim, like.dtype)

    def _install(self, key: str, tensor: Tensor) -> None:
        module, name = owner_of(self.model, key)
        if not isinstance(tensor, QTensor):
            setattr(module, name, tensor)
        else:
            recipe = self.sources[key].recipe() if self._chooser.wants_recipes else None
            op, format = "linear" if input_dim(module) else "grouped_linear", str(self.format_of(key))
            running = self._chooser.running(recipe, op, format, placement.running_device(key, self._places))
            running = (self._activations, None) if self._activations else running
            if running[0] is not None:
                warn_of_plain_inputs({key.rpartition(".")[0]: module})
            pack_weight(module, name, tensor, *running)
            set_origin(module, name, format, recipe, self._roundings[key].rule if key in self._roundings else None)
        getattr(module, name)._is_hf_initialized = True  # or transformers would fill it with random values

    def _attach_extras(self) -> None:
        contents = self._checkpoint.contents
        for key, source in self.sources.items():
            factors = [contents.tensors.get(name.removesuffix(".weight") + INPUT_FACTORS) for name in source.names]
            if all(each is None for each in factors):
                continue
            module = owner_of(self.model, key)[0]
            if not input_dim(module) or not all(each is not None and each.equal(factors[0]) for each in factors):  # type: ignore[arg-type]
                raise UnsupportedError(f"{source.names[0]} has input factors, which only a linear layer can apply")
            attach_input_factors(module, factors[0])  # type: ignore[arg-type]
        for name, scale in contents.kv_scales.items():
            attention, _, part = name.rpartition(".")
            neighbour, _ = self._checkpoint.names.rename(f"{attention}.o_proj.weight")
            attach_kv_scale(self.model, f"{neighbour.removesuffix('.o_proj.weight')}.{part}", scale)
