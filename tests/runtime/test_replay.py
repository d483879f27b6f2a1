"""An eager call that repeats skips Python, and must still see every change in its operands."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    assert_equal,
    assert_linear_close,
    assert_same_parts,
    needs_gpu,
    needs_hopper,
    offsets_of,
    operand,
    randn,
)

import narrowcast as nc
from narrowcast.runtime import dispatch
from narrowcast.runtime.trace import tracing

pytestmark = needs_gpu


def without_replay(function, *args, **kwargs):
    with tracing(torch_ops=False):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("format", "activations", "grouped"),
    [("nvfp4", None, False), ("mxfp6_e2m3", None, False), ("mxfp8", "mxfp8", False), ("nvfp4", None, True)],
)
def test_a_replay_follows_new_operands(format, activations, grouped, monkeypatch):
    function, dispatched, run = nc.grouped_linear if grouped else nc.linear, [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *args: dispatched.append(args) or run(*args))
    for seed in range(5):
        w = nc.prepare(operand(format, *[2] * grouped, 256, 4096, device="cuda", seed=seed))
        x, bias = randn(3, 4096, device="cuda", seed=seed), randn(*w.shape[:-1], device="cuda", seed=seed)
        args = (x, w, *[offsets_of((seed % 3, 1), "cuda")] * grouped, bias, activations)
        expected = without_replay(function, *args)
        dispatched.clear()
        assert_equal(function(*args), expected)
    assert dispatched == []


@needs_hopper
@pytest.mark.parametrize("casts_first", [False, True])
@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "fp8_e4m3:row"])
def test_a_replay_may_end_in_scaled_mm(format, casts_first, monkeypatch):
    dispatched, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *args: dispatched.append(args) or run(*args))
    for seed in range(5):
        w, bias = operand(format, 256, 512, device="cuda", seed=seed), randn(256, device="cuda", seed=seed)
        x = operand("bf16" if casts_first else format, 1024, 512, device="cuda", seed=seed + 5)
        scale = torch.full((), 0.01 * (seed + 1), device="cuda") if casts_first and "tensor" in format else None
        options = {"activations": format if casts_first else None, "activation_scale": scale}
        with dispatch.record_kernels() as used:
            expected = without_replay(nc.linear, x, w, bias, **options)
        assert ("scaled_mm" if "tensor" in format else "hopper_fp8") in [entry.name for entry in used]
        dispatched.clear()
        assert_equal(nc.linear(x, w, bias, **options), expected)
    assert dispatched == []


def test_operands_that_differ_in_more_than_their_address():
    w, base = nc.prepare(operand("nvfp4", 256, 512, device="cuda")), randn(1024, 512, device="cuda")
    shorter = nc.prepare(operand("nvfp4", 240, 512, device="cuda"))  # the same number of strips
    for x, weight in 3 * [
        (base[:4], w),
        (base[:8:2], w),
        (base.flatten()[1:2049].view(4, 512), w),
        (base[:4], shorter),
    ]:
        assert_linear_close(nc.linear(x, weight), x, weight)


def test_operands_that_are_one_tensor_only_at_first():
    first, second = (operand("fp8_e4m3:row", 64, 128, device="cuda", seed=seed) for seed in range(2))
    for x in (first, first, first, second):
        assert_linear_close(nc.linear(x, first), x, first)


@pytest.mark.parametrize(("format", "scale"), [("mxfp8", None), ("nvfp4", None), ("nvfp4", (2,)), ("fp8_e4m3", ())])
def test_casts(format, scale):
    for seed in range(4):
        x = randn(2, 5, 256, device="cuda", seed=seed)
        given = None if scale is None else torch.full(scale, seed + 0.5)
        actual = nc.quantize(x, format, scale=None if scale is None else given.cuda())
        assert_same_parts(actual, nc.quantize(x.cpu(), format, scale=given))


def test_threads_on_their_own_streams():
    w = nc.prepare(operand("nvfp4", 256, 4096, device="cuda"))
    inputs = [randn(3, 4096, device="cuda", seed=seed) for seed in range(4)]
    expected = [without_replay(nc.linear, x, w) for x in inputs]
    torch.cuda.synchronize()

    def repeat(x, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(y, wanted) for y in [nc.linear(x, w) for _ in range(200)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, inputs, expected))


def test_calls_inside_a_capture_are_not_recorded(monkeypatch):
    """A kernel that has yet to check itself must still do so afterwards."""
    x, w = randn(11, 512, device="cuda"), nc.prepare(operand("nvfp4", 112, 512, device="cuda"))
    without_replay(nc.linear, x, w)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for _ in range(3):
            nc.linear(x, w)
    dispatched, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *args: dispatched.append(args) or run(*args))
    assert_linear_close(nc.linear(x, w), x, w)
    assert dispatched


def test_a_negated_view_is_not_taken_for_its_base():
    x, w, bias = randn(4, 512, device="cuda"), operand("nvfp4", 256, 512, device="cuda"), randn(256, device="cuda")
    for _ in range(3):
        nc.linear(x, w, bias), nc.quantize(x, "mxfp8")
    for _ in range(3):
        assert_linear_close(nc.linear(torch._neg_view(x), w, bias), -x, w, bias)
        assert_linear_close(nc.linear(x, w, torch._neg_view(bias)), x, w, -bias)
        assert_same_parts(nc.quantize(torch._neg_view(x), "mxfp8"), nc.quantize(-x, "mxfp8"))
