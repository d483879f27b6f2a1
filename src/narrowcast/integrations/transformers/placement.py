"""Spread a model over devices with accelerate, going by the size of its packed weights."""

import copy
from typing import Any

import torch
from torch import nn

from narrowcast import extras
from narrowcast.errors import ArgumentError
from narrowcast.targets import usable_device
from narrowcast.transforms.parameters import owner_of

DeviceMap = str | int | torch.device | dict[str, Any]
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def resolve_device_map(
    model: Any, packed_bytes: dict[str, int], device_map: DeviceMap, max_memory: dict[Any, Any] | None
) -> dict[str, Any]:
    """`packed_bytes` gives the size that some of the model's parameters will have."""
    accelerate = extras.require("accelerate", "accelerate")
    if device_map in _STRATEGIES:
        sized = _with_sizes(model, packed_bytes)
        options = {"no_split_module_classes": list(model._no_split_modules or ())}
        if device_map != "sequential":
            low_zero = device_map == "balanced_low_0"
            max_memory = accelerate.utils.get_balanced_memory(sized, max_memory, low_zero=low_zero, **options)
        device_map = accelerate.infer_auto_device_map(sized, max_memory, **options)
    places = device_map if isinstance(device_map, dict) else {"": device_map}
    # Weights on the CPU are mapped from the checkpoint, so they are on disk already.
    places = {name: "cpu" if str(place) in ("cpu", "disk") else place for name, place in places.items()}
    for key in model.state_dict():
        device_of(key, places)
    return places


def device_of(key: str, places: dict[str, Any]) -> torch.device:
    name = key
    while name and name not in places:
        name = name.rpartition(".")[0]
    if name not in places:
        raise ArgumentError(f"device_map gives no device for {key}")
    return usable_device(f"cuda:{places[name]}" if isinstance(places[name], int) else places[name])


def running_device(key: str, places: dict[str, Any]) -> torch.device:
    """What stays on the CPU is streamed to the first GPU, if the map has one."""
    devices = [device_of(key, places), *(device_of(name, places) for name in places)]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def dispatch(model: Any, places: dict[str, Any]) -> Any:
    accelerate = extras.require("accelerate", "accelerate")
    return accelerate.dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)


def _with_sizes(model: Any, packed_bytes: dict[str, int]) -> nn.Module:
    """A twin on the meta device, since accelerate would count a QTensor as if it were dense."""
    twins = {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in model.parameters()}
    sized: nn.Module = copy.deepcopy(model, twins)
    for key, count in packed_bytes.items():
        size = torch.empty(count, dtype=torch.uint8, device="meta")
        setattr(*owner_of(sized, key), nn.Parameter(size, requires_grad=False))
    return sized
