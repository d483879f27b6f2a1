import pytest
import torch
from helpers import operand, randn

import narrowcast as nc
from narrowcast.ops import step
from narrowcast.runtime import dispatch
from narrowcast.runtime.trace import KernelCall, tracing

aten = torch.ops.aten


def work_in(trace):
    return [
        event.entry.op if isinstance(event, KernelCall) else event.func
        for event in trace.events
        if isinstance(event, KernelCall) or not (event.allocates or event.is_view)
    ]


def test_ops_and_kernels_are_listed_in_order_even_where_a_call_has_a_replay():
    x, w = randn(4, 64), nc.prepare(operand("nvfp4", 64, 64))
    for _ in range(3):
        nc.linear(x, w)
    with tracing() as trace:
        y = nc.linear(x + 1, w).relu()
    assert work_in(trace) == [aten.add.Tensor, "linear", aten.relu.default]
    (kernel,) = trace.kernels
    assert kernel.is_only_steps
    assert kernel.call.x.data_ptr() == trace.ops[0].result.data_ptr()
    assert trace.ops[0].args[0] is x
    assert trace.ops[-1].result is y


def test_a_references_ops_are_not_the_codes_own():
    x, logits = randn(4, 64), randn(4, 8)
    with tracing() as trace:
        step.route(x, logits, step.Router(2, x.dtype))
    assert work_in(trace) == ["route"]
    assert trace.kernels[0].computes


def test_kernels_that_answer_an_op_are_not_listed_beside_it():
    x, w = randn(4, 64), nc.prepare(operand("nvfp4", 64, 64))
    with tracing() as trace, torch._C.DisableTorchFunctionSubclass():
        aten.mm.default(x, w.T)
    assert work_in(trace) == [aten.mm.default]
    assert [kernel.entry.op for kernel in trace.kernels] == ["linear"]


@pytest.mark.parametrize("torch_ops", [False, True])
def test_an_inner_trace_hides_its_block(torch_ops):
    x, w = randn(4, 64), nc.prepare(operand("nvfp4", 64, 64))
    with tracing() as outer:
        with tracing(torch_ops=torch_ops) as inner:
            nc.linear(x + 1, w)
        x.relu()
    assert work_in(outer) == [aten.relu.default]
    assert work_in(inner) == [aten.add.Tensor] * torch_ops + ["linear"]


def test_a_self_check_is_no_part_of_the_call_that_waits_for_it(fresh_stores, monkeypatch):
    x, w = randn(4, 64), nc.prepare(operand("nvfp4", 64, 64))
    monkeypatch.setattr(dispatch, "has_run", lambda *_: False)
    with tracing() as trace:
        nc.linear(x, w)
    assert work_in(trace) == ["linear"]
