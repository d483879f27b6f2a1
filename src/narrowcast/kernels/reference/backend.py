"""The back end for kernels that are calls of torch: an entry's module has `run(call)`, and nothing is compiled."""

from pathlib import Path

import torch

from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Backend, Entry, MachineCode, Tile, Version, parse_version
from narrowcast.targets import Target


class _Torch:
    name = "torch"

    def version(self) -> Version:
        return parse_version(torch.__version__)

    def why_unavailable(self, version: Version | None) -> None:
        return None

    def compile(self, entry: Entry, call: Call, target: Target) -> None:
        return None

    def run(self, entry: Entry, call: Call, target: Target, tile: Tile | None) -> None:
        entry.load().run(call)

    def cross_compile(self, entry: Entry, call: Call, target: Target, tile: Tile, cache: Path | None) -> MachineCode:
        return MachineCode(error="torch's own kernels come compiled, and have no tiles")


TORCH: Backend = _Torch()
