import logging
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import GOLDEN, assert_equal, randn, relative_error
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import narrowcast as nc

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
HOOK = "post_grad_custom_pre_pass"


def norm(x, weight):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


@torch.no_grad()
def run(function, *inputs, **options):
    """Compiled outputs, our ops in the generated code, and that code."""
    outputs, (code,) = run_and_get_code(
        torch.compile(function, fullgraph=True, options=nc.fusion_options(), **options), *inputs
    )
    return outputs, Counter(re.findall(r"torch\.ops\.narrowcast\.(\w+)\.default\(", code)), code


def assert_as_eager(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        if one.device.type == "cpu":
            assert_equal(one, other)
        else:
            assert relative_error(one, other) < 1e-2


def values(x, format="nvfp4", **options):
    return nc.quantize(x, format, **options).dequantize()


FUSED = {
    "halves": (lambda x, y, w: [values(F.silu(x[..., :80]) * x[..., 80:])], "silu_mul_quantize"),
    "chunks, up first": (
        lambda x, y, w: [values(x.chunk(2, -1)[1] * F.silu(x.chunk(2, -1)[0]), "mxfp8")],
        "silu_mul_quantize",
    ),
    "separate, viewed": (lambda x, y, w: [values((F.silu(x) * y).view(-1, 32), swizzle=True)], "silu_mul_quantize"),
    "norm": (lambda x, y, w: [values(norm(x, w), "fp8_e4m3:row")], "rms_norm_quantize"),
    "residual, viewed": (lambda x, y, w: [values(norm(total := x + y, w).flatten(0, 1)), total], "rms_norm_quantize"),
    "q, k and v": (lambda x, y, w: [values(normed := norm(x, w)), values(normed)], "rms_norm_quantize"),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fuses_and_leaves_no_other_kernel(name, dtype, device):
    function, op = FUSED[name]
    inputs = [
        randn(*shape, dtype=dtype, device=device, seed=seed)
        for seed, shape in enumerate([(2, 8, 160), (2, 8, 160), (160,)])
    ]
    outputs, calls, code = run(function, *inputs)
    assert set(calls) == {op, "dequantize"}
    assert calls[op] == 1
    assert "async_compile.triton" not in code
    assert "async_compile.cpp" not in code
    assert_as_eager(outputs, function(*inputs))


@pytest.mark.parametrize("spelling", [norm, lambda x, w: F.rms_norm(x, (160,), w.to(x.dtype), 1e-5)])
def test_a_float32_weight_and_torchs_own_norm(spelling, device):
    inputs = randn(16, 160, device=device), randn(160, dtype=torch.float32, device=device)

    def function(x, w):
        return [values(spelling(x, w), "mxfp8")]

    outputs, calls, _ = run(function, *inputs)
    assert calls["rms_norm_quantize"] == 1
    assert relative_error(outputs[0], function(*inputs)[0]) < 1e-3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: [values(normed := norm(x, w)), normed], "needs the unquantized values too"),
        (lambda x, w: [values(norm(x, w).view(-1, 32))], "changes the length"),
        (lambda x, w: [values(F.silu(x) * w)], "not a SiLU-mul"),
        (lambda x, w: [values(x * x.sigmoid() * x)], "not a SiLU-mul"),
    ],
)
def test_says_why_it_did_not_fuse(function, reason, caplog):
    with caplog.at_level(logging.INFO, "narrowcast"):
        _, calls, _ = run(function, randn(16, 160), randn(160))
    assert set(calls) == {"quantize", "dequantize"}
    assert reason in caplog.text


def test_a_llama_whose_layers_quantize_their_inputs(device, caplog):
    model = nc.quantize_model(
        nc.load(GOLDEN / "checkpoints" / "base_bf16", device, torch.float32), "fp8_e4m3:row", "fp8_e4m3:row"
    )
    ids = torch.arange(12, device=device)[None]
    with caplog.at_level(logging.INFO, "narrowcast"):
        logits, calls, _ = run(lambda ids: model(ids, use_cache=False).logits, ids)
    # Two layers. Only o_proj's input, the attention's output, is left for its matmul to cast.
    assert calls == {"rms_norm_quantize": 4, "silu_mul_quantize": 2, "linear": 14}
    assert caplog.text.count("residual add fused") == 3
    assert relative_error(logits, model(ids).logits) < 2e-2


def test_matmuls_that_share_an_input_cast_it_once(device):
    w = nc.quantize(randn(32, 160, device=device), "nvfp4")

    def function(x):
        shared = [nc.linear(x, w, activations="nvfp4"), nc.linear(x, w, activations="nvfp4", out_format="mxfp8")]
        return [shared[0], shared[1].dequantize(), nc.linear(x, w, activations="mxfp8")]

    outputs, calls, _ = run(function, x := randn(16, 160, device=device))
    assert calls == {"quantize": 1, "linear": 2, "linear_quantize": 1, "dequantize": 1}
    assert_as_eager(outputs, function(x))


def modulated(x, mod):
    shift, scale = mod[:, None].chunk(2, -1)
    return F.layer_norm(x, (160,), eps=1e-6) * (1 + scale) + shift


