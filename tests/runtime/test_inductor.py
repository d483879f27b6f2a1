"""A compiled graph replays our ops without torch's dispatcher."""

import pytest
import torch
from helpers import assert_equal, randn

import narrowcast as nc
from narrowcast.runtime.dispatch import record_kernels

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_repeated_call_skips_the_dispatcher_and_follows_its_inputs(dynamic, device):
    weights = [nc.prepare(nc.quantize(randn(64, 64, device=device, seed=seed), "nvfp4")) for seed in range(2)]

    def function(x):
        return nc.linear(nc.linear(x, weights[0]), weights[1], epilogue="relu")

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for rows in (3, 5, 3) if dynamic else (3,):
        for seed in range(3):
            assert_equal(compiled(x := randn(rows, 64, device=device, seed=seed)), function(x))
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profiler as seen, record_kernels() as used:
        compiled(x)
    assert used.total() == 2
    assert not [event.name for event in seen.events() if event.name.startswith("narrowcast::")]
    unaligned = randn(3 * 64 + 1, device=device)[1:].view(3, 64)
    assert_equal(compiled(unaligned), function(unaligned))
