"""The back end for kernels that llvmlite compiles.

An entry's `method` names its instruction set. Its module has `kernels(call, isa)`, which lists all that the call's
variant can need, and `run(call, isa, tile)`.
"""

import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from narrowcast.kernels.contract.calls import Call
from narrowcast.kernels.contract.entry import Backend, Entry, MachineCode, Tile, Version, dotted, parse_version
from narrowcast.kernels.cpu.instruction_sets import INSTRUCTION_SETS
from narrowcast.targets import Target

LEAST_LLVMLITE = (0, 45)  # the first with LLVM 20
_INSTRUCTION = re.compile(r"^\t([a-z][\w.]*)(?:\t.*?(zmm|ymm|\.4s))?", re.M)

# OpenMP's threads do not survive a fork, and a parallel loop in the child would wait for them for ever.
is_forked = False


def _note_fork() -> None:
    global is_forked
    is_forked = True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _installed() -> Version | None:
    if importlib.util.find_spec("llvmlite") is None:
        return None
    return parse_version(importlib.import_module("llvmlite").__version__)


class _Llvm:
    name = "llvmlite"

    def version(self) -> Version | None:
        return _installed()

    def why_unavailable(self, version: Version | None) -> str | None:
        if version is not None and version >= LEAST_LLVMLITE:
            return None
        found = "it is not installed" if version is None else f"this is {dotted(version)}"
        return f"CPU kernels need llvmlite {dotted(LEAST_LLVMLITE)} or later and {found}"

    def compile(self, entry: Entry, call: Call, target: Target) -> None:
        from narrowcast.kernels.cpu.codegen.compiler import address_of

        for kernel in entry.load().kernels(call, INSTRUCTION_SETS[entry.method]):
            address_of(kernel)

    def run(self, entry: Entry, call: Call, target: Target, tile: Tile | None) -> None:
        entry.load().run(call, INSTRUCTION_SETS[entry.method], tile)

    def cross_compile(self, entry: Entry, call: Call, target: Target, tile: Tile, cache: Path | None) -> MachineCode:
        """A mnemonic is followed by the kind of vector register that it works on: "vfmadd231ps zmm"."""
        from narrowcast.kernels.cpu.codegen.compiler import assembly

        kernels = entry.load().kernels(call, INSTRUCTION_SETS[entry.method])
        text = "".join(assembly(function) for kernel in kernels for function in kernel.with_callees())
        return MachineCode(instructions=frozenset(" ".join(found).strip() for found in _INSTRUCTION.findall(text)))


LLVM: Backend = _Llvm()
