import copy
import functools
import runpy
import statistics
import sys

import pytest
import torch
from helpers import ROOT, TOLERANCE, assert_equal, assert_linear_close, randn, relative_error
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import narrowcast as nc
from narrowcast.bench import training as bench
from narrowcast.ops import training
from narrowcast.targets import TARGETS

EXAMPLE = str(ROOT / "examples" / "train_fp8.py")
FORMATS = {"fp8_hybrid": ("fp8_e4m3", "fp8_e5m2"), "mxfp8": ("mxfp8", "mxfp8")}
recipes = pytest.mark.parametrize("recipe", FORMATS)


def converted(model, recipe, device="cpu", dtype=torch.bfloat16):
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = randn(*parameter.shape, dtype=dtype, device=device, seed=seed) / 8
    return nc.convert_for_training(model, recipe)


def results(run, model, x):
    """The output, and the gradients of x and the parameters."""
    x = x.detach().requires_grad_()
    out = run(x)
    grad = randn(*out.shape, dtype=out.dtype, device=out.device, seed=9)
    return out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], grad)


def assert_follows(formats, layer, x):
    operands, gradients = formats
    out, grad_x, grad_weight, grad_bias = results(layer, layer, x)
    grad = randn(*out.shape, dtype=out.dtype, device=out.device, seed=9).flatten(0, -2)
    rows, weight = x.to(out.dtype).flatten(0, -2), layer.weight.detach()
    assert_linear_close(out.flatten(0, -2), nc.quantize(rows, operands), nc.quantize(weight, operands), layer.bias)
    assert_linear_close(
        grad_x.flatten(0, -2).to(out.dtype), nc.quantize(grad, gradients), nc.quantize(weight.T, operands)
    )
    # Tensor cores keep fewer bits of an FP8 sum than a float32 result could show.
    tolerance = TOLERANCE[out.dtype if out.is_cuda else grad_weight.dtype]
    assert_linear_close(grad_weight, nc.quantize(grad.T, gradients), nc.quantize(rows.T, operands), None, tolerance)
    assert relative_error(grad_bias, grad.double().sum(0)) < TOLERANCE[grad_bias.dtype]


@recipes
@pytest.mark.parametrize(("batch", "k", "n"), [((3, 15), 71, 37), ((256,), 128, 64)])
def test_all_three_matmuls_follow_the_recipe(recipe, batch, k, n, device):
    assert_follows(FORMATS[recipe], converted(nn.Linear(k, n), recipe, device), randn(*batch, k, device=device))


def test_gfx942_gets_the_fnuz_types(monkeypatch):
    monkeypatch.setattr(training, "target_of", lambda device: TARGETS["gfx942"])
    assert_follows(("fp8_e4m3fnuz", "fp8_e5m2fnuz"), converted(nn.Linear(64, 40), "fp8_hybrid"), randn(9, 64))
    assert_follows(FORMATS["mxfp8"], converted(nn.Linear(64, 40), "mxfp8"), randn(9, 64))


@recipes
def test_autocast_keeps_float32_parameters_and_gradients(recipe, device):
    layer, x = converted(nn.Linear(64, 48), recipe, device, torch.float32), randn(40, 64, device=device).float()
    with torch.autocast(device.type, torch.bfloat16):
        assert [each.dtype for each in results(layer, layer, x)] == [torch.bfloat16] + [torch.float32] * 3
        assert_follows(FORMATS[recipe], layer, x)


@recipes
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant, device):
    model, x = converted(bench.GatedMlp(64, 96), recipe, device), randn(20, 64, device=device)
    twin = copy.deepcopy(model)
    model(x.requires_grad_()).square().sum().backward()
    checkpoint(twin, x, use_reentrant=reentrant).square().sum().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_equal(ours.grad, theirs.grad)


@recipes
def test_compiles_whole_under_autocast_and_checkpointing(recipe, device, fresh_dynamo, monkeypatch):
    monkeypatch.setattr(training, "_measures_in_graph", lambda x: torch.compiler.is_compiling())  # as on a GPU
    model = converted(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)), recipe, device, torch.float32)

    def run(x):
        with torch.autocast(device.type, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(
        run, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for rows in (24, 41):
        x = randn(2, rows, 64, device=device).float()
        with torch.compiler.set_stance("default" if rows == 24 else "fail_on_recompile"):
            actual = results(compiled, model, x)
        for ours, theirs in zip(actual, results(run, model, x), strict=True):
            assert relative_error(ours, theirs) < TOLERANCE[torch.float32]


def test_compiled_graphs_cast_each_tensor_once_and_hold_no_float8(monkeypatch, fresh_dynamo):
    monkeypatch.setattr(training, "_measures_in_graph", lambda x: torch.compiler.is_compiling())  # as on a GPU
    nodes = []

    def record(graph, inputs):
        nodes.extend(graph.graph.nodes)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    model, x = converted(bench.GatedMlp(64, 96), "fp8_hybrid"), randn(20, 64)
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    actual = results(torch.compile(model, fullgraph=True, backend=backend), model, x)
    for ours, theirs in zip(actual, results(model, model, x), strict=True):
        assert_equal(ours, theirs)
    # Three weights, three gradients, and two inputs: gate and up share theirs.
    assert sum("narrowcast.quantize" in str(node.target) for node in nodes) == 8
    assert not any("float8" in str(getattr(node.meta.get("val"), "dtype", "")) for node in nodes)


@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "fp8_e5m2:tensor", "fp8_e4m3fnuz:tensor"])
def test_the_fusable_scale_is_quantizes_own(format):
    for seed in range(200):
        x = randn(3, 5, dtype=torch.float32, seed=seed) * 2.0 ** (seed - 150) * (seed > 0)
        assert_equal(training._tensor_scale(x, format), nc.quantize(x, format).scales)


