"""`compute=`, held against a float64 product of operands that are rounded here as the docs say."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EPILOGUES,
    assert_close,
    assert_equal,
    assert_same_parts,
    exact_linear,
    exact_values,
    offsets_of,
    operand,
    randn,
    relative_error,
)

import narrowcast as nc
from narrowcast.formats.hadamard import butterflies
from narrowcast.kernels.common import slabs
from narrowcast.ops.compute import least_rows
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.targets import target_of

each_arithmetic = pytest.mark.parametrize("compute", ["fp8", "int8"])


@pytest.fixture
def many(device):
    return least_rows(target_of(device), "int8")


def rounded(x, compute):
    is_packed, values = isinstance(x, nc.QTensor), exact_values(x).cpu()
    if compute == "int8":
        values = butterflies(F.pad(values, (0, -values.shape[-1] % 64)), 64) / 8
        scale = values.abs().amax(-1, keepdim=True) / 127
        return (values / scale).round() * scale
    if not is_packed:
        return exact_values(nc.quantize(x.cpu(), "fp8_e4m3:row"))
    if x.format.startswith("fp8") and "fnuz" not in x.format:
        return values
    shared = 1 if x.global_scale is None else x.global_scale.cpu().double()
    values = (values / shared).half() if x.format == "nvfp4" else values  # which holds code times scale exactly
    scale = 2 ** (values.double().abs().amax(-1, keepdim=True) / 448).log2().ceil()
    return (values / scale).to(torch.float8_e4m3fn).double() * scale * shared


def assert_rounded_product(y, x, w, compute, bias=None, epilogue=None):
    sums = rounded(x, compute) @ rounded(w, compute).T + (0 if bias is None else bias.cpu().double())
    assert_close(y.cpu(), EPILOGUES[epilogue](sums), 3e-3)


@each_arithmetic
@pytest.mark.parametrize(
    ("format", "k"),
    [("nvfp4", 1216), ("mxfp4", 320), ("mxfp8", 128), ("mxfp6_e3m2", 77), ("fp8_e4m3:row", 256), ("fp8_e5m2", 256)],
)
def test_many_rows_are_a_product_of_rounded_operands(format, k, compute, device, many):
    x, bias = operand("bf16", many + 3, k, device=device), randn(208, device=device)
    w = nc.prepare(operand(format, 208, k, device=device))
    before = w.clone()
    for _ in range(3):  # the third is replayed
        y = nc.linear(x, w, bias, compute=compute)
        assert_rounded_product(y, x, w, compute, bias)
    assert 5e-3 < relative_error(y, exact_linear(x, w, bias)) < 0.05
    assert_same_parts(w, before)


def test_a_weight_in_fp8_blocks_stays_and_x_takes_its_blocks(device, many):
    x, w = operand("bf16", many, 512, device=device), operand("fp8_e4m3:128x128", 256, 512, device=device)
    assert_equal(nc.linear(x, w, compute="fp8"), nc.linear(x, w, activations="fp8_e4m3:1x128"))
    assert_rounded_product(nc.linear(x, w, compute="int8"), x, w, "int8")


@pytest.mark.parametrize("compute", ["8bit", "FP8", "int8"])
def test_few_rows_stay_exact(compute, device, many):
    x, w = randn(many - 1, 128, device=device), nc.prepare(operand("nvfp4", 64, 128, device=device))
    assert_equal(nc.linear(x, w, compute=compute), nc.linear(x, w))
    experts, offsets = operand("nvfp4", 2, 64, 128, device=device), offsets_of([many, many - 2], device)
    x = torch.cat([x, x])
    assert_equal(nc.grouped_linear(x, experts, offsets, compute=compute), nc.grouped_linear(x, experts, offsets))


@each_arithmetic
@pytest.mark.parametrize("slab_bytes", [1, 1 << 30])
def test_experts_and_slabs(compute, slab_bytes, device, many, monkeypatch, fresh_stores):
    for name in ("CPU_SLAB_BYTES", "GPU_SLAB_BYTES"):
        monkeypatch.setattr(slabs, name, slab_bytes)
    sizes = [2 * many + 5, 0, many]
    x, bias = operand("bf16", sum(sizes) + 2, 192, device=device) / 16, randn(3, 608, device=device)
    x[-1] = math.nan
    w = operand("nvfp4", 3, 608, 192, device=device)
    y = nc.grouped_linear(x, nc.prepare(w), offsets_of(sizes, device), bias, epilogue="silu_mul", compute=compute)
    for expert, (rows, out) in enumerate(zip(x[:-2].split(sizes), y[:-2].split(sizes), strict=True)):
        if len(rows):
            assert_rounded_product(out, rows, w[expert], compute, bias[expert], "silu_mul")
    assert not y[-2:].any()
    assert_rounded_product(nc.linear(x[:-2], nc.prepare(w[2]), compute=compute), x[:-2], w[2], compute)


@each_arithmetic
def test_quantized_input_and_output(compute, device, many):
    x, w = operand("fp16", 2, many // 2, 128, device=device), operand("mxfp4", 64, 128, device=device)
    y = nc.linear(x, w, activations="nvfp4", compute=compute)
    assert_rounded_product(y, nc.quantize(x, "nvfp4"), w, compute)
    assert_same_parts(
        nc.linear(x, w, activations="nvfp4", out_format="mxfp8", compute=compute), nc.quantize(y, "mxfp8")
    )


@each_arithmetic
def test_nan_and_infinity_spoil_their_own_rows_only(compute, device, many):
    x, dense = randn(many, 128, device=device), randn(64, 128, device=device)
    x[0], x[1, 5], x[2, 99], dense[3], dense[4, 7] = 0, math.inf, math.nan, 0, math.inf
    y = nc.linear(x, nc.prepare(nc.quantize(dense, "nvfp4")), compute=compute).cpu()
    expected = torch.zeros(y.shape, dtype=torch.bool)
    expected[1:3] = expected[:, 4] = True
    assert_equal(y.isnan(), expected)
    assert not y[0].nan_to_num().any()
    assert not y[:, 3].nan_to_num().any()


def test_on_amx_8bit_waits_for_more_rows():
    def is_exact(compute, rows):
        return "stays exact" in nc.supports("linear", "nvfp4", target="amx", rows=rows, compute=compute).reason

    assert [is_exact("8bit", 256), is_exact("8bit", 768), is_exact("int8", 256)] == [True, False, False]


def test_8bit_runs_what_supports_says(device):
    many = least_rows(target_of(device), "8bit")
    x, w = randn(many, 128, device=device), nc.prepare(operand("nvfp4", 64, 128, device=device))
    found = nc.supports("linear", "bf16", "nvfp4", compute="8bit", target=device)
    with record_kernels() as used:
        y = nc.linear(x, w, compute="8bit")
    assert list(used)[-1].name == found.kernel
    chosen = "int8" if "to int8" in found.reason else "fp8" if "to fp8" in found.reason else None
    assert_equal(y, nc.linear(x, w, compute=chosen))


@pytest.mark.parametrize(
    ("target", "formats", "kernel", "said"),
    [
        ("sm_90", ("bf16", "nvfp4"), "hopper_fp8", "rounded to fp8_e4m3:row x fp8_e4m3:row"),
        ("sm_90", ("bf16", "fp8:128x128"), "hopper_fp8", "rounded to fp8_e4m3:1x128 x fp8_e4m3:128x128"),
        ("sm_89", ("bf16", "mxfp4"), "fp8_dot", "rounded to fp8_e4m3:row"),
        ("gfx942", ("bf16", "fp8:row"), "fp8_dot", "rounded to fp8_e4m3fnuz:row x fp8_e4m3fnuz:row"),
        *((name, ("bf16", "nvfp4"), "int8_dot", "rounded to int8") for name in ("sm_80", "gfx90a", "gfx1100")),
        ("sm_86", ("fp8:row", "fp8:row"), "int8_dot", "rounded to int8"),
        ("sm_75", ("fp16", "nvfp4"), "int_mm", "rounded to int8"),
        ("avx512_bf16", ("bf16", "nvfp4"), "vnni", "rounded to int8"),
        ("amx", ("bf16", "nvfp4"), "amx_int8", "rounded to int8"),
        ("avx2", ("bf16", "nvfp4"), "avx2", "stays exact, as no kernel multiplies them faster"),
        ("sm_120", ("nvfp4", "nvfp4"), "scaled_mm", "stays exact, as these formats need no rounding"),
    ],
)
def test_supports(target, formats, kernel, said):
    op = "grouped_linear" if "fp8" in kernel else "linear"  # dense FP8 products may go to the vendor's library
    found = nc.supports(op, *formats, compute="8bit", target=target, triton="3.8")
    assert found.kernel == kernel
    assert said in found.reason
    assert (
        "stays exact, as 8 bits pay from"
        in nc.supports("linear", *formats, compute="8bit", target=target, rows=8).reason
    )


@each_arithmetic
def test_compiled_with_any_rows_and_an_exact_gradient(compute, fresh_dynamo):
    w = operand("nvfp4", 32, 64)
    layer = torch.compile(lambda x: nc.linear(x, w, compute=compute), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (130, 3):
        x = randn(rows, 64).requires_grad_()
        assert_equal(y := layer(x), nc.linear(x, w, compute=compute))
        assert_equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, nc.linear(x, w))))


def test_refusals():
    x, w = randn(128, 64), operand("nvfp4", 32, 64)
    for wrong in ("int4", "", True, ["fp8"]):
        with pytest.raises(nc.NarrowcastError, match="compute must be"):
            nc.linear(x, w, compute=wrong)
    with pytest.raises(nc.NarrowcastError, match="batch_invariant"):
        nc.linear(x, w, compute="int8", batch_invariant=True)
    with pytest.raises(nc.UnsupportedError, match="required to be native"):
        nc.linear(x, w, compute="fp8", require="native")
    assert not nc.supports("quantize", "nvfp4", compute="8bit")
