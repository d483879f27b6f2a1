"""Small kernels around device functions whose callers cannot run here."""

import triton
import triton.language as tl

from narrowcast.kernels.portable.widening import fnuz_words


@triton.jit
def convert_to_fnuz(words, E: tl.constexpr):
    at = words + 4 * tl.arange(0, 256)[:, None] + tl.arange(0, 4)[None, :]
    tl.store(at, fnuz_words(tl.load(at), E))