@recipes
def test_only_the_needed_bytes_are_saved(recipe):
    layer = converted(nn.Linear(64, 96), recipe)

    def saved(x):
        found = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: found.append(each) or each, lambda each: each):
            out = layer(x)
        out.sum().backward()
        return [(each.dtype, tuple(each.shape)) for each in found if each.numel() > 64 * 3]

    assert saved(randn(32, 64).requires_grad_()) == [(torch.uint8, (64, 32)), (torch.uint8, (64, 96))]
    assert saved(randn(32, 64)) == [(torch.uint8, (64, 32))]
    layer.weight.requires_grad_(False)
    assert saved(randn(32, 64).requires_grad_()) == [(torch.uint8, (64, 96))]
    assert saved(randn(32, 64)) == []


@recipes
def test_empty_zero_and_overflowing_input(recipe, device):
    layer = converted(nn.Linear(64, 32), recipe, device)
    out, grad_x, grad_weight, _ = results(layer, layer, randn(0, 64, device=device))
    assert (out.shape, grad_x.shape, grad_weight.count_nonzero()) == ((0, 32), (0, 64), 0)
    assert_equal(layer(randn(64, device=device) * 0), layer.bias)
    # A gradient scaler must see an overflow.
    layer(randn(4, 64, device=device)).backward(torch.full((4, 32), torch.inf, device=device).bfloat16())
    assert not layer.weight.grad.isfinite().all()


def test_conversion_keeps_parameters_and_names():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("a", "frozen", "lm_head")}).bfloat16()
    nc.quantize_model(model["frozen"], "nvfp4")
    before, keys = [id(each) for each in model.parameters()], list(model.state_dict())
    assert nc.convert_for_training(model, "fp8_hybrid") is model
    assert ([id(each) for each in model.parameters()], list(model.state_dict())) == (before, keys)
    assert [type(layer).__name__ for layer in model.values()] == ["TrainingLinear", "QuantizedLinear", "Linear"]
    assert "recipe=mxfp8" in repr(nc.convert_for_training(model, "mxfp8"))
    layer, x = nc.quantize_model(model["a"], "mxfp4"), randn(3, 32)
    assert_linear_close(layer(x), x, layer.weight, layer.bias)


@pytest.mark.filterwarnings("error")
def test_a_trained_layer_is_quantized_like_any_other():
    plain, x = nn.Sequential(nn.Linear(32, 16)).bfloat16(), randn(3, 32)
    trained = nc.convert_for_training(copy.deepcopy(plain), "mxfp8")
    assert_equal(*(nc.quantize_model(model, "nvfp4", activations="nvfp4")(x) for model in (trained, plain)))


def test_conversion_says_what_it_cannot_do():
    for model, recipe, message in [
        (nn.Linear(4, 4), "fp8", "the recipes are fp8_hybrid, mxfp8"),
        (nn.ReLU(), "mxfp8", "no nn.Linear"),
        (nn.Linear(4, 4).double(), "mxfp8", "float64"),
        ("a path", "mxfp8", "nn.Module"),
    ]:
        with pytest.raises(nc.NarrowcastError, match=message):
            nc.convert_for_training(model, recipe)
    with pytest.warns(UserWarning, match="self_attn.out_proj"):
        nc.convert_for_training(nn.TransformerEncoderLayer(8, 2, 8), "mxfp8")
    with pytest.raises(ValueError, match=r"x must be \[\.\.\., 4\]"):
        nc.convert_for_training(nn.Linear(4, 4), "mxfp8")(torch.ones(2, 5))


@functools.cache
def final_loss(recipe, device):
    losses = runpy.run_path(EXAMPLE)["train"](recipe, 300, device, width=32, layers=2, batch=4)
    assert statistics.mean(losses[-30:]) < losses[0] / 2
    return statistics.mean(losses[-30:])


@recipes
def test_a_transformer_trains_as_well_as_in_bf16(recipe, device):
    assert final_loss(recipe, device.type) != final_loss("bf16", device.type)
    assert final_loss(recipe, device.type) == pytest.approx(final_loss("bf16", device.type), rel=0.02)


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--steps", "3", "--device", "cpu"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "over the last 1 steps" in capsys.readouterr().out


def test_the_benchmark_checks_values_and_times_everyone(fresh_dynamo):
    cpu = torch.device("cpu")
    contenders = {name: bench.conversions(cpu)[name] for name in FORMATS}
    times = bench.time_steps(bench.mlp_steps(cpu, contenders, 32, 64, 96, "aot_eager"), cpu)
    assert list(times) == ["bf16", *FORMATS]
    assert list(bench.input_gradient_steps(cpu, "nvfp4", 8, 64, 32)) == ["bf16", "nvfp4"]
    with pytest.raises(nc.NarrowcastError, match="away from bf16"):
        bench.mlp_steps(cpu, {"wrong": lambda model: model.up_proj.weight.data.mul_(2)}, 32, 64, 96, "aot_eager")
