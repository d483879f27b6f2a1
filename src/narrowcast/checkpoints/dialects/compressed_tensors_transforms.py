"""compressed-tensors' `transform_config`: Hadamard rotations, of which some are applied as the model runs.

Such a one has a matrix beside each of its layers, `<layer>.<group>_<location>.weight`, but a writer may keep only one
of several equal ones.
"""

import re

from torch import Tensor

from narrowcast.checkpoints import reading, rotations
from narrowcast.checkpoints.contents import INPUT_ROTATION, OUTPUT_ROTATION, Contents, Settings
from narrowcast.checkpoints.dialect import Layers, Stored
from narrowcast.checkpoints.limits import Patterns
from narrowcast.checkpoints.reading import layer_of, listed, table, word
from narrowcast.errors import CheckpointError
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.tensor import QTensor

KEY = "transform_config"
_FOLDED = ("weight_input", "weight_output")
_SUFFIXES = {"input": INPUT_ROTATION, "output": OUTPUT_ROTATION}
_IN_ATTENTION = ("q_attn", "k_cache")
_PLAIN, _RANDOM = "hadamard", "random-hadamard"
_EMBEDDING = re.compile(r"emb[^.]*$|\.(wte|wpe|shared)$")


def read(settings: Settings, contents: Contents) -> None:
    """After the weights and the cache's scales have been read."""
    rotations.check_has_none(contents)
    groups = table(settings.get(KEY) or {}, KEY)
    for name, group in table(groups.get("config_groups", groups), KEY).items():
        if "apply" not in table(group, KEY):
            raise CheckpointError(f"config.json's {KEY} does not say where {name!r:.40} is applied")
        places = [table(place, KEY) for place in listed(group["apply"])]
        places = [place for place in places if word(place.get("location")) not in _FOLDED]
        if places:
            _read_group(contents, name, group, places)


def _read_group(contents: Contents, name: str, group: Settings, places: list[Settings]) -> None:
    tensors, kind = contents.tensors, word(group.get("type"))
    if kind not in (_PLAIN, _RANDOM) or group.get("randomize") or group.get("requires_grad"):
        raise rotations.refusal(f"a transform, {name!r:.40}, that is permuted, learnt or no Hadamard matrix")
    _cancel_in_attention(contents, name, [place for place in places if word(place.get("location")) in _IN_ATTENTION])
    places = [place for place in places if word(place.get("location")) not in _IN_ATTENTION]
    if odd := {word(place.get("location")) for place in places} - _SUFFIXES.keys():
        raise rotations.refusal(f"a transform at {min(odd)!r:.40}")
    ends = tuple(f".{name}_{location}.weight" for location in _SUFFIXES)
    stored = {key: rotations.from_matrix(tensors.pop(key), key) for key in list(tensors) if key.endswith(ends)}
    by_size, unused = {each.shape[1]: each for each in stored.values()}, set(stored)
    for place in places:
        location = word(place["location"])
        end = f".{name}_{location}.weight"
        for layer in _layers(contents, place, {key.removesuffix(end) for key in stored if key.endswith(end)}):
            width = tensors[f"{layer}.weight"].shape[-1 if location == "input" else -2]
            size = group.get("head_dim") or width
            if not isinstance(size, int) or size < 1 or width % size:
                raise CheckpointError(f"head_dim {size!r:.20} does not divide the {width} {location}s of {layer}")
            rotation = stored.get(layer + end, by_size.get(size, rotations.sylvester(size) if kind == _PLAIN else None))
            if rotation is None or rotation.shape[1] != size:
                raise CheckpointError(f"{layer + end}, a {size} by {size} matrix, is missing")
            if layer + _SUFFIXES[location] in tensors:
                raise rotations.refusal(f"two transforms at the {location} of {layer}")
            tensors[layer + _SUFFIXES[location]] = rotations.inverse(rotation) if place.get("inverse") else rotation
            unused.discard(layer + end)
            if not isinstance(tensors[f"{layer}.weight"], QTensor):
                _fold(tensors, layer, location)
    if unused:
        raise CheckpointError(f"{min(unused)} belongs to no layer that config.json's {KEY} names")


