"""Layers that share an input cast it once, and only where that cannot change a result."""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import assert_equal, randn
from torch import nn

import narrowcast as nc
from narrowcast.compat.torch_internals import is_sealed
from narrowcast.ops import shared_cast
from narrowcast.runtime.dispatch import record_kernels

FP8 = "fp8_e4m3:row"


def make_layers(device="cpu", formats=("nvfp4",) * 3, activations=FP8, compute=None):
    torch.manual_seed(0)
    layers = [nn.Linear(128, 64, device=device, dtype=torch.bfloat16).requires_grad_(False) for _ in formats]
    return [nc.quantize_model(*pair, activations, compute=compute) for pair in zip(layers, formats, strict=True)]


def alone(layer, x):
    scale = layer.activation_scale
    return nc.linear(x, layer.weight, layer.bias, layer.activations, activation_scale=scale, compute=layer.compute)


def check_pass(layers, x):
    for layer in layers:
        assert_equal(layer(x), alone(layer, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("activations", "compute"), [(FP8, None), ("nvfp4", None), (None, "fp8"), (None, "int8")])
def test_later_passes_cast_once(activations, compute, mode, device, monkeypatch):
    monkeypatch.setattr(shared_cast, "_followed", set())  # new layers may have the ids of earlier ones
    layers, counts = make_layers(device, activations=activations, compute=compute), []
    for seed in range(4):  # the last is replayed
        with mode(), record_kernels() as used:
            x = randn(2, 64 if device.type == "cpu" else 512, 128, device=device, seed=seed)
            outputs = [layer(x) for layer in layers]
        counts.append(sum(count for entry, count in used.items() if entry.op in ("quantize", "recast")))
        for layer, output in zip(layers, outputs, strict=True):
            assert_equal(output, alone(layer, x))
    assert [count - 3 * bool(compute) for count in counts] == [3, 1, 1, 1]  # `compute` recasts each weight too


def test_a_weight_that_wants_another_cast_makes_its_own():
    layers = make_layers(formats=("nvfp4", "fp8_e4m3:128x128", "nvfp4"), activations=None, compute="fp8")
    for rows in (128, 128, 3):
        check_pass(layers, randn(rows, 128))


WRITES = {
    "in place": lambda x: x.neg_,
    "through a view": lambda x: x[1].neg_,
    "through NumPy": lambda x: partial(x.numpy().fill, 2),
    "through .data": lambda x: lambda: x.data.neg_(),
    "through an older .data": lambda x: x.data.neg_,
    "by a kernel": lambda x: lambda: ctypes.memset(x.data_ptr(), 0, 64),
    "through DLPack": lambda x: lambda: torch.from_dlpack(x).neg_(),
    "by another process": lambda x: partial(ctypes.memset, x.share_memory_().data_ptr(), 0, 64),
    "new data": lambda x: lambda: setattr(x, "data", -x),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_two_layers_is_seen(write, mode):
    first, second, _ = make_layers()
    with mode():
        check_pass([first, second], randn(4, 128, dtype=torch.float32))
        x = randn(4, 128, dtype=torch.float32, seed=1)
        change = WRITES[write](x)
        first(x)
        change()
        check_pass([second], x)


def test_a_write_to_a_shared_scale_is_seen(device):
    layers = make_layers(device, activations="fp8_e4m3:tensor")
    scale, x = torch.tensor(0.01, device=device), randn(4, 128, device=device)
    for layer in layers:
        layer.activation_scale = scale
    check_pass(layers, x)
    layers[0](x)
    scale.data.mul_(3)
    check_pass(layers[1:], x)


def test_an_input_keeps_its_memory_and_is_left_unsealed(device):
    layers, x = make_layers(device), randn(4, 128, device=device)
    address = x.data_ptr()
    check_pass(layers, x)
    layers[0](x)
    assert is_sealed(x)
    layers[1](-x)
    assert not is_sealed(x)
    assert x.data_ptr() == address


def test_each_pass_casts_anew_even_if_torch_saw_no_write():
    layers, x = make_layers(), randn(4, 128)
    address = x.data_ptr()
    for _ in range(3):
        check_pass(layers, x)
        ctypes.memmove(address, address + 256, 256)  # as a CUDA graph would


def test_static_scales_that_differ_are_not_shared():
    layers = make_layers(activations="fp8_e4m3:tensor")
    for layer, scale in zip(layers, (0.01, 0.03, 0.03), strict=True):
        layer.activation_scale = torch.tensor(scale)
    for _ in range(2):
        check_pass(layers, randn(4, 128))


def test_no_cast_outlives_its_group_or_its_input():
    layers, inputs = make_layers(), []
    check_pass(layers, randn(4, 128))
    for finish in (lambda: check_pass(layers[1:], inputs[0]), inputs.clear):
        inputs[:] = [randn(4, 128)]
        layers[0](inputs[0])
        codes = weakref.ref(shared_cast._thread.group.kept[0].parts[0])
        finish()
        assert codes() is None


def test_threads_share_nothing():
    layers, x = make_layers(), randn(4, 128)
    check_pass(layers, x)
    layers[0](x)
    x.data.neg_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_pass, layers[1:], x).result()
