import pytest
import torch

import narrowcast as nc
from narrowcast.calibration import grids
from narrowcast.calibration.moments import Moments, damp_, token_weights
from narrowcast.calibration.rounding import Problem, round_matrices
from narrowcast.formats import codec
from narrowcast.formats.catalog import FORMATS
from narrowcast.formats.elements import decode, encode
from narrowcast.tensor import QTensor


def correlated(tokens, width, seed):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=generator) * torch.logspace(0, -2, width).unsqueeze(1)
    return torch.randn(tokens, width, generator=generator) @ mixing


def second_moment(x):
    matrix = x.T @ x
    damp_(matrix, 0.01)
    return matrix


def rounded(problem, format):
    (parts,) = round_matrices([problem], FORMATS[format])
    scales = parts.scales.view(parts.format.scale_dtype)
    checked = QTensor.from_parts(format, parts.codes, scales, parts.global_scale, shape=parts.shape)
    return checked.dequantize(torch.float32)


@pytest.mark.parametrize(
    "element", dict.fromkeys(format.element for format in FORMATS.values()), ids=lambda each: each.name
)
def test_quick_rounding_is_the_formats_own(element):
    values = decode(torch.arange(2**element.bits).to(torch.uint8), element)
    values = values[values.isfinite()].sort().values
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, values * 1.01, values * 3, torch.tensor([1e-30, 1e30])])
    assert torch.equal(grids.round_(x.clone(), element), decode(encode(x, element), element))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_halves_the_output_error_at_a_ragged_shape(format, device):
    torch.manual_seed(0)
    weight, x = torch.randn(131, 150).to(device), correlated(600, 150, 1).to(device)
    ours = rounded(Problem(weight, second_moment(x)), format)
    plain = nc.quantize(weight, format).dequantize()
    assert (x @ (ours - weight).T).square().sum() < 0.5 * (x @ (plain - weight).T).square().sum()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp6_e2m3"])
def test_with_unrelated_inputs_it_does_as_well_as_the_least_squares_scales(format):
    torch.manual_seed(0)
    weight = torch.randn(256, 64)
    best = nc.quantize(weight, format, scale_rule="mse").dequantize()
    assert (rounded(Problem(weight, torch.eye(64)), format) - weight).norm() < 1.01 * (best - weight).norm()


@pytest.mark.parametrize(("rows", "columns"), [(70, 40), (200, 64), (3, 96)])
def test_errors_pass_down_the_rows_to_where_they_matter_less(rows, columns, device):
    torch.manual_seed(0)
    weight = torch.randn(rows, columns).to(device)
    hessian, importance = (second_moment(correlated(500, n, n)).to(device) for n in (columns, rows))

    def loss(problem):
        error = rounded(problem, "nvfp4") - weight
        return ((importance @ error) * (error @ hessian)).sum()

    assert loss(Problem(weight, hessian, importance=importance)) < 0.7 * loss(Problem(weight, hessian))


def test_weights_make_up_for_inputs_that_drifted():
    torch.manual_seed(0)
    weight, dense = torch.randn(16, 32), torch.randn(8000, 32)
    x = dense @ (torch.eye(32) + 0.03 * torch.randn(32, 32))
    moments = Moments(32, x)
    moments.add(x, dense, torch.ones(8000))
    hessian, drift = moments.finish()
    ours = rounded(Problem(weight, hessian, weight @ drift), "fp8_e4m3:row")
    assert (x @ ours.T - dense @ weight.T).norm() < 0.25 * ((x - dense) @ weight.T).norm()


def test_matrices_rounded_together_come_out_as_they_do_alone():
    torch.manual_seed(0)
    problems = [Problem(torch.randn(8, 48) * 10**at, second_moment(correlated(200, 48, at))) for at in range(3)]
    for problem, parts in zip(problems, round_matrices(problems, FORMATS["nvfp4"]), strict=True):
        assert torch.equal(codec.dequantize(parts, torch.float32), rounded(problem, "nvfp4"))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_e4m3:row"])
@pytest.mark.parametrize("x", [torch.zeros(50, 32), torch.ones(50, 32), torch.eye(32)[:1], torch.full((9, 32), 1e15)])
@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e15])
def test_a_singular_hessian_or_an_odd_weight_still_gives_a_close_result(format, x, size):
    torch.manual_seed(0)
    weight, moments = torch.randn(8, 32) * size, Moments(32, x)
    moments.add(x, x, token_weights(x))
    result = rounded(Problem(weight, moments.finish()[0]), format)
    assert (result - weight).double().norm() <= 0.25 * weight.double().norm()


def test_padding_counts_for_nothing_and_the_first_real_token_for_most():
    weights = token_weights(torch.ones(1, 12, 4), torch.tensor([[0, 0] + [1] * 10]))
    assert weights[:2].tolist() == [0, 0]
    assert weights[2] > 3 * weights[3:].max()
