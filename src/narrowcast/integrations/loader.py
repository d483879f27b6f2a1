"""Our share of a `from_pretrained`: the weights that are packed or to be quantized, and all that goes with them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from narrowcast.checkpoints.contents import TRANSFORMS, Contents
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.integrations import placement
from narrowcast.integrations.config import LoadConfig
from narrowcast.integrations.transformers import fitting
from narrowcast.integrations.transformers.tensor_names import FromFiles
from narrowcast.models.experts import expert_weights
from narrowcast.models.packed import attach_kv_scale
from narrowcast.models.smoothed import attach_smoothing
from narrowcast.models.weights import Rounding, owner_of
from narrowcast.ops.quantize import quantize
from narrowcast.printable import warn
from narrowcast.tensor import QTensor, stored_parts, wrap
from narrowcast.weights.finishing import finish
from narrowcast.weights.packing import attach_transforms, warn_of_plain_inputs
from narrowcast.weights.planning import format_to_apply, planned_formats, planned_roundings
from narrowcast.weights.progress import progress_bar
from narrowcast.weights.recipes import RECIPE_MODES, RecipeChooser
from narrowcast.weights.sources import Source, unused_names, with_siblings, with_ties
from narrowcast.weights.stream import Place, Weight, install, stream


class Loader:
    """Planned and checked on the meta model. The library loads the tensors in `left`, before or after `load`.

    `written_for` is the checkpoint's own model, if the caller wants another head on it.
    """

    def __init__(
        self, names: FromFiles, contents: Contents, config: LoadConfig, written_for: nn.Module | None = None
    ) -> None:
        self._model, self._state, self._names, self._contents = names.model, names.state, names, contents
        self._config, self._chooser = config, RecipeChooser(config.activations, may_be_format=True)
        self.dtypes: dict[str, torch.dtype] = {}  # where the library would not keep a parameter's own
        self._device_map: placement.Places = {"": config.device or "cpu"}
        self._offloaded_buffers: dict[str, Tensor] = {}

        fitted = fitting.fit(names if written_for is None else FromFiles(written_for), contents)
        given = fitted if written_for is None else names.sources(contents)
        fitting.carry(self._model, contents, unused_names(contents, *fitted.values(), *given.values()))
        roots, roundings = names.roots, self._planned()
        wanted = {roots[key] for key, source in given.items() if not self._is_for_the_library(source)}
        wanted |= {roots[key] for key in roundings if key in roots}
        ours = with_siblings(given, (key for key in given if roots[key] in wanted))
        self.sources = with_ties(ours, roots)
        self._roundings = {key: rounding for key, rounding in roundings.items() if key in self.sources}
        for key, source in self.sources.items():
            self._check(key, source)
        packed = contents.packed
        self.left = {name for name in unused_names(contents, *ours.values()) if not name.endswith(TRANSFORMS)}
        self.left -= packed.keys()
        if unused := packed.keys() & unused_names(contents, *given.values()):
            warn(f"{type(self._model).__name__} does not use {min(unused)} and its like")

    def _is_for_the_library(self, source: Source) -> bool:
        is_stacked_by_us = source.are_experts and self._names.rename(source.names[0])[0] != source.key
        is_in_a_file = not self._contents.file_of or source.names[0] in self._contents.file_of
        return is_in_a_file and not (source.format or is_stacked_by_us or source.transforms())

    def _planned(self) -> dict[str, Rounding]:
        model, config, packed = self._model, self._config, self._contents.packed
        if packed and config.activations not in RECIPE_MODES:
            raise ArgumentError("for a quantized checkpoint, activations must be None, 'checkpoint' or 'auto'")
        format = format_to_apply({weight.format for weight in packed.values()}, config.format, "the checkpoint")
        formats = planned_formats(model, format, config.skip, config.formats, self._names.ties)
        if config.activations not in RECIPE_MODES:
            warn_of_plain_inputs({name: model.get_submodule(name) for name in formats})
        return planned_roundings(model, formats, config.scale_rule)

    def _check(self, key: str, source: Source) -> None:
        module, name = owner_of(self._model, key)
        if source.format is not None:
            format_to_apply({source.format}, self.format_of(key), key)
            if source.dim is None:
                raise UnsupportedError(
                    f"{source.names[0]} is quantized, but belongs to a {type(module).__name__}, not a linear layer"
                )
            for partner in (f"{key.removesuffix(name)}{each}" for each in expert_weights(module)):
                if not self.format_of(partner):
                    raise UnsupportedError(f"{key} is quantized and {partner} is not, but experts need both or neither")
        source.check_shape(self._state[key].shape, "the model's has")

    def format_of(self, key: str) -> str | None:
        if key in self._roundings:
            return self._roundings[key].format
        return self.sources[key].format if key in self.sources else None

    def empty(self, key: str) -> QTensor:
        """On the meta device, as that weight will be packed."""
        values = torch.empty_like(self._state[key], dtype=self.dtypes.get(key), device="meta")
        return quantize(values, str(self.format_of(key)), self.sources[key].dim or -1)

    def place(self, device_map: placement.Places) -> None:
        if self._config.fuse and placement.is_spread(device_map):
            raise ArgumentError("fuse needs the whole model on one device, so give device in place of device_map")
        for key in self._state:
            placement.device_of(key, device_map)
        self._device_map = device_map

    def load(self, is_quiet: bool = False) -> None:
        """A weight that is for the disk gets a placeholder with no memory, since the folder is not known yet."""
        model, on_disk = self._model, self._keys_on_disk()
        if sharded := [name for name, weight in model.named_parameters() if hasattr(weight, "placements")]:
            raise UnsupportedError(f"{sharded[0]} is sharded; load the model whole, and then shard it")
        for key in filter(self.format_of, on_disk):
            recipe = self.sources[key].recipe() if self._chooser.wants_recipes else None
            like = self.empty(key)
            parts = stored_parts(like).map(lambda part: torch.ones((), dtype=part.dtype).expand(part.shape))
            self._install(Weight([key], wrap(parts, like.block_dim, like.dtype), recipe, self._roundings.get(key)))
        keys = [key for key in self.sources if key not in on_disk]
        total, done = sum(1 for key in keys if self.format_of(key)), 0
        label = "Quantizing" if self._roundings else "Loading packed weights"
        with progress_bar(label, self._config.progress, is_quiet) as report:
            for weight in self._stream(keys):
                self._install(weight)
                if isinstance(weight.tensor, QTensor):
                    report(done := done + len(weight.keys), total)
        for key, source in self.sources.items():
            attach_transforms(owner_of(model, key)[0], source.transforms())
        for name, scale in self._contents.kv_scales.items():
            attention, _, part = name.rpartition(".")
            neighbour, _ = self._names.rename(f"{attention}.o_proj.weight")
            attach_kv_scale(model, f"{neighbour.removesuffix('.o_proj.weight')}.{part}", scale)
        for path in {key.rpartition(".")[0] for key in on_disk}:
            buffers = model.get_submodule(path).named_buffers(path, recurse=False)
            self._offloaded_buffers |= {name: buffer for name, buffer in buffers if not buffer.is_meta}

    def finish(self, device: torch.device | None = None) -> None:
        """After the library has loaded its share and hooked what is offloaded."""
        if on_disk := self._keys_on_disk():
            offload = placement.Offload(self._model)
            offload.tensors.update(self._offloaded_buffers)
            for keys, tensor, _, rounding in self._stream(on_disk):
                is_mapped = rounding is None and self.sources[keys[0]].is_one_tensor and tensor.ndim != 3
                for key in keys:
                    offload.add(key, tensor, is_mapped)
        attach_smoothing(self._model, self._contents.metadata)
        finish(self._model, self._config.compute, device or self._config.device, self._config.fuse)

    def _keys_on_disk(self) -> dict[str, None]:
        return dict.fromkeys(key for key in self.sources if placement.is_on_disk(key, self._device_map))

    def _stream(self, keys: Iterable[str]) -> Iterator[Weight]:
        sources = {key: self.sources[key] for key in keys}
        return stream(sources, self._roundings, self._place_of, self._chooser.wants_recipes)

    def _place_of(self, key: str) -> Place:
        own, device_map = self._state[key], self._device_map
        dtype = self.dtypes.get(key, own.dtype) if own.is_floating_point() else own.dtype
        return Place(placement.device_of(key, device_map), dtype, placement.running_device(key, device_map))

    def _install(self, weight: Weight) -> None:
        install(self._model, weight, self._chooser, self._place_of(weight.keys[0]).running_device)
        for key in weight.keys:  # or transformers would fill it with random values
            getattr(*owner_of(self._model, key))._is_hf_initialized = True
