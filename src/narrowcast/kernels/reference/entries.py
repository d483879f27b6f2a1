"""Every op's plain twin: the module here that has its spec's name."""

from narrowcast.kernels.contract.entry import Entry, any_formats
from narrowcast.kernels.contract.specs import SPECS
from narrowcast.kernels.reference.backend import TORCH

REFERENCE = tuple(
    Entry("reference", spec.name, f"reference.{spec.name}", any_formats, "plain PyTorch runs it", TORCH)
    for spec in SPECS
)
