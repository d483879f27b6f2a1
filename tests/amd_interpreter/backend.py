"""A back end that compiles a launch for an absent AMD chip, and interprets it on tensors in the CPU's memory."""

import dataclasses
import functools
import struct

import numpy as np
import torch

from amd_interpreter.memory import Memory
from amd_interpreter.program import Program
from narrowcast.compat.triton_internals import compile_for_absent_chip, typed_arguments
from narrowcast.kernels.triton_backend import TRITON, run_launches
from narrowcast.runtime.self_check import find_fault
from narrowcast.targets import TARGETS

_FIRST_ADDRESS = (0x7F01 << 32) - (1 << 16)  # so that addresses carry into their upper word
_GAP = 1 << 12
_PROCESSORS = 64
_PACKING = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}

program_of = functools.lru_cache(8)(Program)


def take_over_triton(chip):
    """From here on, this process compiles for that chip alone. Returns its target."""
    compile_for_absent_chip(chip, TARGETS[chip].warp_size)
    return dataclasses.replace(TARGETS[chip], processors=_PROCESSORS)


def interpret(launch):
    binary = launch.compile()
    program = program_of(binary.asm["amdgcn"], binary.metadata.target.arch)
    named = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options
    given = [(kind, value) for kind, value in typed_arguments(binary, named) if kind != "constexpr"]
    storages = {value.untyped_storage().data_ptr(): _all_bytes(value) for kind, value in given if kind[0] == "*"}
    # Scalar loads may read the arguments in larger pieces than there are.
    sizes = np.array([program.settings["kernarg_size"] + 64, *map(len, storages.values())])
    memory = Memory(_FIRST_ADDRESS + np.cumsum([0, *(sizes[:-1] // _GAP + 2) * _GAP]), sizes)
    moves = {start: int(address) - start for start, address in zip(storages, memory.starts[1:], strict=True)}
    packed = [
        struct.pack("Q", value.data_ptr() + moves[value.untyped_storage().data_ptr()])
        if kind[0] == "*"
        else struct.pack(_PACKING[kind], value)
        for kind, value in given
    ]
    hidden = {"hidden_block_count_x": launch.blocks, "hidden_block_count_y": 1, "hidden_block_count_z": 1}
    for offset, size, kind in program.arguments:  # after ours come Triton's scratch pointers, and the runtime's own
        data = packed.pop(0) if packed else hidden.get(kind, 0).to_bytes(size, "little")
        memory.region(0)[offset : offset + size] = np.frombuffer(data, np.uint8)
    for index, data in enumerate(storages.values(), 1):
        memory.region(index)[:] = data
    program.launch(memory, _FIRST_ADDRESS, launch.blocks, binary.metadata.num_warps, binary.metadata.shared)
    for index, data in enumerate(storages.values(), 1):
        data[:] = memory.region(index)


def _all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


class _Interpreted(type(TRITON)):
    def compile(self, entry, call, target):
        pass

    def run(self, entry, call, target, tile):
        run_launches(entry, call, target, tile, interpret)


def interpreted(entry):
    return dataclasses.replace(entry, backend=_Interpreted())


def fault_of(entry, variant, target, tile):
    """The self-check of one tile, as it would go on the chip."""
    alone = dataclasses.replace(interpreted(entry), fit_tile=lambda *_: tile, tiles=(tile,))
    return find_fault(alone, variant, torch.device("cpu"), target)
