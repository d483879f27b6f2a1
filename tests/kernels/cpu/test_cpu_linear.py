import random

import pytest
import torch
from cpu_sets import CPU, LINEAR_SETS, PLAIN_SETS, run_on, with_sets
from helpers import (
    ALL_FORMATS,
    EPILOGUES,
    PLAIN_DTYPES,
    assert_close,
    assert_equal,
    assert_linear_close,
    assert_same_parts,
    exact_grouped,
    exact_linear,
    exact_values,
    linear_call,
    offsets_of,
    operand,
    randn,
    result_of,
)

import narrowcast as nc
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.packing import pack
from narrowcast.kernels.contract.specs.input_gradient import InputGradientCall
from narrowcast.kernels.contract.specs.plain_linear import PlainCall
from narrowcast.tensor import stored_parts

F32 = torch.float32
FEW_AND_MANY = (1, 7, 16, 45)


def product(name, x, w, bias=None, dtype=F32, **options):
    return result_of(run_on(name, linear_call(x, w, bias, dtype, **options)))


@with_sets(ALL_FORMATS)
def test_any_shape_and_type(format, name):
    draw = random.Random(format)
    for m in (1, 2, 3, 5, 8, 11, 16, 17, 33, 50):
        n, k = draw.choice([1, 5, 13, 130, 211]), draw.choice([1, 3, 31, 80, 128, 129, 256, 577, 1100])
        x = operand(draw.choice(["bf16", "fp16", "fp32"]) if name in PLAIN_SETS else "bf16", m, k)
        w, bias = operand(format, n, k, seed=1), draw.choice([None, randn(n, dtype=draw.choice(PLAIN_DTYPES))])
        sums = product(name, x, w, bias)
        bound = 1e-6 * (x.double().abs() @ exact_values(w).abs().T + (0 if bias is None else bias.abs()))
        assert ((sums - exact_linear(x, w, bias)).abs() <= bound).all()
        dtype = draw.choice(PLAIN_DTYPES)
        assert_equal(product(name, x, w, bias, dtype), sums.to(dtype))


@with_sets([name for name in ALL_FORMATS if not name.endswith(("tensor", "128x128"))])
def test_every_code_and_scale_gives_the_references_value(format, name):
    """Each row repeats one byte, so NaN and infinity must stay in their rows, beside tails that end mid-vector."""
    described, every_byte = FORMATS[format], torch.arange(256).to(torch.uint8)[:, None]
    k = 2120 if described.element.bits == 4 and name == "avx512_bf16" else 72  # long enough for its wide stream
    blank = stored_parts(nc.quantize(torch.ones(256, k), format))
    weights = [(every_byte.expand_as(blank.codes), blank.scales)]
    if described.scale_type != "float32":
        least = pack(torch.ones(256, k, dtype=torch.uint8), described.element.bits)  # no scale makes them overflow
        weights.append((least, every_byte.expand_as(blank.scales)))
    for codes, scales in weights:
        w = nc.QTensor.from_parts(format, codes.contiguous(), scales.contiguous(), blank.global_scale)
        for m in FEW_AND_MANY:
            x = torch.full((m, k), 2.0**-10, dtype=torch.bfloat16)
            expected = exact_linear(x, w).float()  # in float32, some processors' BLAS leaves a residue of a - a
            torch.testing.assert_close(product(name, x, w), expected, rtol=1e-5, atol=2.0**-140, equal_nan=True)


@with_sets(["nvfp4", "mxfp4", "mxfp8", "fp8_e4m3:row"])
@pytest.mark.parametrize(("x_size", "w_size"), [(1e-39, 1e20), (3e37, 1e-20), (1e20, 1e-38), (1, 1e-37), (1e-30, 1e30)])
def test_subnormal_and_huge_operands_keep_their_precision(format, name, x_size, w_size):
    w = nc.quantize(randn(20, 200, dtype=F32) * w_size, format)
    for m in FEW_AND_MANY:
        x = (randn(m, 200, dtype=F32) * x_size).bfloat16()
        assert_linear_close(product(name, x, w), x, w, tolerance=1e-4)


@with_sets(["nvfp4", "mxfp8"])
def test_nan_and_infinity_in_x_reach_their_own_rows_only(format, name):
    w = operand(format, 30, 100)
    for m in (5, 45):
        x = randn(m, 100)
        x[0, 99], x[2, 0], x[3] = torch.nan, torch.inf, 0
        torch.testing.assert_close(
            product(name, x, w), product("reference", x, w), rtol=1e-4, atol=1e-4, equal_nan=True
        )


