"""What a CPU's kernels are also held against: reading the same bytes, and the plain-PyTorch casts."""

from collections.abc import Iterator
from functools import partial

import torch

from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.timing import Calls, copies_for, time_side_by_side
from narrowcast.errors import NarrowcastError
from narrowcast.kernels.contract.specs.cast import quantize_call
from narrowcast.kernels.reference import casts as reference
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import stored_parts

PLAIN = "plain PyTorch"
FLOAT32 = "F.linear fp32"
FLOAT32_FROM_ROWS = 64  # from here on it can beat bf16, on a processor without bf16 instructions


def reading(nbytes: int) -> Calls:
    """Sums of so many bytes, in as many copies as a weight of that size gets."""
    return [torch.ones(nbytes // 4, dtype=torch.float32, device="cpu").sum for _ in range(copies_for(nbytes))]


def measure_quantize(case: Case, settings: Settings) -> Iterator[Cell]:
    def plain(x: torch.Tensor) -> list[torch.Tensor]:
        call = quantize_call("quantize", x, case.format, None, None, False)
        reference.quantize(call)
        return call.results

    for n, k in settings.shapes:
        x = torch.randn(n, k, generator=torch.Generator().manual_seed(0)).to(settings.device, settings.dtype)
        if not all(map(torch.equal, stored_parts(quantize(x, case.format)).tensors, plain(x))):
            raise NarrowcastError(f"{case.name}: the bytes differ from those of {PLAIN}")
        times = time_side_by_side({OURS: [partial(quantize, x, case.format)], PLAIN: [partial(plain, x)]}, x.device)
        yield case.cell(settings, n=n, k=k, m=n, microseconds=times, peers=[PLAIN])
