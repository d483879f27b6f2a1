"""The private parts of torch that we call. Inductor's stay where they are used, as importing them takes seconds."""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "is_fake", "tree_leaves", "tree_map"]

Op = torch._ops.OpOverload
Function = TypeVar("Function", bound=Callable[..., object])

is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
functional_collectives = torch.ops._c10d_functional
foreach_copy = torch._foreach_copy_
int_mm = torch._int_mm
scaled_mm = torch._scaled_mm
unsafe_view = torch.ops.aten._unsafe_view

# For tensor subclasses.
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl

# The public ones build Python objects, at a microsecond or more a call. A build without GPUs has only those.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

_STAGERS = ("torch.distributed.checkpoint._state_dict_stager", "torch.distributed._state_dict_utils")

# What compiled graphs allocate with, on the current device: a shape and strides as plain tuples, and a dtype.
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
empty_on_cpu: Allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_gpu: Allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's shard itself, without importing DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def forward_hooks(module: nn.Module) -> tuple[dict[int, Callable[..., object]], ...]:
    """Its tables of those before and after `forward`. A copied or unpickled module has no handles for them."""
    return module._forward_pre_hooks, module._forward_hooks


def version_of(tensor: Tensor) -> int | None:
    """It grows with each write that autograd can see."""
    return None if tensor.is_inference() else tensor._version


def can_be_sealed(tensor: Tensor) -> bool:
    """Whether it is a real tensor in eager code."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and not is_watched()


def seal(tensor: Tensor) -> None:
    """Make its memory copy-on-write, until anything writes to it or asks for its address. Nothing is ever copied, as
    the clone is gone at once. Memory that torch's own allocators did not give stays unsealed.
    """
    if tensor.untyped_storage().resizable():  # not once NumPy has seen it
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(tensor.detach() if tensor.requires_grad else tensor)


def unseal(tensor: Tensor) -> None:
    """`record_stream` does nothing for sealed memory, so none should stay so."""
    tensor.data_ptr()


is_sealed: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def is_watched() -> bool:
    """Whether a dispatch mode, a torch.func transform or torch.jit's tracer has to see every op."""
    core = torch._C
    return bool(core._len_torch_dispatch_stack() or core._are_functorch_transforms_active() or core._is_tracing())


def is_called_by_a_stager() -> bool:
    """Whether torch.distributed.checkpoint is copying a tensor for `async_save`. It has no hook for a subclass."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 8)  # past any torch function modes
    return any(frame.f_globals.get("__name__") in _STAGERS for frame, _ in callers)


def assume_constant_result(function: Function) -> Function:
    """As in torch.compiler, whose own imports Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def without_importing_dynamo(mode: Callable[..., TorchDispatchMode]) -> Callable[..., TorchDispatchMode]:
    """A mode hides itself from Dynamo by importing it, which takes over a second. Unimported, it sees nothing."""
    return mode if "torch._dynamo" in sys.modules else _unhidden(mode)


@functools.cache
def _unhidden(mode: type[TorchDispatchMode]) -> type:
    dispatch = inspect.unwrap(mode.__torch_dispatch__)
    return type(
        mode.__name__, (mode,), {"_should_skip_dynamo": staticmethod(lambda: False), "__torch_dispatch__": dispatch}
    )


def is_mutating(op: Op) -> bool:
    return op._schema.is_mutable


def may_use_amx() -> bool:
    """Asks Linux to let this process use the tile registers, as torch does before its own kernels."""
    return torch.cpu._init_amx()
