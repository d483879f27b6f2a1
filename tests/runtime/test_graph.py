import gc

import pytest
import torch
from helpers import assert_equal, needs_gpu, needs_hopper, offsets_of, operand, randn

import narrowcast as nc
from narrowcast.kernels.triton_backend import direct
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.runtime.graph import Graphs

CPU = torch.device("cpu")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_reads_new_values_through_our_kernels_and_torchs(device, mode):
    x, offsets, count = randn(4, 64, device=device), offsets_of([1, 3], device), torch.zeros((), device=device)
    w, experts = operand("nvfp4", 64, 64, device=device), operand("mxfp4", 2, 32, 64, device=device)
    order = torch.tensor([2, 0, 3, 1], device=device)

    def compute():
        count.add_(1)
        hidden = nc.linear(x.T.reshape(4, 64) + 1, w, activations="fp8_e4m3").float().sort().values
        return nc.grouped_linear(hidden[order].to(x.dtype), experts, offsets)

    with mode():
        expected = compute()
        result, replay = Graphs(torch.device(device)).capture(compute)
    assert_equal(result, expected)
    assert count.item() == 2
    x.copy_(randn(4, 64, seed=1))
    offsets.copy_(offsets_of([3, 1]))
    replay()
    assert count.item() == 3
    assert_equal(result, compute())


@each_device
def test_graphs_take_turns_and_come_and_go(device):
    graphs, w = Graphs(torch.device(device)), nc.prepare(operand("nvfp4", 64, 64, device=device))
    for _ in range(2):
        inputs = [randn(rows, 64, device=device) for rows in (1, 5, 3)]
        functions = [lambda x=x: nc.linear(nc.linear(x, w).relu(), w) for x in inputs]
        for function in functions:
            function()
        captured = list(map(graphs.capture, functions))
        for seed, at in enumerate((2, 0, 1, 0)):
            inputs[at].copy_(randn(*inputs[at].shape, seed=seed + 1))
            captured[at][1]()
            assert_equal(captured[at][0], functions[at]())
        del captured
        gc.collect()


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: (x + 1).unsqueeze_(0)],
    ids=["item", "mask", "nonzero", "shape in place"],
)
def test_what_a_cpu_cannot_repeat_still_runs_once(function):
    result, replay = Graphs(CPU).capture(lambda: function(randn(8)))
    assert replay is None
    torch.testing.assert_close(result, function(randn(8)))


def test_other_devices_have_no_graphs():
    assert Graphs(torch.device("meta")).capture(lambda: 7) == (7, None)


def test_kernels_are_counted_when_they_are_captured():
    x, w = randn(4, 64), nc.prepare(operand("nvfp4", 64, 64))
    with record_kernels() as used:
        _, replay = Graphs(CPU).capture(lambda: nc.linear(x, w))
        replay()
    assert used.total() == 1


@needs_hopper
def test_a_captured_matmul_keeps_its_blocks_apart_unless_it_follows_itself(fresh_stores, monkeypatch):
    x, w = randn(8, 64, device="cuda"), nc.prepare(operand("nvfp4", 64, 64, device="cuda"))
    launch, shared_bytes = direct._driver().cuLaunchKernelEx, []
    monkeypatch.setattr(
        direct._driver(),
        "cuLaunchKernelEx",
        lambda config, *rest: shared_bytes.append(config._obj.shared_bytes) or launch(config, *rest),
    )

    def twice():
        return nc.linear(nc.linear(x, w), w)

    expected = twice()
    assert_equal(Graphs(x.device).capture(twice)[0], expected)
    assert [each >= 114 << 10 for each in shared_bytes] == [True, False]
