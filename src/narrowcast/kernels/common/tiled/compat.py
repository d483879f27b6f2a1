"""Gluon names that differ between the Triton versions we support."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from narrowcast.kernels.triton_backend import TRITON

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
# Before 3.8, `mbarrier.arrive` gets one only if shared memory was touched since the last: a running product is missed.
ARRIVING_HAS_A_BARRIER = gl.constexpr((TRITON.version() or (0, 0)) >= (3, 8))


@gl._core.builtin
def wait_for_product(pending: gl.constexpr, started: gl.tensor, _semantic: GluonSemantic = None) -> gl.tensor:
    """Each warpgroup waits alone. Unless told so, Triton 3.9 adds a barrier, and they cannot take turns."""
    sums = hopper.warpgroup_mma_wait(pending, [started], _semantic=_semantic)
    sums.handle.set_attr("warpGroupLocal", _semantic.builder.get_unit_attr())
    return sums
