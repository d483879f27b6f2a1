"""The versions and hardware behind a measurement or a bug report."""

import importlib.metadata
import platform

import torch

from narrowcast.targets import target_of

_PACKAGES = ("narrowcast", "triton", "triton-rocm", "pytorch-triton-rocm", "transformers", "humming-kernels")


def describe_environment(device: torch.device) -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **installed}
    return {"device": f"{chip} ({target_of(device).name})", **versions}
