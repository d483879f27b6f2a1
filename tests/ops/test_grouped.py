"""narrowcast.grouped_linear as users call it."""

import random

import pytest
import torch
from helpers import (
    EPILOGUES,
    assert_close,
    assert_equal,
    assert_same_parts,
    exact_grouped,
    exact_values,
    needs_gpu,
    offsets_of,
    operand,
    randn,
)

import narrowcast as nc


def experts(format, *shape, device, activations=None):
    return nc.prepare(operand(format, *shape, device=device, seed=1), activations)


@pytest.mark.parametrize(
    ("activations", "format"),
    [
        (None, "nvfp4"),
        (None, "mxfp6_e3m2"),
        ("nvfp4", "nvfp4"),
        ("mxfp8", "mxfp8"),
        ("fp8_e4m3:row", "mxfp4"),
        ("fp8_e4m3:1x128", "fp8_e4m3:128x128"),
        ("fp8_e4m3fnuz:row", "fp8_e5m2fnuz"),
    ],
)
def test_unaligned_groups(activations, format, device):
    x, w = randn(1024, 256, device=device), experts(format, 4, 128, 256, device=device, activations=activations)
    offsets, bias = offsets_of((115, 144, 8, 757), device), randn(4, 128, device=device)
    rounded = nc.quantize(x, activations) if activations else x
    assert_close(nc.grouped_linear(x, w, offsets, bias, activations), exact_grouped(rounded, w, offsets, bias))


@pytest.mark.parametrize("activations", [None, "nvfp4", "fp8_e4m3"])
def test_empty_groups_and_rows_past_the_last(activations, device):
    x, w = randn(40, 128, device=device), experts("nvfp4", 5, 64, 128, device=device)
    x[34:] = torch.nan
    offsets, bias = offsets_of((0, 1, 0, 33, 0), device), randn(5, 64, device=device)
    y = nc.grouped_linear(x, w, offsets, bias, activations)
    assert_close(y[:34], exact_grouped(nc.quantize(x[:34], activations) if activations else x[:34], w, offsets, bias))
    assert_equal(y[34:], torch.zeros_like(y[34:]))


def test_random_groups_with_a_global_scale_for_each_expert_or_row(device):
    draw = random.Random(0)
    for _ in range(12):
        sizes = [draw.choice([0, 1, 15, 64, 200]) for _ in range(draw.randint(1, 9))] + [1]
        scale = torch.rand(*[len(sizes), 48][: draw.randint(1, 2)], generator=torch.Generator().manual_seed(0)) + 0.01
        w = nc.prepare(nc.quantize(randn(len(sizes), 48, 80), "nvfp4", scale=scale).to(device))
        x, offsets = randn(sum(sizes) + draw.randint(0, 40), 80, device=device), offsets_of(sizes, device)
        assert_close(nc.grouped_linear(x, w, offsets), exact_grouped(x, w, offsets))


@pytest.mark.parametrize("sizes", [(2, 0, 1), (20, 0, 25)])
def test_input_and_output_scales_for_each_expert(sizes, device):
    x, w = randn(sum(sizes), 128, device=device), experts("nvfp4", 3, 64, 128, device=device)
    scales, offsets = torch.tensor([0.003, 0.5, 0.07], device=device), offsets_of(sizes, device)
    by_row = scales.repeat_interleave(torch.tensor(sizes, device=device))[:, None]
    y = nc.grouped_linear(nc.quantize(x, "nvfp4", scale=by_row), w, offsets)
    for given in (scales, by_row):
        options = {"activations": "nvfp4", "activation_scale": given, "out_format": "nvfp4", "out_scale": given}
        assert_same_parts(nc.grouped_linear(x, w, offsets, **options), nc.quantize(y, "nvfp4", scale=by_row))


@pytest.mark.parametrize("cols", [128, 72])
def test_gated_experts_with_quantized_output(cols, device):
    x, w = randn(50, 128, device=device), experts("mxfp4", 3, 2 * cols, 128, device=device)
    offsets, bias = offsets_of((20, 0, 25), device), randn(3, 2 * cols, device=device)
    y = nc.grouped_linear(x, w, offsets, bias, epilogue="silu_mul")
    assert_close(y, EPILOGUES["silu_mul"](exact_grouped(x, w, offsets, bias)))
    q = nc.grouped_linear(x, w, offsets, bias, epilogue="silu_mul", out_format="nvfp4", out_scale=2.0)
    assert_same_parts(q, nc.quantize(y, "nvfp4", scale=2.0))


