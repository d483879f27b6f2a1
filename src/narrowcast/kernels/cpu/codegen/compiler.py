"""From a function's IR to machine code: loaded into this process, or as assembly for any instruction set."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from narrowcast.kernels.cpu.codegen.function import Function
from narrowcast.kernels.cpu.instruction_sets import InstructionSet

# By lanes. No particular chip, so that the code is the same everywhere. Under v3, LLVM 20 has no 512-bit registers.
_PROCESSORS = {16: "x86-64-v4", 8: "x86-64-v3", 4: "generic"}

_lock = threading.RLock()
_addresses: dict[str, int] = {}
if sys.platform != "win32":  # a child must not inherit a compiler that another thread was in the middle of using
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
# llvmlite's library object answers even `__dict__` with a function. That crashes code which looks through every
# module's globals, as a CPU worker of vLLM does when it starts.
llvm.ffi.lib._fntab["__dict__"] = {}


def address_of(function: Function) -> int:
    """Compiles it and its callees the first time. Their code stays for the life of the process."""
    if function.name not in _addresses:
        with _lock:
            for each in function.with_callees():
                _load(each)
    return _addresses[function.name]


@functools.cache
def assembly(function: Function) -> str:
    with _lock, _optimised(function) as module:
        return str(_machine(function.isa).emit_assembly(module))


def machine_code(function: Function) -> bytes:
    """An object file."""
    with _lock, _optimised(function) as module:
        return bytes(_machine(function.isa).emit_object(module))


def _load(function: Function) -> None:
    if function.name in _addresses:
        return
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code(function)))
    engine.finalize_object()
    _addresses[function.name] = engine.get_function_address(function.name)


@contextlib.contextmanager
def _optimised(function: Function) -> Iterator[Any]:
    """The kernels are unrolled and vectorised as written, so a few quick passes do."""
    machine = _machine(function.isa)
    # Closed in order. After Ctrl-C, the garbage collector would free the context before its module, and crash.
    with llvm.create_context() as context, llvm.parse_assembly(function.source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_new_gvn_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        yield module


@functools.cache
def _machine(isa: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    system = llvm.get_process_triple().partition("-")[2]
    target = llvm.Target.from_triple(f"{isa.architecture}-{system}")
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(_PROCESSORS[isa.lanes], features, opt=2, jit=True)


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
