import math

import pytest
import torch
from cpu_sets import CPU, PLAIN_SETS, run_on, with_sets
from helpers import assert_close, assert_equal, operand

from narrowcast.kernels.contract.specs import int8_linear, sample_call
from narrowcast.kernels.contract.specs.hadamard import HadamardCall
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.contract.specs.recast import recast_call
from narrowcast.runtime.selection import usable_entries
from narrowcast.tensor import stored_parts

INT8_SETS = [entry.name for entry in usable_entries(int8_linear.OP, ("int8", "int8"), CPU)[:-1]]


def assert_recast_as_the_twin(name, source, spans=()):
    ours, twin = (run_on(each, recast_call(source, "int8", spans)).out for each in (name, "reference"))
    assert_equal(ours.scales, twin.scales)
    is_number = twin.scales[..., 0].isfinite()
    assert_equal(ours.codes[is_number], twin.codes[is_number])


@with_sets(["nvfp4", "mxfp6_e2m3", "fp8_e4m3:128x128", "fp8_e5m2fnuz:row"], "fp32")
def test_a_weight_is_recast(name, format):
    weight = stored_parts(operand(format, 2, 131, 195))
    weight.codes[0, 3] = 0
    weight.codes[:, 4, -1] |= 0x30  # for FP4 and FP6, bits after the last code
    assert_recast_as_the_twin(name, weight, (range(3, 6), range(127, 131)))


@pytest.mark.parametrize("name", PLAIN_SETS)
def test_plain_rows_are_recast_and_rotated(name):
    x = operand("fp32", 8, 256) * torch.logspace(-130, 110, 8, base=2)[:, None]
    x[1], x[2, 3], x[3, 70] = 0, math.inf, math.nan
    assert_recast_as_the_twin(name, x[:, :250].contiguous())
    assert_equal(*(run_on(each, HadamardCall(x, torch.empty_like(x))).out for each in (name, "reference")))


@pytest.mark.parametrize("name", INT8_SETS)
@pytest.mark.parametrize(
    ("rows", "n", "k", "experts", "epilogue"),
    [(1, 1, 128, 0, None), (529, 205, 1152, 0, "gelu"), (700, 410, 256, 3, "silu_mul")],
)
def test_the_product(name, rows, n, k, experts, epilogue):
    variant = LinearVariant(int8_linear.OP, ("int8", "int8"), k, n, torch.float32, experts=experts, epilogue=epilogue)
    ours, twin = (run_on(each, sample_call(variant, rows, torch.device("cpu"))).out for each in (name, "reference"))
    assert_close(ours, twin)


@pytest.mark.parametrize("name", INT8_SETS)
def test_the_longest_sum_does_not_overflow(name):
    variant = LinearVariant(int8_linear.OP, ("int8", "int8"), int8_linear.MAX_K, 2, torch.float32, has_bias=False)
    call, signs = sample_call(variant, 2, torch.device("cpu")), torch.tensor([[1], [-1]])
    call.x.codes[:] = call.weight.codes[:] = 127 * signs
    expected = (call.x.scales * signs) @ (call.weight.scales * signs).T * (127.0**2 * int8_linear.MAX_K)
    assert_close(run_on(name, call).out, expected)
