"""quantize_both, swizzled output, the mse rule and the fused ops, as users call them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ALL_FORMATS,
    assert_equal,
    assert_linear_close,
    assert_same_parts,
    golden,
    needs_gpu,
    randn,
    raw,
    relative_error,
)

import narrowcast as nc
from narrowcast.kernels.contract.step_operands import Norm
from narrowcast.ops.step import add_rms_norm

SOME_FORMATS = ["fp8_e4m3", "fp8_e4m3:row", "mxfp8", "nvfp4"]


def llama_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def assert_as_unfused(q, values, format, **options):
    expected = nc.quantize(values, format, **options)
    assert (q.format, q.shape, q.dtype) == (expected.format, expected.shape, expected.dtype)
    if q.device.type == "cpu":
        assert_same_parts(q, expected)
    else:
        assert (q.codes != expected.codes).float().mean() < 2e-3
        assert relative_error(q.dequantize(torch.float32), expected.dequantize(torch.float32)) < 1e-2


@pytest.mark.parametrize("format", SOME_FORMATS)
def test_both_directions(format, device):
    x = randn(2, 133, 77, device=device)
    rows, cols = nc.quantize_both(x, format)
    assert_same_parts(rows, nc.quantize(x, format))
    assert_same_parts(cols, nc.quantize(x, format, dim=-2))
    assert cols.block_dim == -2


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_swizzled_output_is_an_ordinary_qtensor(format, device):
    x = randn(144, 512, device=device)
    q, plain = nc.quantize(x, format, swizzle=True), nc.quantize(x, format)
    assert q.swizzled_scales.data_ptr() == q.swizzled_scales.data_ptr() == q._scales.data_ptr()
    assert_equal(raw(q.swizzled_scales), raw(nc.swizzle_scales(plain.scales)))
    for each in (q, q.cpu(), nc.prepare(q), q.clone().copy_(plain)):
        assert_same_parts(each, plain)
    assert_equal(q.dequantize(), plain.dequantize())
    assert_linear_close(nc.linear(q, q), plain, plain)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8"])
def test_mse_is_never_worse_in_any_block(format):
    x = torch.cat([golden("inputs")["smollm2"], randn(64, 256) / 4]).float()
    block = 16 if format == "nvfp4" else 32
    default, searched = (
        (nc.quantize(x, format, scale_rule=rule).dequantize() - x).square().unflatten(-1, (-1, block)).sum(-1)
        for rule in (None, "mse")
    )
    assert (searched <= default * 1.01).all()
    assert searched.sum() <= default.sum() * (0.8 if format == "nvfp4" else 1)


def test_a_model_takes_a_scale_rule():
    layer = torch.nn.Linear(64, 8)
    expected = nc.quantize(layer.weight, "nvfp4", scale_rule="mse")
    assert_same_parts(nc.quantize_model(layer, "nvfp4", scale_rule="mse").weight, expected)


@pytest.mark.parametrize("format", SOME_FORMATS)
@pytest.mark.parametrize("scale", [None, 0.02])
def test_fused_equals_unfused(format, scale, device):
    options = {"scale": None if format == "mxfp8" else scale}
    x, residual, weight = (
        randn(2, 70, 1056, device=device),
        randn(2, 70, 1056, device=device, seed=1),
        randn(1056, device=device),
    )
    gate, up = x.chunk(2, -1)
    assert_as_unfused(nc.silu_mul_quantize(x, format, **options), F.silu(gate) * up, format, **options)
    assert_as_unfused(nc.rms_norm_quantize(x, weight, format, **options), llama_norm(x, weight), format, **options)
    q, summed = nc.rms_norm_quantize(x, weight, format, eps=0.5, residual=residual, **options)
    assert_equal(summed, x + residual)
    assert_as_unfused(q, llama_norm(x + residual, weight, 0.5), format, **options)


@needs_gpu
@pytest.mark.parametrize("format", ["fp8_e4m3:row", "nvfp4"])
@pytest.mark.parametrize("k", [128, 1008, 5120])
def test_in_float32_a_fused_norm_gives_the_bytes_of_a_steps_norm_and_a_cast(format, k):
    x, residual = (randn(300, k, dtype=torch.float32, device="cuda", seed=seed) for seed in (0, 1))
    weight = randn(k, dtype=torch.float32, device="cuda", seed=2)
    normed, _ = add_rms_norm(x, residual, Norm(weight, 1e-6, "llama"))
    fused, _ = nc.rms_norm_quantize(x, weight, format, eps=1e-6, residual=residual)
    assert_same_parts(fused, nc.quantize(normed, format))


def test_a_float32_norm_weight_keeps_the_product_in_float32(device):
    x, weight = randn(20, 528, device=device), randn(528, dtype=torch.float32, device=device)
    assert_as_unfused(nc.rms_norm_quantize(x, weight, "mxfp8"), llama_norm(x, weight), "mxfp8")


def test_a_norm_without_eps(device):
    x, weight = randn(3, 160, device=device), randn(160, device=device)
    assert_as_unfused(nc.rms_norm_quantize(x, weight, "fp8_e4m3", eps=0), llama_norm(x, weight, 0), "fp8_e4m3")


def every_cast(x, format):
    weight = x.new_ones(x.shape[-1])
    normed, _ = nc.rms_norm_quantize(x, weight, format, residual=x)
    return [*nc.quantize_both(x, format), nc.silu_mul_quantize(x, format, up=x), normed]


@pytest.mark.parametrize("format", ["fp8_e4m3:row", "nvfp4"])
def test_strided_input_gives_the_bytes_of_its_copy(format, device):
    base = randn(160, 320, device=device)
    for x in (base.T, base[3:77:2, 5:165], base[:1, :160].expand(9, 160)):
        for strided, copied in zip(every_cast(x, format), every_cast(x.contiguous(), format), strict=True):
            assert_same_parts(strided, copied)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_zeros_and_tiny_values_stay_finite(format, device):
    zeros = torch.zeros(4, 160, dtype=torch.bfloat16, device=device)
    one, tiny = zeros.clone(), zeros.clone()
    one[1, 3], tiny[2] = 1, 1e-38
    for x in (zeros, one, tiny):
        for q in every_cast(x, format):
            assert q.scales.cpu().float().isfinite().all()
            assert q.dequantize().isfinite().all()
            assert (q.dequantize()[x == 0] == 0).all()


@needs_gpu
@pytest.mark.parametrize("shape", [(61682, 34816), (262141, 128), (9, 16384, 16384)])
def test_the_last_row_of_a_huge_input_equals_that_row_alone(shape):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    tail = x.view(-1, shape[-1])[-32:].clone()
    for cast in (lambda x: nc.silu_mul_quantize(x, "nvfp4", 0.01), lambda x: nc.quantize(x, "mxfp8")):
        values = cast(x).dequantize()
        assert_equal(values.view(-1, values.shape[-1])[-1], cast(tail[-1:]).dequantize()[0])
    if x.ndim == 3:
        assert_equal(nc.quantize_both(x, "mxfp8")[1].codes[-1, :, -32:], nc.quantize(tail, "mxfp8", dim=0).codes)


@needs_gpu
def test_dynamic_scales_need_no_synchronisation_and_new_rows_no_compile(monkeypatch):
    import triton

    x = randn(2100, 160, device="cuda")

    def row_casts(x):
        nc.quantize(x, "nvfp4"), nc.silu_mul_quantize(x, "fp8_e4m3"), nc.rms_norm_quantize(x, x[0], "nvfp4", residual=x)

    row_casts(x[:3])
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows in (1, 2, 16, 17, 32, 256, 512, 2100):
            row_casts(x[:rows])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


X = torch.ones(4, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nc.silu_mul_quantize(X[:, :31], "nvfp4"), "must be even"),
        (lambda: nc.silu_mul_quantize(X, "nvfp4", up=X.half()), "up is .* but x is"),
        (lambda: nc.rms_norm_quantize(X, X[0, :8], "nvfp4"), r"weight must be \(32,\)"),
        (lambda: nc.rms_norm_quantize(X, X[0], "nvfp4", residual=X[0]), "residual is"),
        (lambda: nc.rms_norm_quantize(X, X[0], "nvfp4", eps=-1), "eps"),
        (lambda: nc.quantize_both(X[0], "mxfp8"), "rows and columns"),
        (lambda: nc.quantize_both(X, "nvfp4", X[:, 0]), "one value"),
        (lambda: nc.quantize(X, "fp8_e4m3", swizzle=True), "only MX and NVFP4"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        call()