@pytest.mark.parametrize(("rows", "k"), [(0, 32), (5, 0)])
def test_empty_operands(rows, k, device):
    x, w, bias = randn(rows, k, device=device), experts("nvfp4", 2, 16, k, device=device), randn(2, 16, device=device)
    offsets = offsets_of((rows // 2, rows // 2), device)
    assert_equal(nc.grouped_linear(x, w, offsets, bias).double(), exact_grouped(x, w, offsets, bias))


@pytest.mark.filterwarnings("ignore:offsets must rise")
@pytest.mark.parametrize("given", [(30, 10, 35), (-5, 20, 2**31 - 1), (-(2**31), -1, -7)])
def test_bad_offsets_are_clamped(given, device):
    x, w = randn(40, 128, device=device), experts("nvfp4", 3, 64, 128, device=device)
    offsets = torch.tensor(given, dtype=torch.int32, device=device)
    assert_equal(nc.grouped_linear(x, w, offsets), nc.grouped_linear(x, w, offsets.clamp(0, 40).cummax(0).values.int()))


def test_the_cpu_warns_of_bad_offsets():
    with pytest.warns(UserWarning, match="offsets must rise from 0 to at most x's 4 rows"):
        nc.grouped_linear(randn(4, 32), experts("nvfp4", 2, 8, 32, device="cpu"), offsets_of((3, 2)))


@pytest.mark.parametrize("epilogue", [None, "silu_mul"])
def test_gradients(epilogue, device):
    x, bias = randn(50, 96, device=device).requires_grad_(), randn(3, 128, device=device).requires_grad_()
    w, offsets = experts("nvfp4", 3, 128, 96, device=device), offsets_of((20, 0, 25), device)
    y = nc.grouped_linear(x, w, offsets, bias, epilogue=epilogue)
    exact_x, exact_bias = (each.detach().double().requires_grad_() for each in (x, bias))
    exact = EPILOGUES[epilogue](exact_grouped(exact_x, exact_values(w), offsets, exact_bias))
    gradient = randn(*y.shape, device=device)
    gradient[45:] = torch.nan
    y.backward(gradient)
    exact.backward(gradient.nan_to_num().double())
    # The gradient of the sums is rounded to bf16 on its way, and so is the weight.
    assert_close(x.grad, exact_x.grad, 4e-3)
    assert_close(bias.grad, exact_bias.grad)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_gradients_of_gradients(is_grouped):
    w, offsets = operand("mxfp4", 2, 16, 32), offsets_of((2, 3) if is_grouped else (6, 0))

    def penalty_gradient(layer, x):
        (first,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    ours = (lambda x: nc.grouped_linear(x, w, offsets)) if is_grouped else (lambda x: nc.linear(x, w[0]))
    expected = penalty_gradient(lambda x: exact_grouped(x, w, offsets), randn(6, 32).double())
    assert_close(penalty_gradient(ours, randn(6, 32).float()), expected)


def test_it_compiles_whole(device, fresh_dynamo):
    w = experts("mxfp4", 3, 128, 96, device=device)

    def layer(x, offsets):
        return nc.grouped_linear(x, w, offsets, epilogue="relu")

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [(20, 0, 25), (1, 70, 3)]:
        x, offsets = randn(sum(sizes), 96, device=device), offsets_of(sizes, device)
        assert_equal(compiled(x, offsets), layer(x, offsets))


@needs_gpu
@pytest.mark.parametrize(("activations", "format"), [(None, "nvfp4"), ("nvfp4", "mxfp6_e3m2")])
def test_a_graph_replays_with_other_groups(activations, format):
    x, w = randn(64, 128, device="cuda"), experts(format, 4, 64, 128, device="cuda")
    offsets, graph = offsets_of((16, 16, 16, 16), "cuda"), torch.cuda.CUDAGraph()
    nc.grouped_linear(x, w, offsets, activations=activations)
    with torch.cuda.graph(graph):  # which a host synchronisation would fail
        y = nc.grouped_linear(x, w, offsets, activations=activations)
    offsets.copy_(offsets_of((0, 63, 0, 1)))
    graph.replay()
    assert_equal(y, nc.grouped_linear(x, w, offsets, activations=activations))
    assert_close(y, exact_grouped(nc.quantize(x, activations) if activations else x, w, offsets))


@needs_gpu
@pytest.mark.parametrize(("format", "prepared"), [("mxfp4", True), ("mxfp8", False), ("mxfp6_e2m3", False)])
def test_experts_past_two_to_the_31_elements(format, prepared):
    last, count = operand(format, 4096, 8192, device="cuda"), 130 if prepared else 90
    codes, scales = (part.view(torch.uint8).new_zeros(count, *part.shape) for part in (last.codes, last.scales))
    codes[-1], scales[-1] = last.codes, last.scales.view(torch.uint8)
    w, x = nc.QTensor.from_parts(format, codes, scales), randn(3, 8192, device="cuda")
    offsets = offsets_of([2] + [0] * (count - 2) + [1], "cuda")
    y = nc.grouped_linear(x, nc.prepare(w) if prepared else w, offsets, batch_invariant=True)
    assert_equal(y[-1:], nc.linear(x[-1:], nc.prepare(last) if prepared else last, batch_invariant=True))


W, OFFSETS = operand("nvfp4", 2, 8, 32), offsets_of((1, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nc.grouped_linear(randn(2, 31), W, OFFSETS), r"x is \(2, 31\) and w is \(2, 8, 32\)"),
        (lambda: nc.grouped_linear(randn(1, 2, 32), W, OFFSETS), r"x must be \[M, K\]"),
        (lambda: nc.grouped_linear(randn(2, 32), W, OFFSETS.long()), "int32 tensor, not torch.int64"),
        (lambda: nc.grouped_linear(randn(2, 32), W, [1, 2]), "int32 tensor, not list"),
        (lambda: nc.grouped_linear(randn(2, 32), W, OFFSETS[:1]), r"it is \(1,\), w \(2, 8, 32\)"),
        (lambda: nc.grouped_linear(randn(2, 32), W, OFFSETS.to("meta")), "offsets is on meta, but w is on cpu"),
        (lambda: nc.grouped_linear(randn(2, 32), W, OFFSETS, randn(8)), r"bias must have shape \(2, 8\)"),
        (
            lambda: nc.grouped_linear(randn(3, 32), W, OFFSETS, None, "nvfp4", activation_scale=torch.ones(3)),
            r"one an expert \(2,\) or one a row \(3, 1\)",
        ),
        (lambda: nc.grouped_linear(randn(2, 8), W.transpose(1, 2), OFFSETS), "x has dim -1 and w has dim -2"),
        (lambda: nc.grouped_linear(randn(2, 1), operand("mxfp8", 4097, 1, 1), offsets_of([0] * 4097)), "1 to 4096"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        call()
