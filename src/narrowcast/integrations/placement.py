"""Read a device map, and hand accelerate the weights that it is to fetch from disk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.checkpoints.files import read_file
from narrowcast.compat.accelerate_internals import is_offloaded, offload_store
from narrowcast.errors import ArgumentError
from narrowcast.targets import usable_device
from narrowcast.tensor import QTensor, canonical_parts, wrap

Places = dict[str, str | int | torch.device]  # a device, a GPU's number or "disk", by module
DeviceMap = str | int | torch.device | Places


def _place_of(key: str, places: Places) -> str | int | torch.device:
    name = key
    while name and name not in places:
        name = name.rpartition(".")[0]
    if name not in places:
        raise ArgumentError(f"device_map gives no device for {key}")
    return places[name]


def is_on_disk(key: str, places: Places) -> bool:
    return _place_of(key, places) == "disk"


def is_spread(places: Places) -> bool:
    return len(set(places.values())) > 1 or "disk" in places.values()


def device_of(key: str, places: Places) -> torch.device:
    """What is on disk is mapped into the CPU's memory."""
    place = _place_of(key, places)
    return usable_device(f"cuda:{place}" if isinstance(place, int) else "cpu" if place == "disk" else place)


def running_device(key: str, places: Places) -> torch.device:
    """What stays on the CPU is streamed to the first GPU, if the map has one."""
    devices = (device_of(name, places) for name in (key, *places))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Offload:
    """The store from which a dispatched model's hooks fetch offloaded weights."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors, self._folder = offload_store(model)

    def add(self, key: str, tensor: Tensor, is_mapped: bool) -> None:
        """One that is not mapped from its checkpoint goes to the offload folder, packed, and is mapped from there."""
        if is_mapped or self._folder is None:
            self.tensors[key] = tensor
        elif isinstance(tensor, QTensor):
            parts = canonical_parts(tensor)
            codes, scales, *rest = self._mapped(key, parts.tensors)
            parts = parts._replace(codes=codes, scales=scales, global_scale=rest[0] if rest else None)
            self.tensors[key] = wrap(parts, tensor.block_dim, tensor.dtype)
        else:
            (self.tensors[key],) = self._mapped(key, [tensor])

    def _mapped(self, key: str, tensors: list[Tensor]) -> list[Tensor]:
        path = Path(str(self._folder)) / f"{key}.safetensors"
        save_file({str(at): tensor.detach().contiguous() for at, tensor in enumerate(tensors)}, path)
        return [tensor for _, tensor in sorted(read_file(path)[0].items())]


@contextlib.contextmanager
def at_hand(model: nn.Module) -> Iterator[None]:
    """Meanwhile, offloaded weights are on the CPU."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if is_offloaded(module):
                stack.enter_context(extras.require("accelerate", "accelerate").utils.align_module_device(module, "cpu"))
        yield