def _cancel_in_attention(contents: Contents, name: str, places: list[Settings]) -> None:
    """Queries and keys that are rotated alike have the products that they had, so neither need be."""
    by_location: dict[str, list[object]] = {location: [] for location in _IN_ATTENTION}
    for place in places:
        by_location[word(place["location"])].append(
            [place.get(key) or None for key in ("targets", "ignore", "inverse")]
        )
    if by_location["q_attn"] != by_location["k_cache"]:
        raise rotations.refusal(f"a transform, {name!r:.40}, that differs between 'q_attn' and 'k_cache'")
    ends = tuple(f".{name}_{location}.weight" for location in _IN_ATTENTION if places)
    by_layer: dict[str, Tensor] = {}
    for key in [key for key in contents.tensors if key.endswith(ends)]:
        matrix = contents.tensors.pop(key).float()
        other = by_layer.setdefault(key.rsplit(".", 2)[0], matrix)
        if not matrix.is_meta and not rotations.cancel(matrix, other):
            raise CheckpointError(f"{key} must be a Hadamard matrix, and the same for queries and keys")
    if places:
        reading.drop(
            contents.kv_scales, list(contents.kv_scales), "they are for rotated keys, and ours are not rotated"
        )


def _layers(contents: Contents, place: Settings, with_matrix: set[str]) -> list[str]:
    """Those that the place names, outright, by regex or as the class Linear."""
    targets, ignored = ({str(each) for each in listed(place.get(key))} for key in ("targets", "ignore"))
    chosen, left_out = (Patterns(each[3:] for each in own if each.startswith("re:")) for own in (targets, ignored))
    layers = [layer_of(name) for name, each in contents.tensors.items() if name.endswith(".weight") and each.ndim == 2]
    layers = [layer for layer in layers if layer not in ignored and left_out.first_match(layer) is None]
    named = {layer for layer in layers if layer in targets or chosen.first_match(layer) is not None}
    layers = [layer for layer in layers if layer in named or ("Linear" in targets and not _EMBEDDING.search(layer))]
    packed = {layer_of(name) for name in contents.packed}
    if with_matrix and packed.intersection(layers) <= with_matrix:  # the writer kept every matrix, so they tell
        layers = [layer for layer in layers if layer in with_matrix]
    if unsure := set(layers) - named - packed - with_matrix:
        raise CheckpointError(f"config.json's {KEY} leaves open whether {min(unsure)} is a Linear, and so rotated")
    if odd := [layer for layer in layers if _EMBEDDING.search(layer)]:
        raise rotations.refusal(f"a transform of {odd[0]}, which is an embedding")
    for stack in (name for name, each in contents.tensors.items() if each.ndim == 3 and ".experts." in name):
        if "Linear" in targets or chosen.first_match(stack) is not None:
            raise CheckpointError(f"config.json's {KEY} leaves open whether {stack}, a stack of experts, is rotated")
    if not layers:
        raise CheckpointError(f"config.json's {KEY} has the targets {sorted(targets)!r:.200}, which name no layer")
    return layers


def _fold(tensors: dict[str, Tensor], layer: str, location: str) -> None:
    """An unquantized layer gains nothing by its rotation."""
    rotation, weight, bias = tensors.pop(layer + _SUFFIXES[location]), tensors[f"{layer}.weight"], f"{layer}.bias"
    if weight.is_meta or weight.dtype not in PLAIN_FORMATS:
        return
    sides = (rotation, None) if location == "input" else (None, rotation)
    tensors[f"{layer}.weight"] = rotations.folded(weight.float(), *sides).to(weight.dtype).contiguous()
    if location == "output" and bias in tensors:
        tensors[bias] = rotations.rotate(tensors[bias], rotation)


def _group(rotation: Tensor) -> tuple[str, int]:
    return _PLAIN if bool((rotation == 1).all()) else _RANDOM, rotation.shape[1]


def _place(name: str) -> tuple[str, str]:
    layer, _, part = name.rpartition(".")
    return layer, part.removesuffix("_rotation")


def encode(name: str, rotation: Tensor) -> Stored:
    (layer, location), (kind, size) = _place(name), _group(rotation)
    return {f"{layer}.{kind}-{size}_{location}.weight": rotations.to_matrix(rotation.cpu()).bfloat16()}


def describe(layers: Layers) -> Settings:
    targets: dict[tuple[str, int], dict[str, list[str]]] = {}
    for name, rotation in layers.rotations.items():
        layer, location = _place(name)
        targets.setdefault(_group(rotation), {}).setdefault(location, []).append(layer)
    groups = {
        f"{kind}-{size}": {
            "type": kind,
            "head_dim": size,
            "apply": [{"targets": own, "location": location} for location, own in places.items()],
        }
        for (kind, size), places in targets.items()
    }
    return {KEY: {"config_groups": groups}} if groups else {}
