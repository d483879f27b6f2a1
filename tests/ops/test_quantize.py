import math
import subprocess
import sys

import pytest
import torch
from helpers import (
    ALL_FORMATS,
    PLAIN_DTYPES,
    as_bytes,
    assert_equal,
    assert_same_parts,
    needs_gpu,
    randn,
    raw,
    relative_error,
)

import narrowcast as nc
from narrowcast.formats import windows
from narrowcast.formats.catalog import FORMATS

each_format = pytest.mark.parametrize("format", ALL_FORMATS)


@each_format
@pytest.mark.parametrize("shape", [(3, 5), (130, 257), (2, 3, 70)])
def test_error_is_within_half_a_step(format, shape, device):
    x = randn(*shape, device=device)
    q = nc.quantize(x, format)
    assert (q.format, q.shape, q.dtype, q.device) == (format, x.shape, x.dtype, x.device)
    assert relative_error(q.dequantize(torch.float32), x) < 2.0 ** -(FORMATS[format].element.mantissa_bits + 1)


@each_format
def test_partial_block_equals_zero_padding(format, device):
    x = randn(5, 131, device=device)
    q, padded = nc.quantize(x, format), nc.quantize(torch.nn.functional.pad(x, (0, 125)), format)
    assert_equal(q.codes, padded.codes[:, : q.codes.shape[1]])
    assert_equal(q.dequantize(), padded.dequantize()[:, :131])


@each_format
@pytest.mark.parametrize("dim", [0, 1, -2])
def test_blocks_along_another_dim(format, dim, device):
    x = randn(33, 40, 6, device=device)
    q, moved = nc.quantize(x, format, dim=dim), nc.quantize(x.movedim(dim, -1).contiguous(), format)
    assert q.shape == x.shape
    assert_equal(q.codes, moved.codes)
    assert_equal(q.dequantize(), moved.dequantize().movedim(-1, dim))
    assert_same_parts(nc.QTensor.from_parts(format, q.codes, q.scales, q.global_scale, shape=x.shape, dim=dim), q)


@each_format
def test_strided_input_gives_the_bytes_of_its_copy(format, device):
    base = randn(140, 300, device=device)
    for x in (base.T, base[3:77:2, 5:205], base[:1].expand(9, 300), base[:, :1].expand(140, 64)):
        assert_same_parts(nc.quantize(x, format), nc.quantize(x.contiguous(), format))


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_zeros_and_tiny_values_stay_finite(format, dtype, device):
    zeros = torch.zeros(4, 160, dtype=dtype, device=device)
    one, tiny = zeros.clone(), zeros.clone()
    one[1, 3], tiny[2] = 1, 1e-38
    for x in (zeros, one, tiny, one + tiny):
        q = nc.quantize(x, format)
        values = q.dequantize(torch.float32)
        assert q.scales.cpu().float().isfinite().all()
        assert (values[x == 0] == 0).all()
        torch.testing.assert_close(values, x.float(), rtol=1e-6, atol=tiny.max().item())