@pytest.mark.parametrize("name", LINEAR_SETS)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues_over_several_spans_and_passes(name, epilogue):
    w, bias = operand("nvfp4", 422, 20), randn(422)
    for m in (3, 530):
        x = randn(m, 20)
        assert_close(product(name, x, w, bias, epilogue=epilogue), EPILOGUES[epilogue](exact_linear(x, w, bias)))


@pytest.mark.parametrize("name", PLAIN_SETS)
@pytest.mark.parametrize("epilogue", ["relu", "gelu", "silu"])
def test_activations_follow_torch_over_the_whole_range(name, epilogue):
    bias = torch.cat([torch.linspace(-110, 110, 2001), torch.tensor([-3e38, 3e38, 1e-40, torch.nan, -torch.inf])])
    y = product(name, torch.zeros(1, 16), operand("nvfp4", len(bias), 16), bias, epilogue=epilogue)[0]
    slack = 3e-7 if epilogue == "gelu" else 1e-36
    torch.testing.assert_close(y, EPILOGUES[epilogue](bias.double()).float(), rtol=1e-6, atol=slack, equal_nan=True)


@pytest.mark.parametrize("name", PLAIN_SETS)
def test_quantized_x_and_quantized_output(name):
    x, w = operand("mxfp8", 20, 96), operand("nvfp4", 70, 96)
    plain = product(name, x, w, dtype=torch.bfloat16)
    assert_linear_close(plain, x, w)
    for format, scale in [("mxfp4", None), ("nvfp4", 0.25), ("fp8_e4m3:tensor", 0.5)]:
        quantized = product(name, x, w, dtype=torch.bfloat16, out_format=format, out_scale=scale)
        assert_same_parts(quantized, nc.quantize(plain, format, scale=scale))


@with_sets(["nvfp4", "mxfp8", "fp8_e4m3:row", "fp8_e4m3:128x128"])
def test_groups_of_every_size_and_their_gradient(format, name):
    offsets = offsets_of([0, 1, 0, 43, 6, 0])
    x, w, bias = randn(56, 80), operand(format, 6, 140, 80), randn(6, 140)
    x[50:] = torch.nan
    assert_close(product(name, x, w, bias, offsets=offsets), exact_grouped(x, w, offsets, bias))
    if name in PLAIN_SETS or "128" not in format:
        gradient = randn(56, 140)
        call = run_on(name, InputGradientCall(gradient, stored_parts(w), offsets, torch.full((56, 80), torch.nan)))
        assert_close(call.out, exact_grouped(gradient, exact_values(w).mT, offsets))


@with_sets(["nvfp4", "mxfp6_e3m2", "fp8_e4m3:row"])
def test_the_dense_gradient_rounds_only_its_result(name, format):
    for m, n, k, size in [(1, 3, 5, 1), (19, 530, 221, 1), (530, 33, 40, 1), (2, 40, 40, 1e-38)]:
        gradient, w = randn(m, n) * 2**30, nc.quantize(operand("fp32", n, k) * size, format)
        call = run_on(name, InputGradientCall(gradient, stored_parts(w), None, torch.full((m, k), torch.nan)))
        assert_close(call.out, gradient.double() @ exact_values(w))


@pytest.mark.parametrize("name", [name for name in LINEAR_SETS if name != "neon" or CPU.has("neon")])  # slow to emulate
def test_a_rows_bits_depend_on_neither_threads_nor_if_asked_its_batch(name):
    x, w, before = randn(45, 1024), operand("nvfp4", 600, 1024), torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        try:
            results.append([product(name, x[:m], w, epilogue="silu_mul") for m in FEW_AND_MANY])
        finally:
            torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
    alone = product(name, x[20:21], w, batch_invariant=True)
    assert torch.equal(product(name, x, w, batch_invariant=True)[20:21], alone)


@with_sets(["nvfp4", "mxfp4"])
@pytest.mark.parametrize("k", [256, 2049, 2200, 2303])
def test_one_long_row_with_any_tail(format, name, k):
    """A lone row has a kernel of its own, with longer steps."""
    x, w = randn(1, k), operand(format, 7, k)
    assert_linear_close(product(name, x, w), x, w, tolerance=1e-5)


@pytest.mark.parametrize("name", [name for name in LINEAR_SETS if name != "amx"])
def test_an_unquantized_weight(name):
    draw = random.Random(0)
    for m in [*range(1, 9), *[16, 37] * (name == "avx2")]:
        n, k = draw.choice([1, 13, 211]), draw.choice([1, 31, 64, 577])
        x, w, bias = randn(m, k), randn(n, k, seed=1), draw.choice([None, randn(n)])
        call = run_on(name, PlainCall(x, w, bias, x.new_full((m, n), torch.nan)))
        exact = x.double() @ w.double().T + (0 if bias is None else bias)
        torch.testing.assert_close(call.out.double(), exact, rtol=2**-8, atol=1e-5)  # one rounding
