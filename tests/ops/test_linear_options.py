"""Pairs of formats, epilogues, quantized output, and the promises that `linear` makes on request."""

import itertools

import pytest
import torch
from helpers import (
    ALL_FORMATS,
    EPILOGUES,
    assert_close,
    assert_equal,
    assert_linear_close,
    assert_same_parts,
    exact_linear,
    exact_values,
    needs_gpu,
    needs_hopper,
    operand,
    randn,
)

import narrowcast as nc
from narrowcast.runtime.dispatch import record_kernels

ROW, BLOCKS = "fp8_e4m3:row", ("fp8_e4m3:1x128", "fp8_e4m3:128x128")


def weight(format, n, k, device, activations=None):
    return nc.prepare(operand(format, n, k, device=device, seed=1), activations)


def test_every_pair_of_formats():
    operands = [(operand(name, 5, 200), operand(name, 130, 200, seed=1)) for name in ALL_FORMATS]
    for (x, _), (_, w) in itertools.product(operands, repeat=2):
        assert_linear_close(nc.linear(x, w), x, w)


@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [
        *((name, name) for name in ("nvfp4", "mxfp8", "mxfp4", "mxfp6_e2m3", "fp8_e4m3", ROW, "fp8_e5m2")),
        BLOCKS,
        ("fp8_e4m3", "mxfp4"),
        ("fp8_e4m3", "fp8_e5m2"),
        ("fp8_e5m2:row", "fp8_e4m3"),
        ("fp8_e4m3:128x128", "fp8_e5m2:1x128"),
        ("fp8_e4m3fnuz", "fp8_e5m2fnuz:row"),
        ("fp8_e4m3fnuz:row", ROW),
    ],
)
def test_pairs_at_small_and_large_sizes(x_format, w_format, device):
    for m, n, k in [
        (128, 128, 128),
        (128, 128, 256),
        (256, 128, 128),
        (128, 256, 256),
        (256, 128, 512),
        (1024, 256, 512),
        (1027, 256, 512),
    ]:
        x, w = operand(x_format, m, k, device=device), weight(w_format, n, k, device, x_format)
        assert_linear_close(nc.linear(x, w), x, w)


@needs_hopper
@pytest.mark.parametrize(("x_format", "w_format"), [("fp8_e4m3", "fp8_e5m2"), BLOCKS])
def test_large_fp8_products_go_to_torch(x_format, w_format):
    x, w = operand(x_format, 4096, 512, device="cuda"), weight(w_format, 256, 512, "cuda")
    bias = None if x_format in BLOCKS else randn(256, device="cuda")
    with record_kernels() as used:
        y = nc.linear(x, w, bias)
    assert_linear_close(y, x, w, bias)
    assert (
        [entry.name for entry in used] == [nc.supports("linear", x_format, w_format, rows=4096).kernel] == ["scaled_mm"]
    )


@pytest.mark.parametrize("epilogue", ["relu", "gelu", "silu", "silu_mul"])
def test_epilogues(epilogue, device):
    x, w, bias = randn(2, 9, 128, device=device) / 16, weight("nvfp4", 256, 128, device), randn(256, device=device)
    x[1, 3, 7] = torch.nan
    y, expected = nc.linear(x, w, bias, epilogue=epilogue), EPILOGUES[epilogue](exact_linear(x, w, bias))
    assert_equal(y.isnan(), expected.isnan())
    assert_close(y.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize(
    ("format", "scale"),
    [
        *((name, None) for name in ("nvfp4", "mxfp8", "mxfp4", "mxfp6_e3m2", ROW, "fp8_e4m3", *BLOCKS)),
        ("nvfp4", 0.03),
        ("fp8_e5m2", 0.5),
        (ROW, torch.full((1,), 0.5)),
        ("nvfp4", torch.linspace(0.02, 0.1, 18).view(2, 9)),
    ],
)
def test_quantized_output_has_the_bytes_of_a_separate_cast(format, scale, device):
    x, w, bias = randn(2, 9, 128, device=device), weight("nvfp4", 200, 128, device), randn(200, device=device)
    scale = scale.to(device) if isinstance(scale, torch.Tensor) else scale
    q = nc.linear(x, w, bias, epilogue="gelu", out_format=format, out_scale=scale)
    assert q.dtype == torch.bfloat16
    assert_same_parts(q, nc.quantize(nc.linear(x, w, bias, epilogue="gelu"), format, scale=scale))


@pytest.mark.parametrize(("format", "scale"), [("mxfp8", None), ("nvfp4", 8.0)])
def test_one_layer_feeds_the_next_and_compiles_whole(format, scale, device, fresh_dynamo):
    up, down = weight(format, 256, 128, device, format), weight(format, 64, 128, device, format)

    def mlp(x):
        hidden = nc.linear(x, up, epilogue="silu_mul", out_format=format, out_scale=scale)
        return nc.linear(hidden, down)

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (7, 20):
        x = randn(rows, 128, device=device)
        with record_kernels() as used:
            y = compiled(x)
        assert {entry.op for entry in used} == {"linear"}
        assert_linear_close(y, nc.quantize(nc.linear(x, up, epilogue="silu_mul"), format, scale=scale), down)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 8), (3, 0, 8), (2, 3, 10)])
def test_options_on_tiny_and_empty_shapes(m, k, n, device):
    x, w, bias = randn(m, k, device=device), weight("nvfp4", n, k, device), randn(n, device=device)
    y = nc.linear(x, w, bias, epilogue="silu_mul")
    assert_close(y, EPILOGUES["silu_mul"](exact_linear(x, w, bias)), 4e-3)  # one rounding, of too few to average
    q = nc.linear(x, w, bias, epilogue="silu_mul", out_format="nvfp4", out_scale=0.5)
    assert_same_parts(q, nc.quantize(y, "nvfp4", scale=0.5))


