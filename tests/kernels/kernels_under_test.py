"""Small kernels around device functions whose callers cannot run here."""

import triton
import triton.language as tl

from narrowcast.kernels.portable.linear_kernel import fnuz_bytes


@triton.jit
def convert_to_fnuz(codes, E: tl.constexpr):
    at = codes + tl.arange(0, 256)
    tl.store(at, fnuz_bytes(tl.load(at), E))