@each_format
def test_finite_input_of_any_size_gives_no_nan(format, device):
    exponents = torch.linspace(-149, 127, 277)[:, None]
    x = (torch.rand(277, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1) * 1.99 * 2**exponents
    for rows in (x, x[:1], x[20:22], x[-1:]):
        assert not nc.quantize(rows.to(device), format).dequantize().isnan().any()


@each_format
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_come_back_as_nan(format, special, device):
    x = randn(3, 256, device=device)
    x[1, 37] = special
    described = FORMATS[format]
    static = [{"scale": 0.01}] if described.has_row_scale else []
    searched = [] if described.scale_type == "float32" else [{"scale_rule": "mse"}]
    for options in [{}, *static, *searched]:
        values = nc.quantize(x, format, **options).dequantize()
        assert values[1, 37].isnan()
        if described.scale_type != "float32":
            assert values.isnan().sum() == described.block_cols


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_e4m3:tensor", "fp8_e4m3:row"])
def test_a_matmul_hides_no_infinity(format, device):
    """Small factors must not bring it back among the ordinary numbers."""
    x, w = randn(4, 128, device=device) / 64, randn(64, 128, device=device) / 64
    scale = 0.01 if FORMATS[format].has_row_scale else None
    good, bad_x, bad_w = nc.prepare(nc.quantize(w, format), format), x.clone(), w.clone()
    bad_x[1, 3] = bad_w[5, 70] = math.inf
    assert nc.linear(x, nc.prepare(nc.quantize(bad_w, format, scale=scale)))[:, 5].isnan().all()
    assert nc.linear(bad_x, good, activations=format, activation_scale=scale)[1].isnan().all()
    assert nc.linear(bad_x, good, out_format=format, out_scale=scale).dequantize()[1].isnan().all()


@each_format
def test_result_does_not_depend_on_the_window(format, monkeypatch):
    x = randn(2, 260, 390)
    whole = nc.quantize(x, format)
    values = whole.dequantize()
    monkeypatch.setattr(windows, "CPU_WINDOW", 300)
    assert_same_parts(nc.quantize(x, format), whole)
    assert_equal(whole.dequantize(), values)


@each_format
def test_a_strided_input_of_several_pieces(format):
    x = randn(2100, 300).T
    assert_same_parts(nc.quantize(x, format), nc.quantize(x.contiguous(), format))


def test_a_large_weight_needs_little_memory_beyond_itself():
    script = """
import resource, torch, narrowcast as nc
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
x = torch.ones(8192, 8192, dtype=torch.bfloat16)
nc.quantize(x[:8], "nvfp4")
before = peak()
nc.quantize(x, "nvfp4", dim=0)
print(peak() - before)
"""
    megabytes = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert megabytes < 36 + 60  # the result is 36; one float32 copy would be 256


@needs_gpu
@each_format
def test_same_bytes_on_cpu_and_gpu(format):
    for dtype in PLAIN_DTYPES:
        x = randn(200, 1000, dtype=dtype) * randn(200, 1, dtype=dtype).mul(3).exp()
        assert_same_parts(nc.quantize(x.cuda(), format), nc.quantize(x, format))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3"])
@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (3, 4), (3, 4, 1)])
def test_a_scale_for_each_expert_or_row(format, shape, device):
    x, scale = randn(3, 4, 32, device=device), randn(*shape, dtype=torch.float32, device=device).abs() / 64 + 0.01
    values = nc.quantize(x, format, scale=scale).dequantize()
    own = scale.reshape(3, -1).expand(3, 4)
    assert_equal(values[2, 1], nc.quantize(x[2, 1], format, scale=own[2, 1]).dequantize())


