"""Run kernels on torch's own threads, through the parallel loop of its stable C interface.

A kernel is `void kernel(begin, end, operands)`: it does the shares of the threads from `begin` to `end`. No sum is
split between threads, so their number never changes a result.
"""

import ctypes
import operator
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from narrowcast.kernels.contract.observation import Launcher, note_step
from narrowcast.kernels.cpu import backend
from narrowcast.kernels.cpu.codegen.compiler import address_of
from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.operands import Operands

# Windows finds the symbol only in its own library, which torch has loaded; other systems search a library's
# dependencies too. ctypes releases the GIL around the call.
_parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

_KEPT_BYTES = 32 << 20
_LINE = 64


class _Workspace(threading.local):
    """Each Python thread keeps its own, since fresh memory costs a page fault for every 4 KiB."""

    nbytes = 0
    memory: tuple[object, int] = (None, 0)

    def take(self, nbytes: int) -> tuple[object, int]:
        """An object to hold while the memory is in use, and its address."""
        if nbytes <= self.nbytes:
            return self.memory
        owner = np.empty(nbytes + _LINE, np.uint8)
        memory = (owner, owner.ctypes.data + -owner.ctypes.data % _LINE)
        if nbytes <= _KEPT_BYTES:
            self.nbytes, self.memory = nbytes, memory
        return memory


_workspace = _Workspace()


class Launch:
    """Kernels that run one after the other on the same operands, on at most `most_threads`."""

    def __init__(self, kernels: Sequence[Function], operands: Operands[int], most_threads: int) -> None:
        self.kernels, self.most_threads = [address_of(kernel) for kernel in kernels], max(most_threads, 1)
        count, self.pack = operands._fields.index("workspace"), struct.Struct(f"{len(operands)}q").pack
        self.addresses, self.settings = operands[:count], operands[count + 2 :]
        self.shared_bytes, self.scratch_bytes = operands.shared_bytes, operands.scratch_bytes

    def run(self, addresses: Sequence[int]) -> None:
        threads = 1 if backend.is_forked else min(torch.get_num_threads(), self.most_threads)
        _owner, workspace = _workspace.take(self.shared_bytes + threads * self.scratch_bytes)
        operands = self.pack(*addresses, workspace, threads, *self.settings)
        for kernel in self.kernels:
            if _parallel_for(0, threads, 1, kernel, operands):
                raise RuntimeError("torch could not run a kernel on its threads")

    def repeater(self, index_of: dict[int, int]) -> Launcher | None:
        """For a replay, which has other tensors in the same places of a list."""
        if not all(address in index_of for address in self.addresses if address):
            return None
        pick = operator.itemgetter(*(index_of[address] if address else -1 for address in self.addresses))
        return lambda addresses, stream: self.run(pick([*addresses, 0]))


def launch(kernels: Sequence[Function], operands: Any, most_threads: int) -> None:
    """`operands` are an `Operands`, or any tuple that `read_words` takes."""
    prepared = Launch(kernels, operands, most_threads)
    prepared.run(prepared.addresses)
    note_step(prepared.repeater)
