"""Cold-cache timing: calls rotate over more weights than a cache holds, on a GPU inside CUDA graphs."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from narrowcast.formats.catalog import ceil_div

Calls = Sequence[Callable[[], object]]

_ROTATED_BYTES = 256 << 20
_MIN_CALLS = 16
_GRAPH_MICROSECONDS = 4000
_CPU_SAMPLE_MICROSECONDS = 20000
_EAGER_CALLS = 200  # too few to fill the launch queue, which would make the host wait
_LONG_CALLS = 5
_SAMPLES = 12  # two, three or four contenders then go through their orders equally often


def copies_for(nbytes: int) -> int:
    return max(2, min(24, ceil_div(_ROTATED_BYTES, nbytes)))


def calls_filling_a_graph(microseconds_a_call: float) -> int:
    """Long calls need few repeats; they also move so much data that none of it stays in L2."""
    return max(2, math.ceil(_GRAPH_MICROSECONDS / microseconds_a_call))


def time_side_by_side(
    contenders: Mapping[str, Calls], device: torch.device, most_calls: int | None = None
) -> dict[str, float]:
    """Median microseconds a call. Each of a contender's calls works on its own weights.

    Contenders take turns, since a card that has been working hard lowers its clock for whoever comes next.
    """
    if device.type != "cuda":
        return medians({name: _cpu_sampler(calls) for name, calls in contenders.items()})
    return medians({name: _graph_sampler(calls, most_calls) for name, calls in contenders.items()})


def time_on_host(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, layers: int = 1
) -> dict[str, float]:
    """Median microseconds until a call of that many layers returns, without waiting for a GPU to finish it."""
    repeats = _EAGER_CALLS // layers
    return medians({name: _host_sampler(call, device, repeats, waits=False) for name, call in contenders.items()})


def time_to_the_end(contenders: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Median microseconds a call, of several in a row: the host's time or the GPU's, whichever is longer."""
    return medians({name: _host_sampler(call, device, _LONG_CALLS, waits=True) for name, call in contenders.items()})


def medians(samplers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for order in itertools.islice(itertools.cycle(_balanced_orders(list(samplers))), _SAMPLES):
        for name in order:
            samples[name].append(samplers[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def _balanced_orders(names: list[str]) -> list[list[str]]:
    """Each name takes each place, and follows each other name, equally often (a Williams design)."""
    count = len(names)
    zigzag = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(count)]
    orders = [[names[(first + step) % count] for step in zigzag] for first in range(count)]
    return orders + [order[::-1] for order in orders] * (count % 2)


def _graph_sampler(calls: Calls, most_calls: int | None) -> Callable[[], float]:
    for call in calls[:most_calls]:
        call()
    torch.cuda.synchronize()
    sequence = (list(calls) * max(1, _MIN_CALLS // len(calls)))[:most_calls]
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
    """The median of a few calls, since another process may take a core for the length of any one."""
    turns = itertools.cycle(calls)

    def sample() -> float:
        times: list[float] = []
        while len(times) < len(calls) and sum(times) < _CPU_SAMPLE_MICROSECONDS:
            call, started = next(turns), time.perf_counter()
            call()
            times.append((time.perf_counter() - started) * 1e6)
        return statistics.median(times)

    return sample


def _host_sampler(call: Callable[[], object], device: torch.device, gpu_calls: int, waits: bool) -> Callable[[], float]:
    on_gpu = device.type == "cuda"
    repeats = gpu_calls if on_gpu else 1

    def sample() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        if on_gpu and waits:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1e6 / repeats

    return sample
