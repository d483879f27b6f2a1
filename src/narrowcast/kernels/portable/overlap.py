"""Start while the previous kernel ends: device code for the chips that have programmatic dependent launch."""

import triton
import triton.language as tl


@triton.jit
def let_next_kernel_start(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, OVERLAPS: tl.constexpr) -> None:
    """Pull `count` elements into L2. Unlike a load, this is right even while the previous kernel writes them."""
    if OVERLAPS:
        PTX: tl.constexpr = (
            "{ .reg .pred p; .reg .b32 thread; .reg .b64 at; mov.u32 thread, %tid.x; setp.eq.u32 p, thread, 0;"
            "setp.gt.and.s32 p, $2, 0, p; and.b64 at, $1, -16; @p cp.async.bulk.prefetch.L2.global [at], $2;"
            "mov.b32 $0, 0; }"
        )
        size = tl.cast(count * (start.dtype.element_ty.primitive_bitwidth // 8), tl.int32) & -16
        tl.inline_asm_elementwise(PTX, "=r,l,r", [start, size], tl.int32, False, 1)
