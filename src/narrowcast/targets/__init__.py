"""What each chip has, as data."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch

from narrowcast.errors import ArgumentError


@dataclass(frozen=True)
class Target:
    name: str
    backend: Literal["cuda", "hip"] | None = None  # None: we have no GPU kernels for it
    shared_kib: int = 0  # the most shared memory one block may use
    fp8: Literal["ocp", "fnuz"] | None = None  # the FP8 types that its instructions take
    warp_size: int = 32
    converts_fp8: bool = True  # whether Triton uses an instruction to convert those types
    overlaps_launches: bool = False  # programmatic dependent launch
    processors: int = 0  # known only for a GPU that is present

    @property
    def is_present(self) -> bool:
        return self.processors > 0


TARGETS = {
    target.name: target
    for target in [
        Target("sm_75", "cuda", 64),
        Target("sm_80", "cuda", 163),
        Target("sm_86", "cuda", 99),
        Target("sm_89", "cuda", 99, "ocp"),
        Target("sm_90", "cuda", 227, "ocp", overlaps_launches=True),
        Target("sm_100", "cuda", 227, "ocp", overlaps_launches=True),
        Target("sm_103", "cuda", 227, "ocp", overlaps_launches=True),
        Target("sm_110", "cuda", 227, "ocp", overlaps_launches=True),
        Target("sm_120", "cuda", 99, "ocp", overlaps_launches=True),
        Target("sm_121", "cuda", 99, "ocp", overlaps_launches=True),
        Target("gfx90a", "hip", 64, None, 64),
        Target("gfx942", "hip", 64, "fnuz", 64),
        Target("gfx950", "hip", 160, "ocp", 64),
        Target("gfx1100", "hip", 64),
        Target("gfx1201", "hip", 64, "ocp", converts_fp8=False),
        Target("cpu"),
    ]
}
GPU_TARGETS = tuple(name for name, target in TARGETS.items() if target.backend)


def get_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise ArgumentError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name.lower()]


def usable_device(device: torch.device | str | None) -> torch.device:
    """`device` if this machine has it. None means the current GPU, or else the CPU."""
    if device is None:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ArgumentError(f"{device!r} is not a device such as cpu or cuda:0") from error
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type not in ("cpu", "meta") and (device.index or 0) >= count:
        raise ArgumentError(f"this machine has no device {device}")
    return device


def target_of(device: torch.device) -> Target:
    """The chip behind a device. One that is not listed inherits nothing from its neighbours."""
    if device.type != "cuda":
        return TARGETS.get(device.type) or Target(device.type)
    return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_target(index: int) -> Target:
    chip = torch.cuda.get_device_properties(index)
    # ROCm reports a capability too, but 9.0 there is gfx90a. Its name carries features: "gfx942:xnack-".
    name = chip.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}"
    return replace(TARGETS.get(name, Target(name)), processors=chip.multi_processor_count)
