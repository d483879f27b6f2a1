"""Chips as data, and which of them is behind a device."""

import os
import platform
from dataclasses import replace

import torch

from narrowcast.compat.torch_internals import may_use_amx
from narrowcast.errors import ArgumentError
from narrowcast.stores import remembered
from narrowcast.targets import proxy
from narrowcast.targets.architectures import listed_or_alike
from narrowcast.targets.chips import GPU_TARGETS, OTHER_DEVICES, TARGETS, Feature, Target, any_gpu, having

__all__ = [
    "GPU_TARGETS",
    "OTHER_DEVICES",
    "TARGETS",
    "Feature",
    "Target",
    "any_gpu",
    "get_target",
    "having",
    "target_of",
]


def get_target(name: str) -> Target:
    """A listed chip, an AMD one that takes a listed one's kernels, or "mps" or "xpu". "cpu" is this machine's."""
    chip = listed_or_alike(name.lower())
    if chip.name not in (*TARGETS, *OTHER_DEVICES) and not chip.has("hip"):
        raise ArgumentError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return _cpu_target() if chip.name == "cpu" else chip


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
    """The chip whose kernels a device runs."""
    kind = device.type
    if kind == "cuda":
        return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)
    return _cpu_target() if kind == "cpu" else Target(kind)


@remembered
def _cpu_target() -> Target:
    """torch's own choice of instruction set, which ATEN_CPU_CAPABILITY can lower."""
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    name = "neon" if is_arm else torch.backends.cpu.get_cpu_capability().lower()
    if name == "avx512":
        has_bf16 = all(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "avx512_vbmi")))
        name = "amx" if may_use_amx() else "avx512_bf16" if has_bf16 else name
    listed = TARGETS.get(name, TARGETS["cpu"])
    if name == "avx512" and torch.cpu.get_capabilities().get("avx512_vnni"):  # Cascade Lake and Ice Lake
        listed = replace(listed, features=listed.features | {"vnni"})
    return replace(listed, name="cpu")


@remembered
def _gpu_target(index: int) -> Target:
    chip = torch.cuda.get_device_properties(index)
    # ROCm reports a capability too, but 9.0 there is gfx90a. Its name carries features: "gfx942:xnack-".
    name = chip.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}"
    real = replace(listed_or_alike(name), processors=chip.multi_processor_count)
    if real.borrows_from and real.has("cuda"):
        limit = chip.shared_memory_per_block_optin  # type: ignore[attr-defined]
        real = replace(real, shared_kib=min(real.shared_kib, limit >> 10))
    asked = os.environ.get(proxy.VARIABLE, "").strip()
    return proxy.posing_as(asked, real) if asked else real
