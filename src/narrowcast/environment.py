"""The versions behind a measurement or a bug report."""

import importlib.metadata
import platform

import torch

_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows")
_PACKAGES = ("narrowcast", *_TRITONS, "transformers", "humming-kernels")


def describe_environment() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}
    system = f"{platform.system()} {platform.machine()}"
    return {"system": system, "python": platform.python_version(), "torch": str(torch.__version__), **installed}
