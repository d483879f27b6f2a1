"""The CPU kernels as part of a process: its threads, its children, its memory and its compiler."""

import ctypes
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_sets import CPU, run_on, with_sets
from helpers import assert_close, assert_linear_close, exact_values, linear_call, operand, randn, script_environment
from torch.profiler import profile

import narrowcast as nc
from narrowcast.errors import ArgumentError
from narrowcast.kernels.contract.specs.cast import quantize_call
from narrowcast.kernels.contract.specs.dequantize import DequantizeCall
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.cpu import backend
from narrowcast.runtime import dispatch
from narrowcast.tensor import stored_parts, wrap

pytestmark = pytest.mark.skipif(not CPU.features, reason="this processor runs the reference")


def test_supports_names_the_kernel_that_runs_also_in_a_replay():
    x, w = randn(2, 64), operand("nvfp4", 8, 64)
    with dispatch.record_kernels() as used:
        for _ in range(4):
            assert_linear_close(nc.linear(x := x + 1, w), x, w)
    answer = nc.supports("linear", "nvfp4", target="cpu")
    assert answer.level == "emulated"
    assert {entry.name: count for entry, count in used.items() if entry.op == "linear"} == {answer.kernel: 4}


def test_a_repeated_call_skips_the_dispatch_and_a_grouped_one_follows_its_offsets(monkeypatch):
    x, w, experts = randn(4, 64), operand("mxfp4", 8, 64), operand("mxfp4", 2, 8, 64)
    for end in (4, 4, 4, 0, 1):
        y = nc.grouped_linear(x, experts, torch.tensor([end, 4], dtype=torch.int32))
        assert_close(y, torch.cat([nc.linear(x, experts[0])[:end], nc.linear(x, experts[1])[end:]]).double())
    expected, *_ = (nc.linear(x, w) for _ in range(3))
    monkeypatch.setattr(dispatch, "run", None)
    assert torch.equal(nc.linear(x.clone(), w.clone()), expected)


def test_without_a_compiler_the_reference_runs_and_supports_says_why(monkeypatch, fresh_stores):
    monkeypatch.setattr(backend, "_installed", lambda: None)
    answer, x, w = nc.supports("linear", "nvfp4", target="cpu"), randn(2, 64), operand("nvfp4", 8, 64)
    assert answer.level == "reference"
    assert "it is not installed" in answer.reason
    assert_linear_close(nc.linear(x, w), x, w)


def test_an_unknown_processor_gets_the_reference(monkeypatch, fresh_stores):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    answer = nc.supports("quantize", "nvfp4", target="cpu")
    assert answer.level == "reference"
    assert "none of the instruction sets" in answer.reason


def test_python_threads_do_not_disturb_each_other():
    w, xs = operand("nvfp4", 256, 1024), [randn(m, 1024) for m in (1, 5, 50, 64)]
    expected = [nc.linear(x, w) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda x, y: all(torch.equal(nc.linear(x, w), y) for _ in range(20)), xs, expected))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")
def test_a_forked_child_runs_old_kernels_and_compiles_new_ones():
    script = """
import os, signal, sys, torch, narrowcast as nc
from narrowcast.errors import ArgumentError
torch.set_num_threads(2)
x, w = torch.randn(3, 1024).bfloat16(), nc.quantize(torch.randn(512, 1024), "mxfp4")
expected, *_ = (nc.linear(x, w) for _ in range(3))
assert "torch._dynamo" not in sys.modules  # recording a replay must not wait a second for it
if os.fork() == 0:
    signal.alarm(120)
    os._exit(not (torch.equal(nc.linear(x, w), expected) and w.dequantize().shape == w.shape))
assert os.wait()[1] == 0 and torch.equal(nc.linear(x, w), expected)
"""
    environment = script_environment() | {"OMP_WAIT_POLICY": "passive"}  # spinning is slow beside other tests
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_ctrl_c_during_a_compile_leaves_a_process_that_works():
    script = """
import gc, torch, narrowcast as nc
from unittest import mock

def interrupted():
    with mock.patch("llvmlite.binding.create_pass_builder", side_effect=KeyboardInterrupt):
        try:
            nc.quantize(torch.ones(4, 64), "nvfp4")
        except KeyboardInterrupt as error:
            kept = error  # a cycle through this frame, as a notebook's traceback makes
    return kept is not None

assert interrupted()
gc.collect()
assert nc.quantize(torch.ones(4, 64), "nvfp4").dequantize().allclose(torch.ones(4, 64))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=script_environment())


def test_neither_pass_widens_the_whole_weight():
    x, w = randn(50, 1024).requires_grad_(), operand("nvfp4", 1024, 1024)
    torch.autograd.grad(nc.linear(x, w).sum(), x)  # a kernel's self-check does widen its sample
    with profile(profile_memory=True) as profiled:
        nc.linear(x, w).backward(gradient := randn(50, 1024, seed=1))
        assert torch.equal(gradient @ w, x.grad)
    assert 0 < max(event.self_cpu_memory_usage for event in profiled.events()) < w.nbytes
    assert_close(x.grad, gradient.double() @ exact_values(w))


def test_parts_too_small_for_their_shape_are_refused():
    parts = stored_parts(operand("nvfp4", 8, 64))
    with pytest.raises(ArgumentError, match=r"not those of nvfp4 values of shape \(80, 64\)"):
        nc.linear(randn(1, 64), wrap(parts._replace(shape=(80, 64)), -1, torch.bfloat16))


def before_a_guard_page(tensor):
    """A copy whose next byte can be neither read nor written."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    page = ctypes.c_void_p(memory.data_ptr() + size)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@with_sets(["nvfp4", "mxfp6_e2m3", "mxfp8", "fp8_e4m3:row", "fp8_e4m3:128x128"])
def test_no_kernel_touches_a_byte_past_its_tensors(format, name):
    n, k, guarded = 7, 131, before_a_guard_page
    parts = stored_parts(operand(format, n, k)).map(guarded)
    w = wrap(parts, -1, torch.bfloat16)
    for m in (1, 3, 45):
        call = linear_call(guarded(randn(m, k)), w, guarded(randn(n)), torch.bfloat16)
        call.out = guarded(call.out)
        assert_linear_close(run_on(name, call).out, call.x, w, call.bias)
    if name in ("amx", "avx512_bf16"):
        return
    gradient = run_on(name, InputGradientCall(call.out, parts, None, guarded(randn(45, k)))).out
    assert_close(gradient, call.out.double() @ exact_values(w))
    cast = quantize_call(
        "quantize", run_on(name, DequantizeCall(parts, guarded(randn(n, k)))).out, format, None, None, False
    )
    cast.out = cast.out.map(guarded)
    assert_close(wrap(run_on(name, cast).out, -1, torch.bfloat16).dequantize(), exact_values(w), 0.1)
