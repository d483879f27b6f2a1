"""Cold-cache timing: CUDA graphs that rotate over more weights than L2 holds."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from narrowcast.formats.catalog import ceil_div

Calls = Sequence[Callable[[], object]]

_ROTATED_BYTES = 256 << 20
_MIN_CALLS = 16
_SAMPLES = 7


def copies_for(nbytes: int) -> int:
    return max(2, min(24, ceil_div(_ROTATED_BYTES, nbytes)))


def time_side_by_side(contenders: Mapping[str, Calls], device: torch.device) -> dict[str, float]:
    """Median microseconds a call. Each of a contender's calls works on its own weights.

    Contenders take turns, since a card that has been working hard lowers its clock for whoever comes next.
    """
    samplers = {
        name: (_gpu_sampler if device.type == "cuda" else _cpu_sampler)(calls) for name, calls in contenders.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = list(samplers)
    for _ in range(_SAMPLES):
        for name in order:
            samples[name].append(samplers[name]())
        order.append(order.pop(0))
    return {name: statistics.median(values) for name, values in samples.items()}


def _gpu_sampler(calls: Calls) -> Callable[[], float]:
    for call in calls:
        call()
    torch.cuda.synchronize()
    sequence = list(calls) * max(1, _MIN_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in sequence:
            call()

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # so that the timed replay follows its own kind, and its launch is already queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(sequence)

    return sample


def _cpu_sampler(calls: Calls) -> Callable[[], float]:
    def sample() -> float:
        started = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - started) * 1e6

    return sample
