"""narrowcast.load"""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.checkpoints import dialects
from narrowcast.checkpoints.contents import Contents
from narrowcast.checkpoints.files import locate, read_json
from narrowcast.errors import ArgumentError, CheckpointError, UnsupportedError
from narrowcast.formats.catalog import FORMATS, PLAIN_FORMATS, get_format
from narrowcast.integrations.transformers import placement
from narrowcast.integrations.transformers.skeleton import Skeleton, Source
from narrowcast.models.experts import stack
from narrowcast.models.fusing import fuse_layers
from narrowcast.models.linear import input_dim
from narrowcast.models.packed import attach_kv_scale, set_origin
from narrowcast.models.weights import Rounding, quantized_weights, weight_dims
from narrowcast.targets import usable_device
from narrowcast.tensor import QTensor, check_plain_dtype, stored_parts, wrap
from narrowcast.transforms.finishing import finish
from narrowcast.transforms.packing import pack_weight
from narrowcast.transforms.parameters import as_parameter, owner_of
from narrowcast.transforms.quantize_model import DEFAULT_SKIP, chosen_layers, quantize_model, weight_names
from narrowcast.transforms.recipes import RecipeChooser, joined_recipe


def load(
    path_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    activations: str | None = "auto",
    *,
    format: str | None = None,
    fuse: bool = False,
    device_map: placement.DeviceMap | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Any:
    """Load a checkpoint as a transformers model whose quantized weights stay packed.

    `device` defaults to the current GPU, or else the CPU; `dtype` to the checkpoint's. `device_map` and
    `max_memory` are as in transformers. `activations` is None (weights only), "checkpoint" (as calibrated,
    on any chip) or "auto" (as calibrated where that is native, else weights only). With `format`, an
    unquantized checkpoint is quantized a layer at a time. `fuse` runs q, k and v as one matmul, and gate
    and up as another. `progress` gets the weights done and their total.
    """
    chooser = RecipeChooser(activations)
    dtype = _dtype_named(dtype)
    format = None if format is None else get_format(format).name
    if device is not None and device_map is not None:
        raise ArgumentError("give device or device_map, not both")
    if fuse and device_map is not None:
        raise ArgumentError("fuse needs the whole model on one device, so give device in place of device_map")
    if max_memory is not None and device_map is None:
        raise ArgumentError('max_memory needs a device_map, such as "auto"')
    places: dict[str, Any] = {"": usable_device(device)}
    folder = locate(path_or_hub_id)
    contents = dialects.read(folder)
    format = format_to_apply(contents, format, path_or_hub_id)

    skeleton = Skeleton(folder, contents.config)
    sources = skeleton.sources(contents.tensors)
    chosen = {} if format is None else chosen_layers(skeleton.model, DEFAULT_SKIP)
    ours = _sources_to_pack(skeleton, sources, contents, None if format is None else skeleton.own_weights(chosen))
    model = _build(folder, skeleton, contents, ours, dtype)
    model.name_or_path = model.config.name_or_path = str(path_or_hub_id)
    if device_map is not None:
        sizes = {key: sum(_packed_bytes(contents.tensors[n], format) for n in ours[key].names) for key in ours}
        places = placement.resolve_device_map(model, sizes, device_map, max_memory)
    made = {} if format is None else dict(_quantized(model, ours, contents.tensors, format, places))
    for done, (key, source) in enumerate(ours.items(), 1):
        _install(model, key, source, contents, made.pop(key, None), chooser, places)
        if progress is not None:
            progress(done, len(ours))
    if format is not None:
        _quantize_the_rest(map(model.get_submodule, chosen), format)
    for name, scale in contents.kv_scales.items():
        attention, _, part = name.rpartition(".")
        neighbour, _ = skeleton.rename(f"{attention}.o_proj.weight")
        attach_kv_scale(model, f"{neighbour.removesuffix('.o_proj.weight')}.{part}", scale)
    finish(model)
    if device_map is not None:
        return placement.dispatch(model, places)
    model.to(places[""])
    if fuse:
        fuse_layers(model)
    return model


def _dtype_named(dtype: Any) -> torch.dtype | None:
    """As in transformers, it may be a name, or "auto" for the checkpoint's."""
    if dtype in (None, "auto"):
        return None
    named: torch.dtype = vars(torch).get(dtype, dtype)
    check_plain_dtype("dtype", named)
    return named


def format_to_apply(contents: Contents, format: str | None, source: object) -> str | None:
    """`format`, unless the checkpoint is in it already."""
    present = {weight.format for weight in contents.packed.values()}
    if format is not None and (other := present - {format}):
        raise ArgumentError(f"{source} is already {min(other)}; going on to {format} would round it twice")
    return None if present else format


def _sources_to_pack(
    skeleton: Skeleton, sources: dict[str, Source], contents: Contents, to_quantize: set[str] | None
) -> dict[str, Source]:
    """The parameters that we fill ourselves, checked before any is read."""
    if to_quantize is not None:
        ours = {key: source for key, source in sources.items() if key in to_quantize and not source.is_converted}
    else:
        packed, ours = contents.packed, {}
        for key, source in sources.items():
            name = next((name for name in source.names if name in packed), None)
            if name is not None and (key in skeleton.state or not skeleton.is_optional(key)):
                _check_can_be_packed(skeleton, key, source, name, packed)
                ours[key] = source
    for key, source in ours.items():
        _check_shapes(skeleton, key, source, contents.tensors)
        for name in weight_names(owner_of(skeleton.model, key)[0]):
            partner = f"{key.rpartition('.')[0]}.{name}"
            if to_quantize is None and partner in sources and partner not in ours:
                raise UnsupportedError(f"{key} is quantized and {partner} is not, but experts need both or neither")
    return ours


def _check_can_be_packed(skeleton: Skeleton, key: str, source: Source, name: str, packed: dict[str, QTensor]) -> None:
    if key not in skeleton.state:
        raise CheckpointError(f"{name} is quantized, but the model has no such layer")
    module, parameter = owner_of(skeleton.model, key)
    if parameter not in weight_names(module) or input_dim(module) == -2:
        raise UnsupportedError(f"{name} is quantized, but belongs to a {type(module).__name__}, not a linear layer")
    if source.is_converted:
        raise UnsupportedError(f"{name} is quantized, but transformers has to rearrange it as it loads")
    if other := [each for each in source.names if each not in packed or packed[each].format != packed[name].format]:
        raise UnsupportedError(f"{name} and {other[0]} differ in format, but run as one grouped matmul")


def _check_shapes(skeleton: Skeleton, key: str, source: Source, tensors: dict[str, Tensor]) -> None:
    expected = tuple(skeleton.state[key].shape)
    if source.experts:
        count, parts = expected[0], 2 if key.endswith("gate_up_proj") else 1
        for index in sorted({*range(count), *source.experts}):
            if index >= count or len(source.experts.get(index, ())) != parts:
                fault = "is one too many" if index >= count else "lacks a weight"
                raise CheckpointError(f"expert {index} of {key} {fault}: config.json implies {count} experts")
        expected = (expected[1] // parts, expected[2])
    elif len(source.names) > 1:
        raise CheckpointError(f"{source.names[0]} and {source.names[1]} are both {key}")
    for name in source.names:
        found = tuple(tensors[name].shape if source.experts else as_parameter(skeleton.model, key, tensors[name]).shape)
        if found != expected:
            raise CheckpointError(f"{name} has shape {found}, but config.json implies {expected}")


def _build(
    folder: Path, skeleton: Skeleton, contents: Contents, ours: dict[str, Source], dtype: torch.dtype | None
) -> Any:
    """transformers loads the rest. In place of our weights it gets tensors that have a shape and no memory."""
    config = skeleton.config
    taken = {name for source in ours.values() for name in source.names} | contents.packed.keys()
    tensors = {name: tensor for name, tensor in contents.tensors.items() if name not in taken}
    plain = (tensor.dtype for tensor in tensors.values() if tensor.dtype in PLAIN_FORMATS)
    dtype = dtype or (config.dtype if config.dtype in PLAIN_FORMATS else next(plain, torch.float32))
    for key, source in ours.items():
        stand_in = torch.full((), math.nan, dtype=dtype).expand(skeleton.state[key].shape)
        tensors[key if source.experts else source.names[0]] = stand_in
    if ours.keys() & skeleton.tied_keys():  # a head with a quantized weight of its own
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    model, report = skeleton.model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        generation_config=_generation_config(folder / "generation_config.json"),
        use_kernels=False,  # they would be downloaded, and would read our weights as dense ones
        ignore_mismatched_sizes=True,  # to report them ourselves
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise CheckpointError(f"{folder} lacks {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise CheckpointError(f"{name} has shape {tuple(found)}, but config.json implies {tuple(expected)}")
    model._weight_conversions = skeleton.used_transforms()  # saving undoes them; its loader saw no separate experts
    return model


def _generation_config(path: Path) -> Any:
    if not path.exists():
        return None
    settings = read_json(path)
    try:
        return extras.require("transformers", "transformers").GenerationConfig.from_dict(settings)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not a valid generation config: {error}") from error


def _packed_bytes(tensor: Tensor, format: str | None) -> int:
    if format is None:
        return tensor.nbytes
    described, shape = FORMATS[format], tuple(tensor.shape)
    scales = math.prod(described.scales_shape(shape)) * described.stored_scale_dtype.itemsize
    return math.prod(described.codes_shape(shape)) + scales


def _install(
    model: nn.Module,
    key: str,
    source: Source,
    contents: Contents,
    weight: QTensor | None,
    chooser: RecipeChooser,
    places: dict[str, Any],
) -> None:
    module, name = owner_of(model, key)
    device, dtype = placement.device_of(key, places), module.get_parameter(name).dtype
    stored_format = (contents.tensors[source.names[0]] if weight is None else weight).format  # type: ignore[attr-defined]
    if weight is None:
        weight = _assembled(model, key, source, contents.tensors)
        weight = wrap(stored_parts(weight).map(lambda part: part.to(device)), weight.block_dim, dtype)
    recipe = contents.recipes.get(source.names[0])
    if source.experts and chooser.wants_recipes:
        recipe = joined_recipe(key, [[contents.recipes.get(n) for n in names] for names in source.names_by_expert()])
    op = "linear" if input_dim(module) else "grouped_linear"
    running = chooser.running(recipe, op, weight.format, placement.running_device(key, places))
    pack_weight(module, name, weight, *running)
    set_origin(module, name, stored_format, recipe if chooser.wants_recipes else None)


def _quantize_the_rest(layers: Iterable[nn.Module], format: str) -> None:
    """The few weights that transformers had to rearrange or tie first."""
    for layer in layers:
        if not all(isinstance(getattr(layer, name), QTensor) for name in weight_names(layer)):
            quantize_model(layer, format)


def _assembled(model: nn.Module, key: str, source: Source, tensors: dict[str, Any]) -> QTensor:
    if not source.experts:
        return as_parameter(model, key, tensors[source.names[0]])  # type: ignore[return-value]
    return stack([torch.cat([tensors[name] for name in names]) for names in source.names_by_expert()])  # type: ignore[misc]


def _quantized(
    model: nn.Module, ours: dict[str, Source], tensors: dict[str, Tensor], format: str, places: dict[str, Any]
) -> Iterable[tuple[str, QTensor]]:
    def read(key: str) -> Tensor | Iterable[Tensor]:
        source, to = ours[key], (placement.device_of(key, places), model.get_parameter(key).dtype)
        if source.experts:
            return (torch.cat([tensors[name].to(*to) for name in names]) for names in source.names_by_expert())
        whole = tensors[source.names[0]]
        return whole.to(*to) if whole.ndim == 2 else (matrix.to(*to) for matrix in whole)

    owners = {key: owner_of(model, key) for key in ours}
    return quantized_weights({key: Rounding(format, weight_dims(m)[n]) for key, (m, n) in owners.items()}, read)