def test_static_scale_saturates_and_is_copied(device):
    scale = torch.tensor(0.5, device=device)
    q = nc.quantize(torch.tensor([1000.0, -3e38, 1.0], device=device), "fp8_e4m3", scale=scale)
    scale.fill_(7)
    assert q.dequantize().tolist() == [224, -224, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_rceil_is_exact_at_a_boundary(compiled, device, fresh_dynamo):
    x = torch.zeros(2, 32, device=device)
    x[0, 0] = 458752
    x[1, 0] = torch.nextafter(x[0, 0], x[0, 0] * 2)

    def cast(x):
        return nc.quantize(x, "mxfp8", scale_rule="rceil")

    q = (torch.compile(cast, fullgraph=True) if compiled else cast)(x)
    assert raw(q.scales).tolist() == [0x89, 0x8A]


def test_e8m0_ends(device):
    ones = torch.full((5, 32), 0x38, dtype=torch.uint8)
    q = nc.QTensor.from_parts("mxfp8", ones, as_bytes(0x00, 0x7F, 0x86, 0xFE, 0xFF)[:, None]).to(device)
    assert_equal(q.dequantize(torch.float32)[:, 0], torch.tensor([2.0**-127, 1, 128, 2.0**127, math.nan]))


def test_fp6_packs_four_codes_in_three_bytes():
    q = nc.quantize(torch.tensor([0.125, 0.25, -0.375, 7.5]), "mxfp6_e2m3")
    assert bytes(q.codes.tolist()) == (1 | 2 << 6 | 0x23 << 12 | 0x1F << 18).to_bytes(3, "little")


def test_e4m3_moves_to_fnuz_exactly(device):
    q = nc.QTensor.from_parts("fp8_e4m3", as_bytes(0x00, 0x80, 0x01, 0x38, 0x7E, 0xFE, 0x7F), torch.tensor(1.0))
    moved = q.to(device).to_fnuz()
    assert moved.format == "fp8_e4m3fnuz:tensor"
    assert_equal(moved.dequantize(torch.float32), torch.tensor([0, 0, 2**-9, 1, 448, -448, math.nan]))


@pytest.mark.parametrize("format", ["fp8_e4m3:row", "fp8_e5m2:128x128"])
def test_every_finite_code_moves_to_fnuz_exactly(format):
    q = nc.QTensor.from_parts(
        format, torch.arange(256).to(torch.uint8).view(-1, 128)[:, None], torch.full((2, 1, 1), 0.3)
    )
    expected = q.dequantize(torch.float32)
    assert_equal(q.to_fnuz().dequantize(torch.float32), expected.masked_fill(expected.isinf(), math.nan))


@pytest.mark.parametrize("format", ["fp8_e4m3fnuz", "fp8_e5m2fnuz"])
def test_fnuz_has_no_negative_zero(format, device):
    assert nc.QTensor.from_parts(format, as_bytes(0x80), torch.tensor(1.0)).to(device).dequantize().isnan().all()
    assert nc.quantize(torch.tensor([-0.0, -1e-7], device=device), format, scale=1.0).codes.tolist() == [0, 0]


@each_format
@pytest.mark.parametrize("shape", [(0, 64), (4, 0)])
def test_empty_input(format, shape, device):
    assert nc.quantize(torch.zeros(shape, device=device), format).dequantize().shape == shape


X = torch.ones(4, 32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nc.quantize(X, "int4"), ValueError, "unknown format 'int4'.*mxfp4, nvfp4"),
        (lambda: nc.quantize(X, "nvfp4:row"), ValueError, "unknown format"),
        (lambda: nc.quantize(X.int(), "nvfp4"), TypeError, "torch.int32"),
        (lambda: nc.quantize(nc.quantize(X, "mxfp8"), "nvfp4"), TypeError, "plain tensor"),
        (lambda: nc.quantize(X, "nvfp4", dim=2), ValueError, "dim 2"),
        (lambda: nc.quantize(X[0], "fp8_e4m3:128x128"), ValueError, "2 dimensions"),
        (lambda: nc.quantize(X, "nvfp4", scale=0.0), ValueError, "positive"),
        (lambda: nc.quantize(X, "nvfp4", scale=torch.tensor(math.nan)), ValueError, "positive"),
        (lambda: nc.quantize(X, "nvfp4", scale=torch.ones(32)), ValueError, r"shape \(32,\)"),
        (lambda: nc.quantize(X, "mxfp4", scale=1.0), ValueError, "takes no `scale`"),
        (lambda: nc.quantize(X, "mxfp4", scale_rule="up"), ValueError, "floor, ceil, even, rceil, mse"),
        (lambda: nc.quantize(X, "fp8_e4m3", scale_rule="even"), ValueError, "scale_rule"),
        (lambda: nc.quantize(X, "mxfp8").to_fnuz(), NotImplementedError, "no FNUZ"),
        (lambda: nc.unswizzle_scales(torch.zeros(500, dtype=torch.uint8), 4, 4), ValueError, "512 bytes"),
        (lambda: nc.swizzle_scales(X), TypeError, "one-byte"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, nc.NarrowcastError)
