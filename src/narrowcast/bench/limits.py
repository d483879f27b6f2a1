"""The card's ceilings, measured in the same run as what is held against them."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from narrowcast.bench import scaled_mm
from narrowcast.bench.timing import Calls, time_side_by_side
from narrowcast.formats.catalog import PLAIN_FORMATS
from narrowcast.ops.quantize import quantize

MEMORY, FP8 = "memory", "fp8"
_GPU_SIDE, _CPU_SIDE = 8192, 512
_CPU_MOVED = 1 << 25  # values


class Floor(NamedTuple):
    """The least time that some work could take, and the ceiling that sets it."""

    microseconds: float
    limit: str


class Limits(NamedTuple):
    terabytes_a_second: float  # read plus written
    teraflops: dict[str, float]  # by the type multiplied

    def floor(self, nbytes: int, flops: int, dtype: torch.dtype, activations: str | None) -> Floor:
        """FP8 activations are held to the FP8 rate; all others to the plain dtype's, which emulation runs at."""
        in_fp8 = activations is not None and activations.startswith(FP8) and FP8 in self.teraflops
        unit = FP8 if in_fp8 else PLAIN_FORMATS[dtype]
        return max(
            Floor(nbytes / self.terabytes_a_second / 1e6, MEMORY), Floor(flops / self.teraflops[unit] / 1e6, unit)
        )


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    side = _GPU_SIDE if device.type == "cuda" else _CPU_SIDE
    moved = torch.randn(4, side, side, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(0))
    x, w = moved[:2]
    plain, flops = PLAIN_FORMATS[dtype], 2 * side**3
    # Negation stands for a copy, since a graph gives a real one to the copy engine, which is a fifth slower.
    calls: dict[str, Calls] = {MEMORY: [moved.neg], plain: [partial(F.linear, x, w)]}
    if device.type == "cpu":
        moved = torch.zeros(_CPU_MOVED, dtype=dtype, device=device)
        calls[MEMORY] = [moved.neg_]  # in place, since fresh memory costs page faults
    if scaled_mm.takes("fp8_e4m3", w):
        product = scaled_mm.product(quantize(x, "fp8_e4m3"), quantize(w, "fp8_e4m3"))
        calls |= {FP8: [product], "fast": [partial(product, use_fast_accum=True)]}
    times = time_side_by_side(calls, device, most_calls=4)
    teraflops = {plain: flops / times[plain] / 1e6}
    if FP8 in times:
        teraflops[FP8] = flops / min(times[FP8], times["fast"]) / 1e6
    return Limits(2 * moved.nbytes / times[MEMORY] / 1e6, teraflops)
