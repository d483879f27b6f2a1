"""Shared-memory barriers that the compiler does not see.

Around every use of one of its own, Triton makes all warps meet. That keeps two warpgroups in step,
where one should decode or add while the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def allocate() -> gl.tensor:
    """The address of room for 128. It takes a whole KiB, so that Triton's memory stays aligned for swizzling."""
    PTX: gl.constexpr = "{ .shared .align 1024 .b8 signals[1024]; mov.u32 $0, signals; }"
    return gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _if_zero(register: str, instruction: str) -> str:
    return (
        f"{{ .reg .pred p; .reg .b32 t; mov.u32 t, {register}; setp.eq.u32 p, t, 0; @p {instruction} mov.b32 $0, 0; }}"
    )


@gluon.jit
def init(signals: gl.tensor, index: gl.tensor, warps: gl.tensor) -> None:
    PTX: gl.constexpr = _if_zero("%tid.x", "mbarrier.init.shared::cta.b64 [$1], $2;")
    gl.inline_asm_elementwise(PTX, "=r,r,r,~{memory}", [signals + 8 * index, warps], gl.int32, False, 1)


@gluon.jit
def arrive(signals: gl.tensor, index: gl.tensor, wanted: gl.tensor) -> None:
    """Once for this warp."""
    PTX: gl.constexpr = """{
        .reg .pred p; elect.sync _|p, 0xFFFFFFFF; setp.ne.and.u32 p, $2, 0, p;
        @p mbarrier.arrive.shared::cta.b64 _, [$1]; mov.b32 $0, 0;
    }"""
    gl.inline_asm_elementwise(PTX, "=r,r,r,~{memory}", [signals + 8 * index, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def wait(signals: gl.tensor, index: gl.tensor, phase: gl.tensor) -> None:
    PTX: gl.constexpr = """{
        .reg .pred p;
        again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;
        mov.b32 $0, 0;
    }"""
    gl.inline_asm_elementwise(PTX, "=r,r,r,~{memory}", [signals + 8 * index, phase], gl.int32, False, 1)
