"""The kernel that sorts rows by experts that are already chosen, and its twin."""

import pytest
import torch
from helpers import KERNEL_DEVICE, assert_equal, needs_gpu, randn, runs_kernels
from test_step_kernels import CPU, NAME, run, run_twin

from narrowcast.kernels.contract.specs import sample_call
from narrowcast.kernels.contract.specs.deal import DealVariant
from narrowcast.ops import step


@runs_kernels
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "is_mapped"),
    [(1, 1, 3, False), (2, 3, 20, True), (7, 2, 4, True), pytest.param(300, 8, 9, False, marks=needs_gpu)],
)
def test_the_kernel_gives_the_twins_bytes(tokens, top_k, experts, is_mapped):
    variant = DealVariant("deal", (NAME,), 40, top_k, experts, is_mapped)
    call, expected = (sample_call(variant, tokens, device) for device in (torch.device(KERNEL_DEVICE), CPU))
    for actual, wanted in zip(run(call).results, run_twin(expected).results, strict=True):
        assert_equal(actual.cpu(), wanted)


def test_padding_and_another_devices_experts_come_last(device):
    x, chosen = randn(3, 8, device=device), torch.tensor([[3, 0], [-1, -1], [1, 3]], device=device)
    expert_map = torch.tensor([-1, 0, -1, 1], dtype=torch.int32, device=device)
    routing = step.deal(x, chosen, torch.ones_like(chosen), 2, expert_map)
    assert routing.experts.tolist() == [0, 1, 1, 2, 2, 2]
    assert routing.offsets.tolist() == [1, 3]
    assert routing.slots.tolist() == [[1, 3], [4, 5], [0, 2]]
    assert_equal(routing.rows, x[[2, 0, 2, 0, 1, 1]])


@pytest.mark.parametrize("tokens", [5, 1100])
def test_it_deals_as_route_does(tokens, device):
    x, logits = randn(tokens, 16, device=device), randn(tokens, 12, dtype=torch.float32, device=device)
    routed = step.route(x, logits, step.Router(3, torch.float32))
    for actual, wanted in zip(step.deal(x, routed.experts[routed.slots], routed.weights, 12), routed, strict=True):
        assert_equal(actual, wanted)
