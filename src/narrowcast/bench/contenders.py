"""What the suites share: random operands, and the contest between libraries that multiply them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from narrowcast.bench import cpu
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS
from narrowcast.bench.limits import FP8, MEMORY, Floor
from narrowcast.bench.timing import calls_filling_a_graph, copies_for, time_side_by_side
from narrowcast.ops.prepare import prepare
from narrowcast.ops.quantize import quantize
from narrowcast.tensor import QTensor

_OUR_TOLERANCE = 3e-3
_PEER_TOLERANCE = 1e-2  # peers may add split sums in bf16
_FP8_PEER_TOLERANCE = 5e-2  # and may leave a whole row's sum in the FP8 tensor cores' short accumulator
_8_BIT_TOLERANCE = 5e-2  # from the exact product. Rounding two normal operands to e4m3 costs 3.7e-2


class Contender(NamedTuple):
    calls: Sequence[Callable[[], Tensor]]  # each with its own copy of the weight
    expected: Tensor  # the float32 product of the operands that it was given


class Activations(NamedTuple):
    plain: Tensor
    given: Tensor  # what a timed call takes: `plain`, or a QTensor where the cast is not timed
    values: Tensor  # what is multiplied in the end, in float32


def dense_name(device: torch.device) -> str:
    return "F.linear" if device.type != "cuda" else "hipBLAS" if torch.version.hip else "cuBLAS"


def random_source(settings: Settings) -> Callable[..., Tensor]:
    generator = torch.Generator(settings.device).manual_seed(0)
    return partial(torch.randn, dtype=settings.dtype, device=settings.device, generator=generator)


def activations_for(case: Case, x: Tensor) -> Activations:
    if case.activations is None:
        return Activations(x, x, x.float())
    q = quantize(x, case.activations)
    if not case.cast_is_timed:
        return Activations(x, q, q.dequantize(torch.float32))
    # Libraries break ties differently. Values on the format's grid are far from any, so all casts give the same codes.
    x = q.dequantize()
    return Activations(x, x, quantize(x, case.activations).dequantize(torch.float32))


_Weight = TypeVar("_Weight", bound=Tensor)


def rotation(weight: _Weight) -> list[_Weight]:
    return [weight, *(cast(_Weight, weight.clone()) for _ in range(copies_for(weight.nbytes) - 1))]


def our_weights(case: Case, settings: Settings, w: QTensor) -> list[QTensor]:
    return rotation(prepare(w, case.activations) if settings.prepared else w)


def checked(case: Case, field: Mapping[str, Contender]) -> dict[str, Any]:
    """A cell's `peers`, `errors` and `wrong`."""
    peer_tolerance = _FP8_PEER_TOLERANCE if (case.activations or "").startswith("fp8") else _PEER_TOLERANCE
    errors = {name: ((calls[-1]() - y).norm() / y.norm()).item() for name, (calls, y) in field.items()}
    our_tolerance = peer_tolerance if case.fast_accumulation else _OUR_TOLERANCE
    our_tolerance = _8_BIT_TOLERANCE if case.compute else our_tolerance
    rivals = [name for name in field if name != OURS]
    return {
        "peers": [name for name in rivals if name in case.peers] or rivals,
        "errors": {name: error if math.isfinite(error) else None for name, error in errors.items()},
        "wrong": [
            name for name, error in errors.items() if not error < (our_tolerance if name == OURS else peer_tolerance)
        ],
    }


def contest(case: Case, settings: Settings, field: Mapping[str, Contender], nbytes_read: int, k: int) -> dict[str, Any]:
    """A cell's measured fields, for products whose operands take `nbytes_read` and whose sums are `k` long."""
    verdict, outputs = checked(case, field), field[OURS].expected.numel()
    nbytes = nbytes_read + outputs * settings.dtype.itemsize
    floor = settings.limits.floor(nbytes, 2 * outputs * k, settings.dtype, FP8 if case.compute else case.activations)
    calls = {name: contender.calls for name, contender in field.items()}
    if settings.device.type == "cpu":  # how fast its memory is depends on the size, and on what else the machine does
        times = time_side_by_side(calls | {MEMORY: cpu.reading(nbytes)}, settings.device)
        arithmetic = settings.limits.floor(0, 2 * outputs * k, settings.dtype, case.activations)
        floor = max(Floor(times.pop(MEMORY), MEMORY), arithmetic)
    else:
        times = time_side_by_side(calls, settings.device, calls_filling_a_graph(floor.microseconds))
    return verdict | {"microseconds": times, "limit": floor.limit, "share_of_limit": floor.microseconds / times[OURS]}