PROLOGUES = {
    "Flux's norm": (modulated, "layer_norm_quantize"),
    "Wan's norm": (lambda x, mod: modulated(x.float(), mod.float()).to(x.dtype), "layer_norm_quantize"),
    "nn.LayerNorm, viewed": (
        lambda x, mod: F.layer_norm(x, (160,), mod[0, :160], mod[1, :160]).flatten(0, 1),
        "layer_norm_quantize",
    ),
    "a bare norm": (lambda x, mod: F.layer_norm(x, (160,)), "layer_norm_quantize"),
    "GELU, viewed": (lambda x, mod: F.gelu(x).flatten(0, 1), "gelu_quantize"),
    "GELU after a head": (
        lambda x, mod: torch.cat([x[..., :32], F.gelu(x[..., 32:], approximate="tanh")], 2),
        "gelu_quantize",
    ),
}


@pytest.mark.parametrize("options", [{"activations": "fp8_e4m3:row"}, {"compute": "int8"}, {"compute": "fp8"}], ids=str)
def test_a_diffusion_models_casts_fuse_and_are_shared(options, device):
    w = nc.quantize(randn(32, 160, device=device), "nvfp4")
    x, mod = randn(2, 64 if device.type == "cpu" else 512, 160, device=device), randn(2, 320, device=device, seed=1)

    def function(x, mod):
        inputs = [make(x, mod) for make, _ in PROLOGUES.values()]
        return [nc.linear(each, w, **options) for each in (*inputs, inputs[0])]

    outputs, calls, _ = run(function, x, mod)
    assert calls == Counter(op for _, op in PROLOGUES.values()) + Counter(linear=len(outputs))
    for actual, expected in zip(outputs, function(x, mod), strict=True):
        assert relative_error(actual, expected) < 3e-3


def test_what_only_resembles_them_is_not_fused():
    def function(x, mod):
        normed, wide = (F.layer_norm(x, (160,), eps=eps) for eps in (1e-5, 1e-4))
        by_token = normed * x[:1]  # the same for each text, which no run of rows is
        twice_scaled = F.layer_norm(x, (160,), mod[0, :160]) * mod[1, :160]
        other_cubic = 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * (x * x * x))))
        head_last = torch.cat([F.gelu(x), x], -1)
        return [values(each) for each in (by_token, twice_scaled, other_cubic, head_last, wide + mod[0, :160])]

    assert set(run(function, randn(2, 8, 160), randn(2, 320))[1]) == {"quantize", "dequantize"}


def test_compute_leaves_few_rows_exact_when_their_number_is_dynamic():
    w = nc.quantize(randn(32, 160), "nvfp4")

    def function(x):
        return [nc.linear(x, w, compute="int8"), nc.linear(x, w, compute="int8", epilogue="relu")]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, options=nc.fusion_options())
    for rows in (130, 5, 140):
        assert_as_eager(compiled(x := randn(rows, 160)), function(x))


def test_dynamic_shapes_before_any_eager_call(device):
    up, down = (nc.prepare(nc.quantize(randn(n, 512, device=device) / 20, "nvfp4")) for n in (1024, 512))
    weight = randn(512, device=device)

    def mlp(x, residual):
        total = x + residual
        gate, value = nc.linear(norm(total, weight).view(-1, 512), up, activations="nvfp4").chunk(2, -1)
        return nc.linear(F.silu(gate) * value, down, activations="mxfp8"), total

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, options=nc.fusion_options())
    first, second = ([randn(2, rows, 512, device=device, seed=seed) for seed in (0, 1)] for rows in (5, 37))
    assert_as_eager(compiled(*first), mlp(*first))
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with torch._dynamo.config.patch(error_on_recompile=True), profiler as seen:
        outputs = compiled(*second)
    assert_as_eager(outputs, mlp(*second))
    names = {event.name for event in seen.events() if event.name.startswith("narrowcast::")}
    assert names == {"narrowcast::rms_norm_quantize", "narrowcast::silu_mul_quantize", "narrowcast::linear"}


class UsersPass(CustomGraphPass):
    def __init__(self, key):
        self.key, self.runs = key, 0

    def __call__(self, graph):
        self.runs += 1

    def uuid(self):
        return self.key


def test_composes_with_a_users_pass():
    mine = UsersPass("a")
    options = nc.fusion_options({HOOK: mine, "max_autotune": False})
    assert options["max_autotune"] is False
    _, (code,) = run_and_get_code(torch.compile(lambda x: values(F.silu(x) * x), options=options), randn(4, 32))
    assert mine.runs == 1
    assert "narrowcast.silu_mul_quantize" in code


def test_the_cache_key_covers_the_users_pass():
    def key(earlier):
        return nc.fusion_options({HOOK: earlier})[HOOK].uuid()

    assert key(UsersPass("a")) == key(UsersPass("a"))
    assert len({key(None), key(UsersPass("a")), key(UsersPass("b")), None}) == 4
    assert key(lambda graph: None) is key(UsersPass(None)) is None
    with torch._inductor.config.patch({HOOK: UsersPass("a")}):
        assert nc.fusion_options()[HOOK].uuid() == key(UsersPass("a"))