@pytest.mark.parametrize("rows", [16, 1024])
def test_a_long_fp8_sum_keeps_its_small_terms(rows, device):
    x = torch.ones(rows, 16384, device=device)
    x[:, 0] = 448
    q, w = nc.quantize(x, "fp8_e4m3", scale=1.0), nc.quantize(x[:16], "fp8_e4m3", scale=1.0)
    assert (nc.linear(q, w) / 217087 - 1).abs().max() < 1e-3
    assert (nc.linear(q, w, out_dtype=torch.bfloat16) == 217088).all()
    assert (nc.linear(q, w, fast_accumulation=True) / 217087 - 1).abs().max() < 0.1


@pytest.mark.parametrize(
    ("activations", "format"), [(None, "nvfp4"), (None, "mxfp6_e2m3"), ("mxfp8", "mxfp8"), (ROW, ROW), (ROW, "mxfp4")]
)
def test_a_row_has_the_same_bits_in_any_batch(activations, format, device):
    x, w = randn(1024, 2048, device=device), weight(format, 144, 2048, device, activations)
    options = {"activations": activations, "epilogue": "gelu", "out_dtype": torch.float32, "batch_invariant": True}
    alone = nc.linear(x[:1], w, **options)
    for rows in (17, 257, 1024):
        assert_equal(nc.linear(x[:rows].flip(0), w, **options)[-1:], alone)


def test_gate_and_up_with_their_own_global_scales(device):
    gate, up = (
        nc.quantize(randn(64, 128, device=device, seed=seed) * 500, "nvfp4", scale=scale)
        for seed, scale in enumerate((1, 2.14))
    )
    x, fused = randn(5, 128, device=device), nc.prepare(torch.cat([gate, up]))
    assert_equal(fused.codes, torch.cat([gate.codes, up.codes]))
    separate = [nc.linear(x, nc.prepare(each), batch_invariant=True) for each in (gate, up)]
    assert_equal(nc.linear(x, fused, batch_invariant=True), torch.cat(separate, 1))


@needs_gpu
@pytest.mark.parametrize(("format", "m", "n"), [("nvfp4", 61682, 34816), ("mxfp6_e2m3", 262141, 16512)])
def test_the_last_row_of_a_huge_gated_output(format, m, n):
    x, w = (
        torch.randn(m, 128, dtype=torch.bfloat16, device="cuda"),
        weight(format, 2 * n if m < 1e5 else n, 128, "cuda"),
    )
    options = {"epilogue": "silu_mul", "batch_invariant": True}
    assert_equal(nc.linear(x, w, **options)[-1:], nc.linear(x[-1:], w, **options))


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize(("activations", "format"), [(None, "nvfp4"), ("nvfp4", "nvfp4"), (ROW, ROW)])
def test_require_native_follows_the_gate(activations, format, rows, device):
    x, w = randn(rows, 128, device=device), weight(format, 64, 128, device, activations)
    found = nc.supports("linear", activations or "bf16", format, target=device)
    if found.level == "native":
        assert_equal(nc.linear(x, w, None, activations, require="native"), nc.linear(x, w, None, activations))
    else:
        with pytest.raises(nc.UnsupportedError, match="required to be native") as raised:
            nc.linear(x, w, None, activations, require="native")
        assert found.reason in str(raised.value)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_trainable_layer_before_a_frozen_one(compiles, device, fresh_dynamo):
    first, w, x = (
        torch.nn.Linear(32, 128, device=device),
        weight("nvfp4", 192, 128, device),
        randn(4, 32, device=device),
    )

    def model(x):
        return nc.linear(first(x), w, epilogue="silu_mul")

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model)(x.float())
    assert not any(
        type(each) is torch.Tensor and each.is_floating_point() and each.numel() >= w.numel() for each in saved
    )
    exact = EPILOGUES["silu_mul"](first(x.float()).double() @ exact_values(w).T)
    assert_close(*(torch.autograd.grad(each.sum(), first.weight)[0] for each in (y, exact)))


def test_gradients_pass_straight_through_a_quantized_output():
    x, up, down = randn(4, 64).float().requires_grad_(), weight("nvfp4", 32, 64, "cpu"), weight("mxfp8", 8, 32, "cpu")
    nc.linear(nc.linear(x, up, out_format="mxfp8"), down).sum().backward()
    assert_close(x.grad, torch.ones(4, 8).double() @ exact_values(down) @ exact_values(up))


X, W = randn(2, 32), operand("nvfp4", 7, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": "tanh"}, "one of relu, gelu, silu, silu_mul, not 'tanh'"),
        ({"epilogue": "silu_mul"}, r"as many gate rows as up rows, but w is \(7, 32\)"),
        ({"require": "fast"}, "require must be 'native' or None"),
        ({"out_format": "fp3"}, "unknown format"),
        ({"out_scale": 1.0}, "out_scale needs `out_format`"),
        ({"out_format": "mxfp8", "out_scale": 1.0}, "takes no `scale`"),
        ({"out_format": "nvfp4", "out_scale": torch.zeros(())}, "positive and finite"),
        ({"activations": "nvfp4", "batch_invariant": True}, "give a static activation_scale"),
        ({"out_format": "fp8_e4m3", "batch_invariant": True}, "give a static out_scale"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.linear(X, W, **options)
