"""Run the NEON kernels on another processor: Unicorn executes their machine code on this process's own memory."""

import ctypes
import functools

import llvmlite.binding as llvm
import unicorn
from unicorn import arm64_const as arm

from narrowcast.kernels.cpu.codegen.compiler import machine_code

_REGION = 1 << 30  # is mapped at its own address when first touched
_STACK_BYTES = 1 << 20


class Emulator:
    def __init__(self):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
        self.linker, self.addresses = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine), {}
        self.stack = ctypes.create_string_buffer(_STACK_BYTES)
        self.cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        self.cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._map)

    def _map(self, cpu, access, address, size, value, _):
        start = address - address % _REGION
        cpu.mem_map_ptr(start, _REGION, unicorn.UC_PROT_ALL, start)
        return True

    def address_of(self, function):
        for each in function.with_callees():
            if each.name not in self.addresses:
                self.linker.add_object_file(llvm.ObjectFileRef.from_data(machine_code(each)))
                self.linker.finalize_object()
                self.addresses[each.name] = self.linker.get_function_address(each.name)
        return self.addresses[function.name]

    def parallel_for(self, begin, end, grain, kernel, operands):
        bottom, packed = ctypes.addressof(self.stack), ctypes.create_string_buffer(operands)
        for thread in range(begin, end):
            arguments = {arm.UC_ARM64_REG_X0: thread, arm.UC_ARM64_REG_X1: thread + 1}
            arguments |= {arm.UC_ARM64_REG_X2: ctypes.addressof(packed), arm.UC_ARM64_REG_LR: bottom}
            for register, value in (arguments | {arm.UC_ARM64_REG_SP: (bottom + _STACK_BYTES) & -16}).items():
                self.cpu.reg_write(register, value)
            self.cpu.emu_start(kernel, bottom)
        return 0


emulator = functools.cache(Emulator)
