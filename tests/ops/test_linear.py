"""narrowcast.linear as users call it, on whichever kernel the table picks."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ALL_FORMATS,
    PLAIN_DTYPES,
    assert_equal,
    assert_linear_close,
    exact_values,
    needs_gpu,
    randn,
    relative_error,
)

import narrowcast as nc

SOME_FORMATS = ["nvfp4", "mxfp4", "mxfp6_e2m3", "fp8_e4m3:128x128"]


def weight(n, k, format, device, dtype=torch.bfloat16):
    return nc.prepare(nc.quantize(randn(n, k, dtype=dtype, device=device, seed=1), format))


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_format(format, device):
    x, w, bias = randn(2, 9, 512, device=device), weight(144, 512, format, device), randn(144, device=device)
    assert_linear_close(nc.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", PLAIN_DTYPES)
def test_every_activation_type(format, dtype, device):
    x, w = randn(33, 512, dtype=dtype, device=device), weight(144, 512, format, device)
    y = nc.linear(x, w)
    assert y.dtype == dtype
    assert_linear_close(y, x, w)


@pytest.mark.parametrize("format", SOME_FORMATS)
@pytest.mark.parametrize(("m", "k", "n"), [(512, 1368, 4096), (2, 3, 5), (7, 464, 1368), (0, 128, 64), (3, 0, 4)])
def test_ragged_shapes(format, m, k, n, device):
    x, w, bias = randn(m, k, device=device), weight(n, k, format, device), randn(n, device=device)
    assert_linear_close(nc.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("format", SOME_FORMATS)
def test_strided_input_gives_the_bits_of_its_copy(format, device):
    w, base, bias = weight(144, 512, format, device), randn(512, 1100, device=device), randn(288, device=device)[::2]
    for x in (base[:, :20].T, base[1:41:2, 3:515], base[:1, :512].expand(5, 512), base[0, 1:513], base[:4, :1024:2]):
        assert_equal(nc.linear(x, w, bias), nc.linear(x.clone(memory_format=torch.contiguous_format), w, bias.clone()))


def test_strided_weight_parts(device):
    q, x = nc.quantize(randn(288, 1024, device=device), "mxfp8"), randn(5, 512, device=device)
    w = nc.QTensor.from_parts("mxfp8", q.codes[::2, 512:], q.scales[::2, 16:])
    assert_linear_close(nc.linear(x, w), x, w)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3:row"])
@pytest.mark.parametrize("activations", ["nvfp4", "mxfp8", "mxfp6_e3m2", "fp8_e5m2:row", "fp8_e4m3:128x128"])
def test_quantized_activations(format, activations, device):
    x, w, bias = randn(2, 9, 512, device=device), weight(144, 512, format, device), randn(144, device=device)
    q = nc.quantize(x, activations)
    y = nc.linear(x, w, bias, activations=activations)
    assert_linear_close(y, q, w, bias)
    assert_equal(y, nc.linear(q, w, bias))


def test_static_activation_scale(device):
    x, w = randn(18, 512, device=device), weight(144, 512, "nvfp4", device)
    y = nc.linear(x, w, activations="nvfp4", activation_scale=1e-4)
    assert_linear_close(y, nc.quantize(x, "nvfp4", scale=1e-4), w)


def test_a_global_scale_for_each_row(device):
    scale = torch.linspace(0.001, 0.1, 144, device=device)
    w, x = nc.prepare(nc.quantize(randn(144, 512, device=device), "nvfp4", scale=scale)), randn(3, 512, device=device)
    assert_linear_close(nc.linear(x, w), x, w)


def test_bits_after_the_last_code_are_ignored(device):
    codes, scales = torch.full((2, 2), 0x22, dtype=torch.uint8), torch.full((2, 1), 127, dtype=torch.uint8)
    q = nc.QTensor.from_parts("mxfp4", codes, scales, shape=(2, 3)).to(device)
    assert nc.linear(q, q).tolist() == nc.linear(q.dequantize(), nc.prepare(q)).tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(
    ("scale", "global_scale", "dtype", "expected"),
    [(0x01, 1.0, torch.bfloat16, 0.375), (0x7E, 2.0**-10, torch.float16, 84), (0x00, 1.0, torch.bfloat16, 0)],
)
def test_nvfp4_scales_at_their_ends(scale, global_scale, dtype, expected, prepared, device):
    codes, scales = torch.full((16, 16), 0x77, dtype=torch.uint8), torch.full((16, 2), scale, dtype=torch.uint8)
    w = nc.QTensor.from_parts("nvfp4", codes, scales, global_scale).to(device)
    y = nc.linear(torch.ones(1, 32, dtype=dtype, device=device), nc.prepare(w) if prepared else w)
    assert y.tolist() == [[expected] * 16]


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_e8m0_scales_at_their_ends(prepared, dtype, device):
    scales = torch.tensor([0x00, 0x7F, 0x86, 0xFE, 0xFF], dtype=torch.uint8)[:, None]
    w = nc.QTensor.from_parts("mxfp4", torch.full((5, 16), 0x22, dtype=torch.uint8), scales).to(device)
    x = torch.eye(32, dtype=dtype, device=device)[:1]
    y = nc.linear(x, nc.prepare(w) if prepared else w, out_dtype=torch.float32)
    assert_equal(y[0], torch.tensor([2.0**-127, 1, 128, 2.0**127, math.nan]))


@pytest.mark.parametrize("format", SOME_FORMATS)
@pytest.mark.parametrize("fill", [0x7F, 0xFF])
def test_old_memory_does_not_matter(format, fill, device, monkeypatch):
    def run():
        w = weight(48, 80, format, device)
        inputs = [randn(m, 80, device=device) for m in (1, 31, 33, 129)]
        scales = [nc.swizzle_scales(w.scales).view(torch.uint8)] if w.scales.element_size() == 1 else []
        return [w.codes, *scales, *(nc.quantize(x, format).codes for x in inputs), *(nc.linear(x, w) for x in inputs)]

    def dirty_empty(self, *args, **kwargs):
        out = new_empty(self, *args, **kwargs)
        out.untyped_storage().fill_(fill)
        return out

    clean, new_empty = run(), torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", dirty_empty)
    for actual, expected in zip(run(), clean, strict=True):
        assert not actual.isnan().any()
        assert_equal(actual, expected)


def test_a_nan_stays_in_its_row(device):
    x, w = randn(5, 512, device=device), weight(144, 512, "nvfp4", device)
    x[2, 7] = math.nan
    assert nc.linear(x, w).isnan().sum(1).tolist() == [0, 0, 144, 0, 0]


def test_torch_functions_reach_it(device):
    x, w, bias = randn(4, 512, device=device), weight(144, 512, "nvfp4", device), randn(144, device=device)
    assert_equal(F.linear(x, w, bias), nc.linear(x, w, bias))
    assert_equal(torch.addmm(bias, x, w.t()), nc.linear(x, w, bias))
    assert_equal(x @ w.T, nc.linear(x, w))
    assert_equal(w @ x.T, nc.linear(x, w).T)


def test_autocast_sets_the_input_type_but_sums_stay_float32(device):
    x, w = randn(4, 512, dtype=torch.float32, device=device), weight(144, 512, "nvfp4", device)
    with torch.autocast(device.type, torch.bfloat16):
        y = nc.linear(x, w)
    assert_equal(y, nc.linear(x.bfloat16(), w))


@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_gradients_pass_a_frozen_weight(activations):
    x, bias = randn(2, 3, 64, dtype=torch.float32).requires_grad_(), torch.zeros(8, requires_grad=True)
    w, grad = weight(8, 64, "nvfp4", "cpu"), randn(2, 3, 8, dtype=torch.float32)
    nc.linear(x, w, bias, activations).backward(grad)
    assert relative_error(x.grad, grad @ w.dequantize(torch.float32)) < 1e-6
    assert relative_error(bias.grad, grad.sum((0, 1))) < 1e-6


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_e4m3:row"])
def test_fake_ops_agree_with_the_real_ones(format):
    x, ops = randn(3, 70), torch.ops.narrowcast
    w = nc.quantize(randn(5, 70), format)
    parts = (w._codes, w._scales, w._global_scale, w.format, "canonical", [5, 70])
    torch.library.opcheck(ops.quantize, (x, w.format, None, None, False))
    torch.library.opcheck(ops.quantize_both, (x, w.format, None, None, format == "mxfp8"))
    torch.library.opcheck(ops.silu_mul_quantize, (x, x * 2, None, w.format, None, None, False))
    torch.library.opcheck(ops.rms_norm_quantize, (x, x * 2, x[0], 1e-6, True, [3, 1, -1], w.format, None, None, False))
    torch.library.opcheck(ops.dequantize, (*parts, torch.float32))
    torch.library.opcheck(ops.linear, (x, None, None, None, *parts, None, torch.bfloat16))
    torch.library.opcheck(ops.linear_quantize, ("nvfp4", torch.ones(1), x, *[None] * 3, *parts, None, torch.bfloat16))
    torch.library.opcheck(ops.input_gradient, (randn(2, 3, 5), None, *parts))


@needs_gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_graphs_replay_together_on_several_streams(format, activations):
    w = weight(1024, 8192, format, "cuda")  # few tiles and a long K, so Hopper splits it
    inputs, graphs, outputs = [randn(8, 8192, device="cuda", seed=seed) for seed in range(4)], [], []
    nc.linear(inputs[0], w, activations=activations)
    for x in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append([nc.linear(x, w, activations=activations) for _ in range(8)])
    expected = [nc.linear(x.mul_(2), w, activations=activations) for x in inputs]
    torch.cuda.synchronize()
    streams, eager = [torch.cuda.Stream() for _ in inputs], []
    for _ in range(10):
        for stream, graph, x in zip(streams, graphs, inputs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                eager.append(nc.linear(x, w, activations=activations))
    torch.cuda.synchronize()
    for index, want in enumerate(expected):
        assert all(torch.equal(y, want) for y in outputs[index] + eager[index::4])


@needs_gpu
@pytest.mark.parametrize(("format", "first"), [("nvfp4", 3), ("mxfp8", 3), ("fp8_e5m2", 2048)])
def test_a_new_m_compiles_nothing(format, first, monkeypatch):
    import triton

    w, x = weight(1536, 512, format, "cuda"), randn(2048, 512, device="cuda")
    x = nc.quantize(x, "fp8_e4m3") if format == "fp8_e5m2" else x  # which many rows send to torch
    expected = (exact_values(x) @ exact_values(w).T).float()
    nc.linear(x[:first], w)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    errors = [(nc.linear(x[:m], w) - expected[:m]).norm() / expected[:m].norm() for m in range(1, 2049)]
    assert compiled == []
    assert torch.stack(errors).max() < 3e-3


W = nc.quantize(randn(8, 32), "nvfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nc.linear(randn(2, 31), W), r"x is \(2, 31\) and w is \(8, 32\)"),
        (lambda: nc.linear(randn(2, 32), randn(8, 32)), "w must be a QTensor"),
        (lambda: nc.linear(randn(2, 8), W.t()), "w has dim -2"),
        (lambda: nc.linear(randn(2, 32).to("meta"), W), "x is on meta, but w is on cpu"),
        (lambda: nc.linear(randn(2, 32).double(), W), "float64"),
        (lambda: nc.linear(randn(2, 32), W, randn(7)), r"bias must have shape \(8,\)"),
        (lambda: nc.linear(randn(2, 32), W, activations="fp3"), "unknown format"),
        (lambda: nc.linear(W, W, activations="nvfp4"), "already nvfp4"),
        (lambda: nc.linear(randn(2, 32), W, activation_scale=1.0), "needs `activations`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        call()
