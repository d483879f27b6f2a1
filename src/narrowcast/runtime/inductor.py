"""Let the code that Inductor writes replay our ops directly.

Through torch's dispatcher a call costs twice what a dense matmul does, mostly to describe arguments that cannot
change: a compiled graph knows all about them but their addresses and any dynamic sizes.
"""

import hashlib
from collections.abc import Callable

from torch import SymBool, SymFloat, SymInt
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.ir import FallbackKernel, IRNode
from torch._inductor.virtualized import V


def call_directly(op_name: str) -> None:
    CUSTOM_EXTERN_KERNEL_CODEGEN[op_name] = CustomCodegen(python=_write_call)


def _write_call(node: FallbackKernel, writeline: Callable[[object], None]) -> None:
    """buf2 = replayed_as(key, (buf0, buf1), lambda t0, t1: torch.ops.narrowcast.op.default(t0, None, t1, 'nvfp4'))"""
    wrapper, args = V.graph.wrapper_code, node.codegen_args()
    inputs = [each for each in node.inputs if isinstance(each, IRNode)]
    tensors = [each.codegen_reference() for each in inputs]
    if V.graph.cpp_wrapper or V.graph.fx_wrapper or node.kwargs or not tensors or not set(tensors) <= set(args):
        writeline(ExternKernelAllocLine(wrapper, node))
        return
    names = [f"t{at}" for at in range(len(tensors))]
    name_of = dict(zip(tensors, names, strict=True))
    call = f"{node.python_kernel_name}({', '.join(name_of.get(arg, arg) for arg in args)})"
    layouts = [(each.get_dtype(), each.get_device(), each.get_size(), each.get_stride()) for each in inputs]
    key = [repr(hashlib.sha256(repr((call, layouts)).encode()).hexdigest()[:32])]
    for tensor, (*_, size, strides) in zip(tensors, layouts, strict=True):
        key += [f"{tensor}.shape", f"{tensor}.stride()"] * any(map(_is_symbolic, (*size, *strides)))
    key += [wrapper.val_to_arg_str(each) for each in node.constant_args if _is_symbolic(each)]
    # Inductor's cache keeps this line, so that function must keep its name and arguments.
    wrapper.add_import_once("from narrowcast.runtime.replay import replayed_as")
    function = f"lambda {', '.join(names)}: {call}"
    writeline(f"{node.get_name()} = replayed_as(({', '.join(key)}), ({', '.join(tensors)},), {function})")


def _is_symbolic(value: object) -> bool:
    return isinstance(value, SymInt | SymFloat | SymBool) or bool(getattr(value, "free_symbols", None))
