"""The back end for kernels that are calls of torch, and every op's plain twin.

An entry's module has a function that is named as its op, and nothing is compiled.
"""

from pathlib import Path

import torch

from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Backend, Entry, MachineCode, Tile, Version, any_formats, parse_version
from narrowcast.kernels.contract.specs import SPEC_OF
from narrowcast.targets import TARGETS, Target


class _Torch:
    name = "torch"

    def version(self) -> Version:
        return parse_version(torch.__version__)

    def why_unavailable(self, version: Version | None) -> None:
        return None

    def compile(self, entry: Entry, call: Call, target: Target) -> None:
        return None

    def run(self, entry: Entry, call: Call, target: Target, tile: Tile | None) -> None:
        getattr(entry.load(), entry.op)(call)

    def cross_compile(self, entry: Entry, call: Call, target: Target, tile: Tile, cache: Path | None) -> MachineCode:
        return MachineCode(error="torch's own kernels come compiled, and have no tiles")


TORCH: Backend = _Torch()


_OPS_BY_MODULE = {
    "linear": ("linear", "int8_linear", "head_linear", "plain_linear"),
    "training": ("grouped_input_gradient", "grouped_weight_gradient", "gate_gradient", "lora"),
    "casts": ("quantize", "dequantize", "unpack", "hadamard"),
    "recast": ("recast",),
    "attention": ("attention",),
    "write_cache": ("write_cache",),
    "activations": ("add_rms_norm", "gated"),
    "experts": ("route", "deal"),
    "recurrent": ("short_conv", "recurrence", "gated_norm"),
    "sample": ("sample",),
}
REFERENCE = tuple(
    Entry("reference", op, f"reference.{module}", any_formats, "plain PyTorch runs it", TORCH)
    for module, ops in _OPS_BY_MODULE.items()
    for op in ops
)


def run_twin(call: Call) -> None:
    """As an op's `run`, it computes in plain PyTorch, and so compiles nothing."""
    (entry,) = (each for each in REFERENCE if each.op == SPEC_OF[call.op].name)
    TORCH.run(entry, call, TARGETS["cpu"], None)
