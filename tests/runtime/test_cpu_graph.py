import torch
from helpers import assert_equal, offsets_of, operand, randn

import narrowcast as nc
from narrowcast.runtime.cpu_graph import CpuGraph


def test_a_replay_reads_new_values_through_our_kernels_and_torchs():
    x, offsets, count = randn(4, 64), offsets_of([1, 3]), torch.zeros(())
    w, experts = operand("nvfp4", 64, 64), operand("mxfp4", 2, 32, 64)

    def compute():
        hidden = nc.linear(x[:, :64] + 1, w, activations="fp8_e4m3").sort().values
        return nc.grouped_linear(hidden, experts, offsets)

    compute()
    graph = CpuGraph()
    with graph.capturing():
        result = compute()
        count.add_(1)
    assert_equal(result, compute())
    x.copy_(randn(4, 64, seed=1))
    offsets.copy_(offsets_of([3, 1]))
    graph.replay()
    assert_equal(result, compute())
    assert (graph.is_whole, count.item()) == (True, 2)


def test_reading_a_value_is_noticed():
    graph = CpuGraph()
    with graph.capturing():
        randn(1).item()
    assert not graph.is_whole
