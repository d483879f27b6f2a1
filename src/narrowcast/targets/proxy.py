"""NARROWCAST_TARGET: a GPU runs the kernels of a lesser chip, to test and time them where that chip is absent."""

import os
from dataclasses import replace

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.targets.architectures import parse_architectures
from narrowcast.targets.chips import GPU_TARGETS, TARGETS, Feature, Target

VARIABLE = "NARROWCAST_TARGET"
# Triton compiles for the real chip, and takes its best matrix instruction unless one of these is set.
_TRITON_SWITCHES: dict[Feature, str] = {"wgmma": "DISABLE_MMA_V3", "tcgen05": "DISABLE_MMA_V5"}


def posing_as(asked: str, real: Target) -> Target:
    """The chip that is asked for, with the real one's count of processors."""
    wanted = _listed_gpu(asked)
    if wanted.name == real.name:
        return real
    wanted = wanted.without("pdl")
    obstacles = [f"lacks {feature}" for feature in sorted(wanted.features - real.features)]
    if wanted.shared_kib > real.shared_kib:
        obstacles.append(f"has {real.shared_kib} KiB of shared memory, not {wanted.shared_kib}")
    if wanted.warp_size != real.warp_size:
        obstacles.append(f"has warps of {real.warp_size} threads, not {wanted.warp_size}")
    if obstacles:
        raise UnsupportedError(f"{VARIABLE}={asked} cannot run on this {real.name}, which {', '.join(obstacles)}")
    for feature, switch in _TRITON_SWITCHES.items():
        if real.has(feature) and not wanted.has(feature):
            os.environ[switch] = "1"
    return replace(wanted, processors=real.processors, runs_on=real.name)


def _listed_gpu(asked: str) -> Target:
    problem = f"{VARIABLE}={asked} must name one of {', '.join(GPU_TARGETS)}"
    try:
        names = parse_architectures(asked)
    except ArgumentError as error:
        raise ArgumentError(problem) from error
    if len(names) != 1 or names[0] not in GPU_TARGETS:
        raise ArgumentError(problem)
    return TARGETS[names[0]]
